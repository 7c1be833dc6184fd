"""Null distributions, and the p-values that follow from them."""
