"""Save and load model files."""
