"""The storages of a sample-size curve, whose nested samples and null data share their work."""
