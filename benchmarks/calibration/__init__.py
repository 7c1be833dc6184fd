"""Commands that measure error rates, power and coverage, for docs/calibration.md."""
