"""Test statistics and their null moments, as array functions."""
