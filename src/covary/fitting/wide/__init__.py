"""Reduce the wide views of a batch of resamples, and map the solutions back to features."""
