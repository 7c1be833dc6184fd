"""The storages from which the engine fits resamples: moments, rows, wide views or clones."""
