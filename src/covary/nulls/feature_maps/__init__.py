"""The z maps of the feature test, and the terms whose sign flips give their null maps."""
