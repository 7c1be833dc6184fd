"""Estimators for any number of views, without penalties on single features."""
