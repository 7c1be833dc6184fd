"""The designs that every run of the tests simulates. `make simulations` has many more."""

import pytest
from error_rates import MAX_RATE, MIN_RATE, STUDY_COUNT, assert_calibrated
from scipy.stats import binom

from benchmarks.calibration.inference import MODELS, measure_rejection_rate


@pytest.mark.parametrize("design", ["plain", "age_variance", "second_mode"])
def test_false_positives(design):
    assert_calibrated(measure_rejection_rate("permutation", design, MODELS["CCA"], STUDY_COUNT))


def test_power():
    assert measure_rejection_rate("permutation", "weak_mode", MODELS["PLS"], 200) > 0.55


def test_acceptance_region_separates_valid_from_invalid_tests():
    def compute_pass_probability(true_rate):
        limits = [MIN_RATE * STUDY_COUNT - 1, MAX_RATE * STUDY_COUNT]
        below, up_to_maximum = binom.cdf(limits, STUDY_COUNT, true_rate)
        return up_to_maximum - below

    assert compute_pass_probability(0.05) > 0.99
    assert compute_pass_probability(0.08) < 0.03
    for rate in (0.0, 0.08):
        with pytest.raises(AssertionError):
            assert_calibrated(rate)
