"""Calibration of the methods for fMRI runs and other time series."""
