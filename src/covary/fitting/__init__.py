"""The engine: fit a model to a batch of resamples, then align and score the fits."""
