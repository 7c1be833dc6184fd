"""Run whole analyses and write their output directories."""
