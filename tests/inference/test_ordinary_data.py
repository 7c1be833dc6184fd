"""Default tests on shared noise, rare features, repeated visits and dependent rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_residuals
from scipy.signal import lfilter
from scipy.stats import skew

import covary
from covary import CCA, PLS, CovaryWarning, InputError, Views, permutation_test
from covary.data.time_series import get_run_codes

OPTIONS = {"n_resamples": 99, "random_state": 0, "n_jobs": 1}


def compute_first_p(model, data):
    return permutation_test(model, data, **OPTIONS).p_values[0]


def build_disjoint_events(rng):
    """Return two rare events that never coincide, as happens by chance in 45% of such studies."""
    events = np.zeros((2, 300))
    events[0, :15] = events[1, 15:30] = 1
    return Views(dict(zip("xy", events[:, rng.permutation(300)], strict=True)))


@pytest.mark.parametrize(
    "model", [CCA(), PLS(), covary.MultisetCCA(1), covary.SparseCCA(l1_bound=1)], ids=repr
)
def test_disjoint_rare_events_are_not_significant(model, rng):
    assert compute_first_p(model, build_disjoint_events(rng)) > 0.2


def test_disjoint_rare_events_are_not_significant_in_other_tests(rng):
    data, cohort = build_disjoint_events(rng), build_disjoint_events(rng)
    model = CCA().fit(data)
    assert covary.parametric_test(model).p_values[0] > 0.1
    assert covary.split_half(model, data, n_permutations=99, **OPTIONS).p_values[0] > 0.1
    assert covary.feature_test(model, data, random_state=0).to_frame()["p"].min() > 0.1
    with pytest.warns(CovaryWarning, match="no replication"):  # both have the same means
        assert covary.replicate(model, cohort, **OPTIONS).p_values[0] > 0.1


def test_a_shared_noise_level_is_not_significant(rng):
    tables = rng.lognormal(0, 0.6, (20, 1, 200, 1)) * rng.normal(size=(20, 2, 200, 8))
    studies = [Views({"x": x, "y": y}) for x, y in tables]
    assert sum(compute_first_p(CCA(1), data) <= 0.05 for data in studies) <= 3
    assert permutation_test(CCA(1), studies[0], scheme="permute", **OPTIONS).p_values[0] == 0.01


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 8, 9, 7, 8, 9]),
        pd.Index(list("abcabc")),
        pd.Index([f"sub-{s}_ses-{v}" for v in ("pre", "post") for s in "123"]),
        pd.Index([f"OAS2_000{s}_MR{v}" for v in "12" for s in "123"]),
        pd.Index([f"p{s}{v}" for v in ("", "_followup") for s in "123"]),
        pd.Index([f"S00{s}V{v}" for v in "12" for s in "123"]),
        pd.Index([f"S{s}_ses-{v}" for v, s in enumerate("123123")]),
        pd.Index([f"S{s}_{v}_arm_1" for v in ("baseline", "2_year_follow_up") for s in "123"]),
        pd.MultiIndex.from_product([[1, 2], list("abc")], names=["visit", "participant_id"]),
        pd.MultiIndex.from_product([[1, 2], list("abc")], names=["wave", "code"]),
    ],
)
def test_repeated_visits_are_inferred_from_ids(index):
    data = Views({"x": pd.Series(np.arange(6.0), index)})
    assert_array_equal(data.group_codes(), [0, 1, 2, 0, 1, 2])
    assert_array_equal(get_run_codes(data), 0)  # interleaved groups cannot be runs


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([0] * 6),
        pd.Index([f"{site}_scan{number}" for site in ("oslo", "lima") for number in "123"]),
        pd.Index([f"sub-0{number}" for number in range(6)]),
        pd.MultiIndex.from_arrays([list("aaabbb"), range(6)]),
        pd.MultiIndex.from_product([[1, 2], range(3)], names=["run", "time"]),
    ],
)
def test_other_ids_give_no_groups(index):
    data = Views({"x": pd.Series(np.arange(6.0), index)})
    data.check_subject_ids()
    assert data.groups is None


def test_ambiguous_multiindex_requires_groups(xy):
    index = pd.MultiIndex.from_product([range(50), range(2)])
    views = {view: pd.DataFrame(table, index) for view, table in zip("xy", xy, strict=True)}
    with pytest.raises(InputError, match="groups="):
        permutation_test(CCA(), Views(views))
    assert compute_first_p(CCA(), Views(views, groups=index.get_level_values(0))) == 0.01


def test_every_function_allows_for_undeclared_autocorrelation(rng):
    x, y = lfilter([1], [1, -0.9], rng.normal(size=(2, 800, 5)), axis=1)
    data, cohort = Views({"x": x[:400], "y": y[:400]}), Views({"x": x[400:], "y": y[400:]})
    assert permutation_test(CCA(), data, scheme="flip", **OPTIONS).p_values[0] == 0.01
    with pytest.warns(CovaryWarning, match="autocorrelated"):
        analysis = covary.analyze(CCA(1), data, n_permutations=99, n_splits=50, random_state=0)
    assert analysis.modes["verdict"][0] == "not significant" and analysis.parametric is None
    assert analysis.holdout.correlations.mean() < analysis.model.correlations_[0] - 0.2
    with pytest.warns(CovaryWarning, match="autocorrelated"):
        assert "blocks" in covary.replicate(analysis.model, cohort, **OPTIONS).description
    with pytest.raises(InputError, match="autocorrelated"):
        covary.parametric_test(CCA().fit(data))


@pytest.mark.parametrize("index", [np.arange(300) % 150, np.r_[0, np.arange(299)]])
def test_groups_do_not_hide_autocorrelation(index, rng):
    x, y = lfilter([1], [1, -0.8], rng.normal(size=(2, 300, 5)), axis=1)
    data = Views({"x": pd.DataFrame(x, index), "y": pd.DataFrame(y, index)})
    with pytest.warns(CovaryWarning, match="autocorrelated"):
        assert compute_first_p(CCA(1), data) > 0.05


def test_rows_sorted_by_diagnosis_are_not_treated_as_a_time_series(rng):
    x, y = rng.normal(size=(2, 200, 5)) + 0.8 * (np.arange(200) >= 120)[:, None]
    result = permutation_test(CCA(), Views({"x": x, "y": y}), **OPTIONS)
    assert result.p_values[0] == 0.01 and "blocks" not in result.description


@pytest.mark.parametrize("true_count", [1, 2])
def test_significant_pls_modes_equal_the_cross_covariance_rank(true_count, rng):
    counts = []
    for _ in range(60):
        scores = rng.normal(size=(200, 5)) + 2 * rng.normal(size=(200, 1))
        features = rng.normal(size=(200, 80))
        for pattern in np.array([[2, 2, 0, 0, 0], [0, 0, 2, -2, 0]])[:true_count]:
            latent = rng.normal(size=(200, 1))
            scores += latent * pattern
            features += latent * rng.normal(0, 0.18, 80)
        result = permutation_test(PLS(3), Views({"x": scores, "y": features}), **OPTIONS)
        counts.append(np.sum(result.p_values <= 0.05))
    assert np.mean(np.equal(counts, true_count)) >= 0.88


@pytest.mark.parametrize(("row_count", "tolerance"), [(100, 0.03), (1_000, 0.06)])
def test_parametric_moments_are_those_of_simulated_sign_flips(row_count, tolerance, rng):
    z = rng.normal(size=(row_count, 2))
    x, y = np.exp(z[:, :1] / 2) * rng.normal(size=(2, row_count, 4))
    prepare = covary.Prepare(expand_confounds=False)
    model = CCA(prepare=prepare).fit(Views({"x": x, "y": y[:, :3]}, confounds=z))
    u, v = (np.linalg.qr(compute_residuals(table, z))[0] for table in (x, y[:, :3]))
    v /= np.sqrt(np.diag(compute_residuals(np.eye(row_count), z)))[:, None]
    signs = rng.choice([-1.0, 1.0], (20_000, row_count))
    traces = np.sum((signs @ (u[:, :, None] * v[:, None]).reshape(row_count, -1)) ** 2, axis=1)
    row = covary.parametric_test(model).table.loc[1]
    assert_allclose(row[["null_mean", "null_sd"]], [traces.mean(), traces.std()], rtol=tolerance)
    assert model._null_moments[0, 2] == pytest.approx(skew(traces), abs=0.15)
    assert row["p"] == pytest.approx(np.mean(traces >= row["statistic"]), abs=0.03)


def test_many_skewed_features_keep_their_power(rng):
    tables = np.exp(1.3 * rng.normal(size=(40, 2, 500, 5))) + rng.normal(size=(40, 1, 500, 1))
    p_values = [compute_first_p(CCA(1), Views({"x": x, "y": y})) for x, y in tables]
    assert np.mean(np.less_equal(p_values, 0.05)) >= 0.8
