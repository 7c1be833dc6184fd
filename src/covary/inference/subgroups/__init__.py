"""Comparisons of two groups, and tests of mode scores against outcomes."""
