"""Calibration of the diagnostic markers and of mean-centred PLS."""
