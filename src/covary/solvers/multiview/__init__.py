"""Solvers for any number of views, without penalties on individual features."""
