"""The acceptance region for a simulated false-positive rate."""

STUDY_COUNT = 1_500
MIN_RATE, MAX_RATE = 0.02, 0.066
"""A true rate of 8% lies within these limits in 2% of runs, and one of 5% in over 99%."""


def assert_calibrated(rate, min_rate=MIN_RATE):
    """Check a `rate` from STUDY_COUNT null studies. A test that never rejects fails too."""
    assert min_rate <= rate <= MAX_RATE, f"false-positive rate {rate:.1%} at alpha = 5%"
