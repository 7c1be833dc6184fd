"""A seeded part of `make calibrate`."""

import pytest
from error_rates import STUDY_COUNT, assert_calibrated

from benchmarks.calibration import coverage
from benchmarks.calibration.inference import MISSING_VALUE_MODELS, MODELS, measure_rejection_rate

pytestmark = pytest.mark.simulation

CASES = [
    ("many_confounds", "PLS"),
    ("one_sided", "CCA"),
    ("site_variance", "CCA"),
    ("age_variance", "RidgeCCA"),
    ("age_strata", "CCA"),
    ("families", "PLS"),
    ("families_in_sites", "CCA"),
    ("wide_families", "RidgeCCA"),
    ("fifth_mode", "CCA"),
    ("wide_second_mode", "RidgeCCA"),
    ("two_wide_second_mode", "PLS"),
]


@pytest.mark.parametrize(("design", "model"), CASES)
def test_false_positives(design, model):
    rate = measure_rejection_rate("permutation", design, MODELS[model], STUDY_COUNT)
    assert_calibrated(rate, min_rate=0.01)  # wide views and many confounds are conservative


@pytest.mark.parametrize(
    ("test", "design", "model"),
    [
        ("split_half", "private_factors", "PLS"),
        ("split_half", "age_variance", "CCA"),
        ("split_half", "second_mode", "CCA"),
        ("feature_test", "separate_features", "PLS"),
        ("feature_test", "families", "CCA"),
        ("parametric", "many_confounds", "CCA"),
    ],
)
def test_false_positives_of_the_other_tests(test, design, model):
    # A feature of a false mode must pass two tests, so only power shows that the test rejects.
    min_rate = 0 if test == "feature_test" else 0.02
    assert_calibrated(measure_rejection_rate(test, design, MODELS[model], STUDY_COUNT), min_rate)


@pytest.mark.parametrize("test", ["split_half", "feature_test"])
def test_power_of_the_other_tests(test):
    assert measure_rejection_rate(test, "moderate_mode", MODELS["PLS"], 20) > 0.5


@pytest.mark.parametrize("model", ["CCA", "PLS"])
def test_coverage(model):
    rates = coverage.measure_coverage(MODELS[model], 1000, 60)
    assert rates["reported"] == 1
    assert rates.drop(["correlation", "reported"]).between(0.91, 0.98).all()
    assert rates["correlation"] > 0.85


@pytest.mark.parametrize(
    ("design", "model"),
    [
        ("shared_gaps", "CCA, impute"),
        ("shared_blocks", "CCA, pairwise"),
        ("gaps_by_confounds", "PLS, impute"),
        ("gaps_in_strata", "CCA, impute"),
        ("second_mode_blocks", "PLS, impute"),
        ("scarce_columns", "CCA, impute"),
        ("missing_confound", "PLS, pairwise"),
    ],
)
def test_false_positives_with_missing_values(design, model):
    assert_calibrated(
        measure_rejection_rate("permutation", design, MISSING_VALUE_MODELS[model], STUDY_COUNT)
    )


def test_missing_values_at_new_sites_do_not_replicate():
    model = MISSING_VALUE_MODELS["PLS, impute"]
    assert_calibrated(
        measure_rejection_rate("replication", "gaps_in_new_sites", model, STUDY_COUNT)
    )


def test_unrestricted_permutation_is_invalid_if_noise_grows_with_age():
    assert (
        measure_rejection_rate("permutation", "age_variance", MODELS["CCA"], 100, scheme="permute")
        > 0.2
    )
