"""Estimators that predict their second view."""
