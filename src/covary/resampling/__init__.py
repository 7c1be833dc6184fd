"""Resampling schemes. Each draw depends only on the seed and the index of the resample."""
