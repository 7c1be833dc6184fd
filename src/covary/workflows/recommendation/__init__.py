"""Recommend a method and preprocessing settings from statistics of each view separately."""
