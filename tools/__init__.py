"""Scripts that build and check the documentation."""
