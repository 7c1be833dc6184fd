"""Estimators whose modes come from one singular value decomposition."""
