"""The version of covary. Hatch reads it from this file."""

__version__ = "0.2.0"
