"""Keep the values of single subjects out of fitted preprocessing steps."""
