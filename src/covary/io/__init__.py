"""Read users' files and write tables."""
