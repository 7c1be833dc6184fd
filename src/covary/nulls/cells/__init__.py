"""The null data and the test statistics of models for groups and conditions."""
