import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_held_out_correlations
from sklearn.pipeline import make_pipeline

from covary import (
    CCA,
    PLS,
    CovaryWarning,
    InputError,
    Prepare,
    RidgeCCA,
    Views,
    analyze,
    holdout,
    simulate,
)
from covary.resampling.splits import SplitSampler


def assert_matches_refitting(model, data, tolerance=1e-8):
    """Compare the batched path with refitted clones, and return the held-out correlations."""
    actual, expected = (
        holdout(m, data, n_resamples=40, random_state=0) for m in (model, make_pipeline(model))
    )
    assert np.isfinite(actual.correlations).all()
    assert_allclose(actual.correlations, expected.correlations, atol=tolerance)
    return actual.correlations


@pytest.mark.parametrize("rank", [False, True])
@pytest.mark.parametrize(
    ("p", "shrinkage", "pca"),
    [
        *((8, s, pca) for s in (0, 0.4, 1, "auto") for pca in (None, 3, 0.8)),
        (120, 0, 3),
        (120, "auto", None),
        (120, 1, None),
    ],
)
def test_every_step_is_fitted_to_the_training_rows(p, shrinkage, pca, rank, rng):
    factor, zx = rng.normal(size=(80, 1)), rng.normal(size=(80, 3))
    x, y = ((factor + zx[:, :1] + rng.normal(size=(80, k))).round(1) for k in (p, 5))
    data = Views({"x": x, "y": y}, confounds={"x": zx, "y": zx[:, :1]})
    prepare = Prepare(distribution="rank" if rank else None, pca=pca)
    actual = holdout(
        RidgeCCA(2, shrinkage=shrinkage, prepare=prepare), data, n_resamples=6, random_state=2
    )
    expected = [
        compute_held_out_correlations((x, y), (zx, zx[:, :1]), test, shrinkage, 2, rank, pca)
        for test in SplitSampler(data, 0.2, 2).draw_batch(range(6))
    ]
    assert_allclose(actual.correlations, expected, atol=1e-8)


@pytest.mark.parametrize("model_class", [CCA, PLS, RidgeCCA])
@pytest.mark.parametrize("distribution", [None, "rank"])
def test_rare_values_tiny_sites_and_nested_scanners(model_class, distribution, xy):
    is_rare = np.arange(100) < 2
    site = np.array(["a", "b", "c"])[np.arange(100) % 3].astype(object)
    site[50], site[60:62] = "alone", "pair"
    confounds = pd.DataFrame(
        {"site": site, "scanner": np.isin(site, ["a", "b"]), "dose": 1.0 * np.roll(is_rare, 9)}
    )
    data = Views({"x": xy[0], "y": np.c_[xy[1], is_rare]}, confounds=confounds)
    model = model_class(prepare=Prepare(distribution=distribution))
    assert_matches_refitting(model, data)
    analysis = analyze(model, data, n_permutations=99, n_splits=50, random_state=0)
    numbers = analysis.modes.select_dtypes("number")
    assert np.isfinite(numbers.filter(regex="^(?!r_corrected)")).all(axis=None)
    assert np.isfinite(numbers.iloc[0]).all()
    assert np.isfinite(analysis.scores).all(axis=None)


def test_a_variate_that_is_constant_in_the_test_rows_counts_as_zero(xy):
    data = Views({"x": xy[0], "y": np.arange(100) < 2})
    is_constant = ~SplitSampler(data, 0.2, 0).draw_batch(range(40))[:, :2].any(axis=1)
    assert is_constant.any()
    assert_array_equal(assert_matches_refitting(CCA(), data)[is_constant], 0)


@pytest.mark.parametrize("model", [CCA(), CCA(prepare=Prepare(pca=1.0)), RidgeCCA(shrinkage=0.1)])
def test_ill_conditioned_views(model, xy, rng):
    x = np.c_[xy[0], xy[0].sum(1) + 1e-5 * rng.normal(size=100)] + 1e4
    assert_matches_refitting(
        model, Views({"x": x, "y": xy[1]}, confounds=rng.normal(size=100)), 1e-5
    )


def test_an_outlier_in_the_test_rows_does_not_affect_training(xy):
    xy[0][0, 0] = 1e9
    assert_matches_refitting(CCA(), Views({"x": xy[0], "y": xy[1]}), 1e-6)


def test_unequal_groups_give_at_least_three_test_subjects(xy):
    groups = np.r_[np.arange(6), np.repeat(np.arange(6, 10), 10)]
    data = Views({"x": xy[0][:46], "y": xy[1][:46]}, groups=groups)
    assert SplitSampler(data, 0.2, 0).draw_batch(range(200)).sum(1).min() >= 3


def test_unseen_sites_produce_no_spurious_correlation(rng):
    site = np.repeat(np.arange(10), 60)
    shift = 5 * rng.normal(size=(10, 1))[site]
    views = {"x": shift + rng.normal(size=(600, 1)), "y": shift + rng.normal(size=(600, 1))}
    assert (
        np.abs(
            assert_matches_refitting(CCA(), Views(views, confounds=site.astype(str), groups=site))
        ).max()
        < 0.3
    )


def test_held_out_correlations_are_near_the_population_values():
    data = simulate(3000, (10, 5), [0.5], n_sites=4, random_state=0).data
    serial, parallel = (holdout(CCA(2), data, random_state=0, n_jobs=jobs) for jobs in (1, 2))
    assert_array_equal(serial.correlations, parallel.correlations)
    assert serial.correlations.shape == (1000, 2)
    assert_allclose(serial.to_frame()["r_holdout"], [0.5, 0], atol=0.05)


def test_degenerate_splits_are_counted_without_raising(rng):
    data = Views({"x": rng.normal(size=(25, 15)), "y": rng.normal(size=(25, 6))})
    with pytest.warns(CovaryWarning, match="In 20 of 20 splits"):
        result = holdout(CCA(), data, n_resamples=20)
    assert result.n_forced == 20
    assert np.isfinite(result.correlations).all()
    with pytest.raises(InputError, match="whatever the data"):
        holdout(CCA(), data[:21])


def test_invalid_arguments_raise(xy):
    data = Views({"x": xy[0], "y": xy[1]})
    for arguments, options, message in [
        ((CCA(), data), {"test_size": 20}, "between 0 and 1"),
        ((PLS(), data[:10]), {}, "too few for a correlation"),
        ((CCA(), xy), {}, "Expected a covary.Views"),
        ((CCA, data), {}, "Expected an estimator"),
    ]:
        with pytest.raises(InputError, match=message):
            holdout(*arguments, **options)
