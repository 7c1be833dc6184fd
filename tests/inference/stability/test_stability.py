"""Bootstrap, split halves, the feature test, comparison and sites."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import subspace_angles
from sklearn.pipeline import make_pipeline

from covary import (
    CCA,
    PLS,
    CovaryWarning,
    InputError,
    Prepare,
    RidgeCCA,
    SparseCCA,
    Views,
    bootstrap,
    compare,
    feature_test,
    holdout,
    published_figures,
    simulate,
    split_half,
)
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.splits import SplitSampler
from covary.resampling.streams import RandomStream
from covary.samples.moment_table import MomentTable

RANK = Prepare(distribution="rank")
MODELS = [
    CCA(),
    PLS(),
    RidgeCCA(),
    CCA(prepare=RANK),
    RidgeCCA(prepare=RANK),
    PLS(prepare=Prepare(scale=False)),
    CCA(prepare=Prepare(pca=3)),
]


def simulate_study(n=200, p=8):
    options = {"n_confounds": 2, "n_sites": 3, "family_size": 2, "skew": 1, "random_state": 0}
    data = simulate(n, (p, 3), [0.7, 0.4], **options).data
    return data.with_values({"Y": data.arrays["Y"].round(1)})


def compute_cosine(a, b):
    return abs(a @ b) / np.sqrt((a @ a) * (b @ b))


@given(seed=st.integers(0, 2**32 - 1), n=st.sampled_from([50, 9000]), max_count=st.integers(1, 6))
def test_products_of_weighted_rows(seed, n, max_count):
    rng = np.random.default_rng(seed)
    values, counts = rng.normal(size=(n, 6)), rng.integers(max_count + 1, size=(7, n))
    table = MomentTable({"x": values})
    moments = table.build_moments(table.compute_products(counts > 0 if max_count == 1 else counts))
    assert_allclose(
        moments.compute_covariance("x", "x"),
        [np.cov(values.T, fweights=c) for c in counts],
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        *((m, (200, 8)) for m in MODELS),
        (PLS(), (80, 150)),
        (RidgeCCA(), (80, 150)),
        (CCA(), (4000, 20)),
    ],
)
def test_the_fast_path_and_refitting_agree(model, shape):
    data, options = simulate_study(*shape), {"n_resamples": 6, "random_state": 0}
    batched, refitted = model, make_pipeline(model)
    for function, extra_options in (
        (bootstrap, {}),
        (feature_test, {"mode_p_values": np.zeros(20)}),  # pipelines have a different mode test
        (holdout, {}),
        (split_half, {"n_permutations": 0}),
    ):
        a, b = (
            function(m, data, **options, **extra_options).to_frame() for m in (batched, refitted)
        )
        pd.testing.assert_frame_equal(a, b, atol=1e-7)


@pytest.mark.parametrize("model", [CCA(2), RidgeCCA(2)])
def test_the_split_half_test_agrees_with_refitting(model):
    data, options = simulate_study(), {"n_resamples": 1, "n_permutations": 19, "random_state": 0}
    batched, refitted = (
        split_half(m, data, **options).p_values for m in (model, make_pipeline(model))
    )
    assert_array_equal(batched, refitted)


@pytest.mark.parametrize("model", [SparseCCA(2, starts=1), make_pipeline(SparseCCA(2, starts=1))])
def test_split_half_withholds_later_p_values_of_sparse_cca(model, xy):
    options = {"n_resamples": 1, "n_permutations": 1, "random_state": 0, "n_jobs": 1}
    p_values = split_half(model, Views({"x": xy[0], "y": xy[1]}), **options).p_values
    assert_array_equal(np.isnan(p_values), [False, True])


@pytest.mark.parametrize("function", [bootstrap, split_half, feature_test])
def test_results_with_rare_values_are_finite_and_independent_of_n_jobs(function, xy):
    site = ["alone"] + ["a", "b", "c"] * 33
    data = Views({"x": xy[0], "y": np.c_[xy[1], np.arange(100) > 97]}, confounds=site)
    serial, parallel = (
        function(CCA(2), data, n_resamples=250, random_state=1, n_jobs=j).to_frame() for j in (1, 2)
    )
    assert serial.equals(parallel)
    if function is bootstrap:  # mode 2 is noise, and has estimates without intervals
        assert np.isfinite(serial["estimate"]).all()
        serial = serial.query("mode == 1")
    assert np.isfinite(serial.select_dtypes("number")).all(axis=None)


def test_bootstrap_errors_against_an_explicit_loop():
    data = Prepare().select_confounds(simulate_study(400))  # resamples keep the sample's terms
    model, result = CCA(1).fit(data), bootstrap(CCA(1), data, n_resamples=30, random_state=0)
    loadings = []
    for counts in BootstrapSampler(data, 0).draw_samples(range(30)).counts:
        refitted_loadings = CCA(1).fit(data[np.repeat(np.arange(400), counts)]).loadings_["X"][1]
        loadings.append(refitted_loadings * np.sign(refitted_loadings @ model.loadings_["X"][1]))
    rows = result.to_frame().query("view == 'X' and quantity == 'loading'")
    assert_allclose(rows["se"], np.std(loadings, axis=0, ddof=1))
    assert_allclose(rows["ratio"], model.loadings_["X"][1] / np.std(loadings, axis=0, ddof=1))
    assert ((rows["low"] < rows["estimate"]) & (rows["estimate"] < rows["high"])).all()


def simulate_tied_modes(rng, n=1500):
    """Return two modes of equal strength: each subject is duplicated with the modes exchanged."""
    factors = np.repeat(rng.normal(size=(n, 2)), 3, axis=1)
    tables = {view: factors + rng.normal(size=(n, 6)) for view in "xy"}
    return Views({view: np.vstack([t, np.roll(t, 3, axis=1)]) for view, t in tables.items()})


def test_swapped_modes_are_matched_and_their_subspace_is_stable(rng):
    data = simulate_tied_modes(rng)
    result = bootstrap(CCA(2), data, random_state=0)
    assert result.correlations["share_swapped"].min() > 0.1
    assert result.to_frame()["se"].isna().all()
    loadings = result.subspaces[1, 2]["loading", "x"]
    assert (loadings["high"] - loadings["low"]).max() < 0.2
    halves = split_half(CCA(2), data, n_permutations=0, random_state=0)
    assert halves.p_values is None
    assert halves.similarity["x"].mean(0).max() < 0.85
    assert halves.subspace["x"][:, 1].min() > 0.98


def test_the_correlation_is_bias_corrected_and_a_noise_interval_includes_zero():
    data = simulate(200, (20, 10), [0.7], random_state=0).data
    table, r = bootstrap(CCA(2), data, random_state=0).correlations, CCA(2).fit(data).correlations_
    assert table["r_corrected_low"][0] < 0.7 < table["r_corrected_high"][0]
    assert table["r_corrected"][0] < r[0] - 0.03
    assert r[1] > 0.4
    assert (table["r_corrected_low"][1], np.isnan(table["r_corrected"][1])) == (0, True)


def test_small_strata_do_not_narrow_bootstrap_intervals(xy):
    widths = []
    for strata in (None, np.arange(100) // 2):
        data = Views({"x": xy[0], "y": xy[1]}, strata=strata)
        (row,) = bootstrap(CCA(1), data, n_resamples=200, random_state=0).correlations.itertuples()
        widths.append(row.r_corrected_high - row.r_corrected_low)
    assert 1 < widths[1] / widths[0] < 2  # the pairs take half of the degrees of freedom


def test_bootstrap_memory_does_not_grow_with_the_resamples():
    data, peaks = simulate(300, (60, 20), random_state=0).data, []
    for count in (200, 2000):
        tracemalloc.start()
        bootstrap(PLS(), data, n_resamples=count, n_jobs=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_split_halves_against_an_explicit_loop():
    data = simulate_study()
    result = split_half(PLS(2), data, n_resamples=3, n_permutations=0, random_state=0)
    for split, mask in enumerate(
        SplitSampler(data, 0.5, 0, RandomStream.HALVES).draw_batch(range(3))
    ):
        fits = [PLS(2).fit(data[rows]) for rows in (mask, ~mask)]
        a, b = (fit.loadings_["X"] for fit in fits)
        assert_allclose(result.similarity["X"][split], [compute_cosine(a[k], b[k]) for k in (1, 2)])
        assert_allclose(
            result.subspace["X"][split, 1], np.sqrt(np.mean(np.cos(subspace_angles(a, b)) ** 2))
        )
        pearson = fits[0].weights_["X"].corrwith(fits[1].weights_["X"]).abs()
        assert_allclose(result.weight_correlation["X"][split], pearson)


def test_features_are_assigned_to_their_true_modes(rng):
    factors, members = rng.normal(size=(1500, 2)) * [1.2, 0.6], np.arange(7)[:, None] // 2 == [0, 1]
    data = Views({view: factors @ members.T + rng.normal(size=(1500, 7)) for view in "xy"})
    result = feature_test(CCA(2), data, random_state=0)
    for view in "xy":
        assert_array_equal(result.p_values[view] < 0.05, members)
        assert (result.statistics[view].to_numpy()[members] > 0).all()


def test_predicted_singular_values_and_sites(xy):
    site = pd.Series(["tiny"] + ["a", "b", "c"] * 33, name="site")
    data = Views({"x": xy[0], "y": xy[1]}, strata=site)
    with pytest.warns(CovaryWarning, match="never left out: 'tiny'"):
        result = holdout(PLS(2), data, leave_out="Site")
    assert result.by_site()[["site", "n"]].iloc[2].tolist() == ["b", 33]
    model = PLS(2).fit(data[site != "b"])
    with pytest.warns(CovaryWarning, match="Not seen in training"):
        a, b = model.variates(data[site == "b"]).values()
    assert_allclose(result.correlations[1], a.corrwith(b))
    assert_allclose(result.singular_values[1], [a[k].cov(b[k]) for k in (1, 2)])
    with pytest.raises(InputError, match="Did you mean 'site'"):
        holdout(PLS(), data, leave_out="sites")


def test_comparison_uses_the_splits_of_holdout():
    data, options = simulate_study(), {"n_resamples": 5, "random_state": 0}
    result = compare(CCA(), PLS(2), data, **options)
    for model, actual in zip((CCA(2), PLS(2)), result.correlations, strict=True):
        assert_allclose(actual, holdout(model, data, **options).correlations)
    train_data = data[~SplitSampler(data, 0.2, 0).draw_batch(range(1))[0]]
    a, b = (model_class().fit(train_data).loadings_["X"] for model_class in (CCA, PLS))
    assert_allclose(result.agreement["X"][0], [compute_cosine(a[k], b[k]) for k in (1, 2)])
    a, b = (model_class().fit(data).loadings_["Y"] for model_class in (CCA, PLS))
    assert_allclose(result.congruence["Y"].loc[1, 2], compute_cosine(a[1], b[2]))


def test_published_figures_are_the_papers_and_are_labelled(rng):
    data = Views({"x": rng.normal(size=(60, 5)), "y": rng.normal(size=(60, 3))})
    result = published_figures(PLS(), data, n_resamples=50, n_permutations=4000, random_state=0)
    x, y = (v.to_numpy() for v in ((data[n] - data[n].mean()) / data[n].std() for n in "xy"))
    cross = np.array([x.T @ y] + [x.T @ rng.permutation(y) for _ in range(4000)])
    tails = np.cumsum(np.linalg.svd(cross, compute_uv=False)[:, ::-1] ** 2, axis=1)[:, ::-1]
    table = result.to_frame()
    assert_allclose(
        table["p_sum_of_squares_not_valid"], np.mean(tails[1:] >= tails[0], axis=0), atol=0.04
    )
    predicted = np.abs(holdout(PLS(), data, n_resamples=50, random_state=0).singular_values)
    assert_allclose(table["z_train_test_not_valid"], predicted.mean(0) / predicted.std(0, ddof=1))
    assert "not valid" in repr(result)


def test_a_pipeline_without_feature_weights_raises():
    with pytest.raises(InputError, match="as the estimator's `prepare`"):
        bootstrap(make_pipeline(Prepare(pca=2), CCA()), simulate_study())
