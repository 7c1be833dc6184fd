"""The threads and processes of this machine."""
