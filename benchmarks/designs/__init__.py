"""Simulated studies, generated without `covary.simulate`."""
