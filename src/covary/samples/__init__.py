"""Numeric batches of samples, stored as second moments, rows or reduced wide views."""
