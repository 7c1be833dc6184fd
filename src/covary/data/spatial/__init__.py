"""The spatial and tensor structure of a view's features."""
