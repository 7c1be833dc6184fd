"""Spatial nulls, for rows that are brain regions."""
