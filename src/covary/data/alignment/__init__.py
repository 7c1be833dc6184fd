"""Align the rows and columns of tables by their labels."""
