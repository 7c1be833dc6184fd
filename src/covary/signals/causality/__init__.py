"""Canonical Granger causality between regions."""
