"""Estimators whose variates are nonlinear functions of the features."""
