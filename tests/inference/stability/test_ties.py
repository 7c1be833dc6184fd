"""The bootstrap with tied modes and few groups, and plans from barely significant pilots."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.pipeline import make_pipeline

from covary import (
    CCA,
    PLS,
    CovaryWarning,
    InputError,
    Prepare,
    SparseCCA,
    Views,
    analyze,
    bootstrap,
    plot,
)
from covary.sample_size.pilot import CONFIDENCE_LEVEL, Pilot, compute_conditional_bound
from covary.sample_size.simulated_studies import StudySimulator

OPTIONS = {"n_resamples": 60, "random_state": 0, "n_jobs": 1}


def simulate_factors(strengths, seed=0, row_count=500, widths=(8, 8)):
    """Three features of each view follow each shared factor, and the rest are noise."""
    rng = np.random.default_rng(seed)
    signal = np.repeat(rng.normal(size=(row_count, len(strengths))) * strengths, 3, axis=1)
    tables = {
        view: rng.normal(size=(row_count, width)) for view, width in zip("xy", widths, strict=True)
    }
    for table in tables.values():
        table[:, : signal.shape[1]] += signal
    return Views(tables)


def assert_subspaces_equal(actual, expected, atol):
    assert list(actual.subspaces) == list(expected.subspaces) == [(1, 2)]
    for key, table in expected.subspaces[1, 2].items():
        pd.testing.assert_frame_equal(actual.subspaces[1, 2][key], table, atol=atol)


@pytest.mark.parametrize("model", [CCA(3), PLS(3)])
def test_subspace_estimates_match_regression_on_the_variates(model):
    data = simulate_factors([0.8, 0.8])
    result, fit = bootstrap(model, data, **OPTIONS), model.fit(data)
    assert result.correlations["intervals"].tolist() == ["subspace", "subspace", "none"]
    assert result.table[["low", "high", "se", "ratio"]].isna().all(axis=None)
    assert result.correlations["r_corrected_high"][:2].isna().all() == isinstance(model, PLS)
    features = stats.zscore(data.arrays["x"])
    residuals = np.linalg.lstsq(fit.variates(data)["x"][[1, 2]], features)[1]
    tables = result.subspaces[1, 2]
    assert_allclose(tables["loading", "x"]["estimate"], np.sqrt(1 - residuals / len(data)))
    assert_allclose(
        tables["weight", "x"]["estimate"], np.hypot(*fit.weights_["x"][[1, 2]].T.values)
    )


def test_subspace_intervals_cover_zero_and_nonzero_loadings():
    # A feature's correlation with the sum of its block of three, for a factor variance of 1.
    expected, is_covered = np.r_[[4 / np.sqrt(2 * 12)] * 6, 0, 0], []
    for seed in range(40):
        result = bootstrap(CCA(2), simulate_factors([1, 1], seed), **OPTIONS)
        for tables in result.subspaces.values():
            for table in (tables["loading", view] for view in "xy"):
                is_covered.append((table["low"] <= expected) & (expected <= table["high"]))
    assert len(is_covered) >= 72
    assert 0.91 < np.mean(is_covered, axis=0)[:6].mean() < 0.99
    assert np.mean(is_covered, axis=0)[6:].mean() > 0.93


def test_separated_modes_keep_their_intervals():
    result = bootstrap(CCA(2), simulate_factors([1.5, 0.6]), **OPTIONS)
    assert result.subspaces == {}
    assert result.table.notna().all(axis=None)


def test_a_weak_mode_beside_noise_usually_keeps_its_intervals_and_noise_does_not():
    def count_identified(strength):
        results = (bootstrap(CCA(1), simulate_factors([strength], s), **OPTIONS) for s in range(20))
        return sum(result.correlations["intervals"][0] == "mode" for result in results)

    assert count_identified(0.38) >= 13
    assert count_identified(0) <= 2


@pytest.mark.parametrize("model", [CCA(1), make_pipeline(PLS(1)), SparseCCA(1)])
def test_a_tie_after_the_last_mode_is_detected(model):
    result = bootstrap(model, simulate_factors([0.8, 0.8]), **OPTIONS)
    assert result.correlations["tied_modes"].tolist() == ["1+2"]
    assert result.table["low"].isna().all()


@pytest.mark.parametrize(
    ("strength", "row_count", "widths", "atol"),
    [(0.8, 500, (8, 8), 1e-7), (2, 320, (330, 8), 1e-4)],
)
def test_subspaces_do_not_depend_on_the_execution_path(strength, row_count, widths, atol):
    data = simulate_factors([strength] * 2, 0, row_count, widths)
    options = OPTIONS | {"n_resamples": 20}
    expected = bootstrap(make_pipeline(PLS(1)), data, **options)
    assert_subspaces_equal(bootstrap(PLS(1), data, **options | {"n_jobs": 2}), expected, atol)
    pytest.importorskip("torch")
    assert_subspaces_equal(bootstrap(PLS(1), data, **options, device="torch:cpu"), expected, atol)


def test_one_missing_cell_keeps_the_extra_modes_for_matching():
    complete = simulate_factors([0.8, 0.8])
    x = complete.arrays["x"].copy()
    x[0, 0] = np.nan
    expected, actual = (
        bootstrap(CCA(1, prepare=Prepare(missing="impute")), data, **OPTIONS).correlations.iloc[0]
        for data in (complete, Views({"x": x, "y": complete.arrays["y"]}))
    )
    assert expected["share_swapped"] > 0.1
    assert actual["share_swapped"] == pytest.approx(expected["share_swapped"], abs=0.05)
    for column in ("r_corrected", "r_corrected_low", "r_corrected_high"):
        assert actual[column] == pytest.approx(expected[column], abs=0.004)


def test_the_analysis_reports_the_subspace(tmp_path):
    counts = {"n_permutations": 99, "n_splits": 20, "n_bootstraps": 60, "n_split_halves": 0}
    analysis = analyze(CCA(3), simulate_factors([0.8, 0.8]), **counts, random_state=0, n_jobs=1)
    expected = analysis.bootstrap.subspaces[1, 2]["loading", "y"]["low"]
    features = analysis.features.query("view == 'y'").set_index("mode")
    assert_allclose(features.loc[2, "subspace_loading_low"], expected)
    assert features.loc[3, "subspace_loading"].isna().all()
    assert_allclose(analysis.map_values("y", 1)["subspace_loading_low"], expected)
    html = analysis.save_report(tmp_path / "report.html").read_text()
    assert html.count("Modes 1 and 2 are tied") == html.count("on the tied modes together") == 2
    with pytest.raises(InputError, match="no subspace for mode 3"):
        plot.subspace_loadings(analysis, "x", 3)


def test_few_groups_use_the_t_quantile():
    data = Views(simulate_factors([2], row_count=400).arrays, groups=np.arange(400) % 8)
    wide, narrow = (
        bootstrap(PLS(1), data, level=level, **OPTIONS).intervals["weight", "x"]
        for level in (0.95, 0.5)
    )
    half_width = wide["high"] - wide["estimate"]
    ratio = half_width / (narrow["high"] - narrow["estimate"])
    assert_allclose(ratio, stats.t.ppf(0.975, 7) / stats.t.ppf(0.75, 7))
    # The root mean square error is at least the standard deviation with divisor 60.
    minimum = stats.t.ppf(0.975, 7) * np.sqrt(8 / 7 * 59 / 60)
    assert minimum <= (half_width / wide["se"]).min(axis=None) < 1.01 * minimum


@pytest.mark.parametrize("groups", [np.arange(100) % 2, np.maximum(np.arange(100), 89)])
def test_too_few_effective_groups_raise(groups, xy):
    with pytest.raises(InputError, match="at least 3 independent groups"):
        bootstrap(CCA(1), Views({"x": xy[0], "y": xy[1]}, groups=groups))


def test_degenerate_resamples_give_no_corrected_correlation():
    with pytest.warns(CovaryWarning, match="too few subjects for CCA"):
        result = bootstrap(CCA(1), simulate_factors([3], row_count=19), **OPTIONS)
    assert_allclose(result.correlations.filter(like="r_corrected").loc[0], [np.nan, 0, 1])


@pytest.mark.parametrize("mean", [0.5, 2, 5])
def test_the_conditional_bound_covers_among_significant_draws(mean, rng):
    draws = rng.normal(mean, size=40_000)
    bounds = np.array([compute_conditional_bound(z) for z in draws[draws > 1.645][:3000]])
    assert np.mean(bounds <= mean) == pytest.approx(CONFIDENCE_LEVEL, abs=0.013)


def test_a_barely_significant_pilot_gets_no_plan():
    pilot = Pilot(StudySimulator(0.5, (10, 5), "cca", (-1, -1), 0, 0), 100, 0.57, 0.3, 0.01)
    with pytest.raises(InputError, match="selection of significant pilots"):
        pilot.estimate_correlation(1)
