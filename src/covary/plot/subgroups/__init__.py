"""Figures of group comparisons and of outcome tests."""
