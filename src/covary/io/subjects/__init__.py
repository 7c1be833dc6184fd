"""Identify the subject and visit of each row, and join tables on them."""
