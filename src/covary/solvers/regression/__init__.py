"""Solvers that predict one view from another."""
