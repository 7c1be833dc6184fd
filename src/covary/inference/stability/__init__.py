"""Stability of modes: the bootstrap, split halves and comparisons of methods."""
