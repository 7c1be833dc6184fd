import numpy as np
import pandas as pd
import pytest

from covary import CCA, Prepare, Views, analyze
from covary.data.connections import ConnectionGraph
from covary.summary.checks import find_skewed_and_inflated
from covary.summary.influence import find_dominant_group

QUICK_OPTIONS = {"n_permutations": 199, "n_splits": 20, "n_bootstraps": 0, "n_split_halves": 0}


@pytest.fixture
def clean_data(rng):
    factor = 0.5 * rng.normal(size=(600, 1))
    people = pd.DataFrame({"age": rng.uniform(-2, 2, 600), "site": rng.choice(list("abc"), 600)})
    return factor + rng.normal(size=(600, 4)), factor + rng.normal(size=(600, 3)), people


def get_failed_checks(x, y, people, excluded=None, expand_confounds=True, **view_options):
    data = Views({"x": x, "y": y}, confounds=people, **view_options)
    model = CCA(prepare=Prepare(expand_confounds=expand_confounds))
    analysis = analyze(model, data, excluded=excluded, random_state=0, **QUICK_OPTIONS)
    return {check.name: check.finding for check in analysis.checks if not check.passed}


def test_clean_data_pass(clean_data):
    x, y, people = clean_data
    excluded = Views({"x": x[:100] * np.nan, "y": y[:100]}, confounds=people[:100])
    assert get_failed_checks(x[100:], y[100:], people[100:], excluded) == {}


def test_small_sample_skewness_and_zero_inflation_are_flagged(clean_data):
    x, y, people = clean_data
    assert "Subjects per feature" in get_failed_checks(x[:60], y[:60], people[:60])
    x[:, 1], y[:, 2], y[:, 0] = np.exp(x[:, 1]), np.maximum(y[:, 2], 0), y[:, 0] > 1.5
    finding = get_failed_checks(x, y, people)["Distributions"]
    assert "skewed in x: '1'." in finding
    assert "Zero-inflated in y: '2'." in finding


def test_influential_subjects_are_named(clean_data):
    x, y, people = clean_data
    x[[7, 8, 9]], y[[7, 8, 9]] = x[[7, 8, 9]] + 9, y[[7, 8, 9]] + 9
    finding = get_failed_checks(x, y, people)["Influential subjects"]
    assert all(f"'{subject}'" in finding for subject in (7, 8, 9))


def test_nonlinear_age_effect_is_flagged_unless_it_is_removed(clean_data):
    x, y, people = clean_data
    age_effect = people[["age"]].to_numpy() ** 2
    failed_checks = get_failed_checks(
        x + age_effect, y + age_effect, people, expand_confounds=False
    )
    assert "Mode 1 depends nonlinearly on age" in failed_checks["Confounds"]
    assert (
        get_failed_checks(
            x + age_effect, y + age_effect, people, expand_confounds=False, formula="I(age**2)"
        )
        == {}
    )
    assert get_failed_checks(x + age_effect, y + age_effect, people) == {}


def test_unnamed_confounds_and_nested_column_names(clean_data):
    x, y, people = clean_data
    age, strata = people["age"].to_numpy(), np.arange(600) % 2
    x = pd.DataFrame(
        x + age[:, None] ** 2, columns=pd.MultiIndex.from_product([["a", "b"], ["c", "d"]])
    )
    failed_checks = get_failed_checks(
        x, y + age[:, None] ** 2, age, Views({"x": x[:20]}), False, strata=strata
    )
    assert "depends nonlinearly on" in failed_checks["Confounds"]


def test_strata_are_removed_but_may_differ_in_variance(clean_data):
    x, y, people = clean_data
    site_effect = 1.0 * (people[["site"]] == "a").to_numpy()
    assert (
        get_failed_checks(x + site_effect, y + site_effect, people["age"], strata=people["site"])
        == {}
    )
    failed_checks = get_failed_checks(x * (1 + site_effect), y * (1 + site_effect), people)
    assert "variance that differs by site" in failed_checks["Confounds"]


def test_excluded_subjects_who_differ(clean_data):
    x, y, people = clean_data
    data, is_old = Views({"x": x, "y": y}, confounds=people), (people["age"] > 1).to_numpy()
    assert (
        "'age'"
        in get_failed_checks(x[~is_old], y[~is_old], people[~is_old], data[is_old])[
            "Excluded subjects"
        ]
    )


@pytest.mark.parametrize("visit_count", [1, 3])
def test_one_outlier_that_creates_a_mode(rng, visit_count):
    x, y = rng.normal(size=(2, 240, 4))
    x[:visit_count], y[:visit_count] = x[:visit_count] + 8, y[:visit_count] - 8
    finding = get_failed_checks(x, y, None, groups=np.arange(240) // visit_count)[
        "Influential subjects"
    ]
    assert f"without {visit_count} subject" in finding
    assert "('0'" in finding


def test_gaussian_scores_have_no_dominant_subject(rng):
    links, alarm_count = ConnectionGraph.from_connections("xy"), 0
    for row_count, r in zip(rng.integers(20, 400, 300), rng.uniform(0.1, 0.9, 300), strict=True):
        x, y = rng.multivariate_normal([0, 0], [[1, r], [r, 1]], row_count).T
        influence = find_dominant_group({"x": x, "y": y}, links, np.arange(row_count))
        alarm_count += influence is not None
    assert alarm_count <= 6


@pytest.mark.parametrize(
    ("level_counts", "expected"),
    [
        ([270, 210, 120], False),
        ([420, 120, 60], False),
        ([270, 150, 90, 60, 30], False),
        ([420, 70, 50, 30, 20, 10], True),
    ],
)
def test_items_are_zero_inflated_only_with_a_heavy_tail(level_counts, expected):
    item = np.arange(len(level_counts), dtype=float).repeat(level_counts)
    for column in (item, np.append(item, [np.nan] * 200)):
        assert find_skewed_and_inflated(column[:, None])[1].tolist() == [expected]


def test_ranks_resolve_moderate_but_not_extreme_zero_inflation(rng):
    values = np.maximum(rng.normal(size=(600, 2)) - [0, 1.5], 0)
    assert find_skewed_and_inflated(values)[1].tolist() == [True, True]
    assert find_skewed_and_inflated(values, is_ranked=True)[1].tolist() == [False, True]
