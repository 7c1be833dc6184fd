"""Readers that open one image or matrix file as `Frames`."""
