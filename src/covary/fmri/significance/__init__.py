"""The p-values of an activation map, from surrogate data."""
