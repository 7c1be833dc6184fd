"""The second moments of resamples, from which a batch is solved without its rows."""
