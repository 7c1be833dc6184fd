"""Column types, categories and missing values."""
