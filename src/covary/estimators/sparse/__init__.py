"""Estimators with penalties or constraints on the weights."""
