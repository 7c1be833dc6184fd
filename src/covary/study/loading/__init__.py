"""Load a study's files into `Views`."""
