"""A fit with its test results, verdicts and diagnostic checks."""
