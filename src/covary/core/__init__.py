"""Errors, warnings, validation and the small types that every other package uses."""
