"""Fits that are computed from the means and the correlations of the cells of a design."""
