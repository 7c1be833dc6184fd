"""Covariance-pattern markers and their validation."""
