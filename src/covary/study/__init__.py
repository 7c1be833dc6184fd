"""Parse a study file, and build its data and estimator."""
