"""Lagged and windowed CCA, and Granger causality."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_canonical_correlations, compute_residuals
from scipy.optimize import minimize

import covary
from benchmarks.calibration.time_series.coupling import (
    run_granger_study,
    run_windowed_study,
    simulate_region_chain,
)
from covary.nulls.leverage import adjust_for_leverage
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import SignFlipScheme
from covary.signals import LaggedCCA, canonical_granger, windowed_cca
from covary.signals.causality.geweke import GewekeStatistic
from covary.signals.window_moments import compute_window_covariances

LAG_LISTS = st.lists(st.integers(-4, 9), min_size=1, max_size=4, unique=True).map(sorted)


def build_lagged_matrix(trials, lags, all_lags):
    """Return the centred trials at `lags`, in the rows that are valid for `all_lags`."""
    blocks = []
    for trial in trials:
        rows = np.arange(max(0, *all_lags), len(trial) + min(0, *all_lags))
        blocks.append(np.hstack([(trial - trial.mean(axis=0))[rows - lag] for lag in lags]))
    return np.vstack(blocks)


@given(st.integers(0, 10**6), LAG_LISTS, LAG_LISTS, st.sampled_from([30, 200]), st.integers(1, 3))
def test_lagged_cca_is_cca_of_the_stacked_lags(seed, lags, response_lags, length, width):
    rng, response_offsets = np.random.default_rng(seed), [-lag for lag in response_lags]
    x, y = ([rng.normal(5, 1, (length + i, w)) for i in range(6)] for w in (width, 2))
    # Up to 1% of short noise samples have a spectral peak that would be removed as line noise.
    model = LaggedCCA(
        lags=lags, response_lags=response_lags, shifts=[0, 3], remove_line_noise=False
    ).fit(x, y)
    all_lags = [*lags, *np.add(lags, 3), *response_offsets]
    for shift, (actual,) in model.shift_correlations_.iterrows():
        matrices = (
            build_lagged_matrix(x, np.add(lags, shift), all_lags),
            build_lagged_matrix(y, response_offsets, all_lags),
        )
        assert actual == pytest.approx(
            compute_canonical_correlations(*map(compute_residuals, matrices))[0], abs=1e-9
        )
    selected_lags = [*np.add(lags, model.shift_), *response_offsets]
    rows = slice(max(0, *selected_lags), min(0, *selected_lags) or None)
    variates = [
        np.vstack([v[rows] for v in trials])[:, 0] for trials in model.variates(x, y).values()
    ]
    assert model.score(x, y) == pytest.approx(np.corrcoef(variates)[0, 1])


def test_cross_validation_is_a_refit_without_each_trial(rng, tmp_path):
    x, y = rng.normal(size=(5, 300, 2)), rng.normal(size=(5, 300, 6))
    y[:, 12:, 0] += x[:, :-12, 1]
    model = LaggedCCA(2, lags=3, response_lags=1, shrinkage=0.1, shifts=[10])
    result = model.cross_validate(x, y)
    for trial, correlations in enumerate(result.correlations):
        model.fit(np.delete(x, trial, 0), np.delete(y, trial, 0))
        assert correlations[0] == pytest.approx(model.score(x[trial], y[trial]))
    assert covary.load(covary.save(model, tmp_path / "m.covary")).score(x, y) == model.score(x, y)
    assert model.filters_["stimulus"][1].abs().idxmax()[1] == 1 and "r_holdout" in repr(result)
    assert LaggedCCA(response_lags=20).fit(x, y).patterns_[1].idxmax() == 0
    assert len(model.cross_validate([*x, x[0, :9]], [*y, y[0, :9]]).shifts) == 5
    assert set(LaggedCCA(shifts=20).cross_validate(x[0], y[0], 4).shifts) == {12}


def test_shift_selection_does_not_leak(rng):
    result = LaggedCCA(lags=3, shifts=30).cross_validate(
        rng.normal(size=400), rng.normal(size=(10, 400, 20))
    )
    assert result.training.mean() > 0.1 and abs(result.correlations.mean()) < 0.05


def test_each_window_matches_cca_and_the_coupled_window_is_detected(rng):
    x, y = rng.normal(size=(2, 2, 600, 3))
    y[1, 200:300, 0] += 2 * x[1, 200:300, 1]
    result = windowed_cca(x, y, 100, step=100, random_state=0)
    for window in result.windows.itertuples():
        rows = window.trial - 1, slice(window.start, window.stop)
        assert window.r == pytest.approx(
            compute_canonical_correlations(compute_residuals(x[rows]), compute_residuals(y[rows]))[
                0
            ]
        )
    assert result.windows.query("p < 0.05")[["trial", "start"]].to_numpy().tolist() == [[2, 200]]
    assert result.windows["r_next"].isna().tolist() == ([False] * 5 + [True]) * 2
    assert result.loadings["X"].iloc[8].abs().idxmax() == 1


def compute_geweke_measure(target, source, others, order):
    def build_past(series):
        return np.column_stack([series[order - lag : -lag] for lag in range(1, order + 1)])

    predictors = np.column_stack([build_past(series) for series in (target, *others)])
    errors = (
        compute_residuals(target[order:], z)
        for z in (predictors, np.column_stack([predictors, build_past(source)]))
    )
    return -np.diff([np.linalg.slogdet(np.atleast_2d(error.T @ error))[1] for error in errors])[0]


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("conditional", [True, False])
def test_causality_is_gewekes_log_ratio(rng, width, conditional):
    regions = {
        name: trials[0]
        for name, trials in simulate_region_chain(rng, width=width, region_count=3).items()
    }
    result = canonical_granger(regions, order=2, conditional=conditional, n_resamples=19)
    for pair in result.pairs.itertuples():
        others = [v for name, v in regions.items() if conditional and name not in pair[1:3]]
        assert pair.causality == pytest.approx(
            compute_geweke_measure(regions[pair.target], regions[pair.source], others, 2)
        )


def test_conditioning_detects_only_the_direct_links_of_a_chain(rng):
    regions = simulate_region_chain(
        rng, 3_000, width=1, region_count=3, link=0.8, ar_coefficients=(0.5, 0.2)
    )
    conditional, pairwise = (
        canonical_granger(regions, conditional=is_conditional, random_state=0)
        for is_conditional in (True, False)
    )
    assert conditional.pairs.query("p < 0.05").index.tolist() == [0, 3] and conditional.order == 2
    assert pairwise.pairs.query("p < 0.05").index.tolist() == [0, 1, 3]


def test_weighted_sums_against_nelder_mead(rng):
    x, y = (trials[0] for trials in simulate_region_chain(rng, width=2).values())
    result = canonical_granger({"x": x, "y": y}, order=2, form="sums", n_resamples=19)

    def compute_loss(angles):
        a, b = np.column_stack([np.cos(angles), np.sin(angles)])
        return -compute_geweke_measure(y @ b, x @ a, [], 2)

    min_loss = min(
        minimize(compute_loss, start, method="Nelder-Mead").fun
        for start in rng.uniform(0, 3, (4, 2))
    )
    a, b = result.weights["x", "y"].values()
    assert result.pairs["causality"][0] == pytest.approx(-min_loss, 1e-4)
    assert compute_geweke_measure(y / y.std(0) @ b, x / x.std(0) @ a, [], 2) == pytest.approx(
        -min_loss, 1e-4
    )


def test_autocorrelation_and_shared_bursts_give_few_false_positives(rng):
    false_positive_rate, power = np.mean(
        [run_granger_study(rng, ar_coefficients=(0.97,)) for _ in range(80)], axis=0
    )
    assert false_positive_rate < 0.13 and power > 0.9
    assert np.mean([run_windowed_study(rng, bursts=True)[0] for _ in range(20)]) <= 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: LaggedCCA().fit(x[:90], y), "cover the same times"),
        (lambda x, y: LaggedCCA(lags=0.25).fit(x, y), "in samples"),
        (lambda x, y: LaggedCCA(lags=40).fit(x, y), "whatever the data"),
        (lambda x, y: LaggedCCA().fit(0 * x, y), "does not vary"),
        (lambda x, y: LaggedCCA().fit(x, y).score(y, y), "the model was fitted with"),
        (lambda x, y: windowed_cca(x, y, 6), "whatever the data"),
        (lambda x, y: windowed_cca(x, y, 600), "only 100"),
        (lambda x, y: canonical_granger({"x": x}), "two or more"),
        (lambda x, y: canonical_granger({"x": x, "y": y}, order=9), "too few"),
        (lambda x, y: canonical_granger({"x": x, "y": x[:, :1]}), "share channels"),
    ],
)
def test_invalid_input_raises_input_error(xy, call, message):
    with pytest.raises(covary.InputError, match=message):
        call(*xy)


@pytest.mark.parametrize(("length", "step"), [(60, 20), (60, 60), (61, 20), (12, 1)])
def test_window_covariances_equal_those_of_the_rows(rng, length, step):
    table = rng.standard_normal((400, 5)) + 1e6
    table[100:300, 1] = 0.1
    starts = np.r_[np.arange(0, 120, step), np.arange(187, 330, step)]
    actual = compute_window_covariances([table[:, :2], table[:, 2:]], starts, length, step)
    expected = [np.cov(table[start : start + length].T) for start in starts]
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-8)
    assert not actual[starts == 187, 1].any()


@pytest.mark.parametrize("row_count", [200, 1_100], ids=["rows", "buckets"])
def test_null_causality_equals_regressions_on_the_flipped_errors(rng, row_count):
    basis = np.linalg.qr(rng.standard_normal((row_count, 12)))[0]
    nuisance, _, *targets = bases = np.hsplit(basis, [4, 7, 10])
    flips = use_buckets(SignFlipScheme(covary.Views({"time": basis}), 0))
    statistic = GewekeStatistic(nuisance, bases[1], targets, flips)
    actual = statistic.sample_distribution(300, 1, "Flips").values
    for values, index in zip(actual[::37], flips.select_resamples(300)[::37], strict=True):
        (signs,) = flips.draw_batch(range(index, index + 1))
        for value, target in zip(values, targets, strict=True):
            errors = signs[:, None] * adjust_for_leverage(target, nuisance, np.arange(row_count))
            restricted, full = (errors - z @ (z.T @ errors) for z in (nuisance, basis[:, :7]))
            ratio = np.linalg.det(restricted.T @ restricted) / np.linalg.det(full.T @ full)
            assert value == pytest.approx(np.log(ratio), rel=1e-4)
