"""`univariate_test` against nilearn and SciPy, and on grouped and incomplete data."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import covary
from covary import InputError, Prepare, Views, univariate_test
from covary.nulls.corrections.correction import select_correction
from covary.nulls.corrections.spatial import score_cluster_mass, score_tfce
from covary.nulls.leverage import adjust_for_leverage
from covary.nulls.statistics.univariate import PairwiseNullMaps, PairwiseStatistic
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import SignFlipScheme

OPTIONS = {"prepare": Prepare(expand_confounds=False), "random_state": 0, "n_jobs": 1}


def compute_t(x, y, confounds):
    """Return the t of `y` in the least-squares regression of the vector `x`."""
    design = np.column_stack([y, np.ones(len(y)), confounds])
    coefficients, squares, rank, _ = np.linalg.lstsq(design, x)
    variance = squares[0] / (len(x) - rank) * np.linalg.inv(design.T @ design)[0, 0]
    return coefficients[0] / np.sqrt(variance)


@pytest.fixture
def tables(rng):
    x, y, confounds = (rng.normal(size=(200, width)) for width in (30, 3, 2))
    x[:, :6] += np.linspace(0.15, 0.4, 6) * y[:, :1] + confounds[:, :1]
    return x, y + confounds[:, :1], confounds


def test_max_t_agrees_with_nilearn(tables):
    from nilearn.mass_univariate import permuted_ols

    x, y, confounds = tables
    result = univariate_test(Views({"x": x, "y": y}, confounds=confounds), **OPTIONS)
    expected = permuted_ols(y[:, :1], x, confounds, n_perm=0, output_type="dict")
    assert_allclose(result.statistics[0], expected["t"][0])
    result = univariate_test(Views({"x": x, "y": y[:, :1]}, confounds=confounds), **OPTIONS)
    expected = permuted_ols(y[:, :1], x, confounds, n_perm=1_999, random_state=0)
    assert_allclose(result.p_values[0], 10 ** -expected["logp_max_t"][0], atol=0.04)


def test_fdr_agrees_with_scipy(tables):
    x, y, confounds = tables
    data = Views({"x": x, "y": y}, confounds=confounds)
    result = univariate_test(data, correction="fdr", **OPTIONS)
    expected = stats.false_discovery_control(2 * stats.t.sf(abs(result.statistics), 196), axis=None)
    is_small = expected < 0.2
    assert is_small.sum() > 2
    assert_allclose(result.p_values.to_numpy().ravel()[is_small], expected[is_small], atol=0.02)


def test_spatial_scores_agree_with_nilearn(rng):
    from nilearn.maskers import NiftiMasker
    from nilearn.mass_univariate import permuted_ols

    series, score = ndimage.gaussian_filter(rng.normal(size=(7, 6, 5, 40)), 1), rng.normal(size=40)
    series[1:4, 1:4, 1:3] += 0.1 * score
    scans = covary.read_images(nibabel.Nifti1Image(series, np.eye(4)))
    data = Views({"brain": scans, "score": score})
    masker = NiftiMasker(nibabel.Nifti1Image(np.ones((7, 6, 5), np.uint8), np.eye(4))).fit()
    options = {"n_perm": 1, "masker": masker, "tfce": True, "threshold": 0.001, "random_state": 0}
    expected = permuted_ols(score[:, None], scans.to_numpy(), **options)
    t = univariate_test(data, n_resamples=1, **OPTIONS).statistics.to_numpy(np.float32)[:, 0]
    incidence = select_correction("tfce", data).incidences["brain"]
    features, masses = score_cluster_mass(t, incidence, stats.t.isf(0.0005, 38))
    assert_array_equal(features, np.flatnonzero(expected["mass"][0]))
    assert_allclose(masses, expected["mass"][0][features], rtol=1e-4)
    features, scores = score_tfce(t, incidence)
    rescaled = np.abs(expected["tfce"][0][features]) * np.abs(t).max() / 100
    assert_allclose(scores, rescaled, atol=0.03 * scores.max())


@pytest.mark.parametrize(("row_count", "map_view"), [(60, "x"), (60, "y"), (2_200, "x")])
def test_null_maps_are_refits_to_flipped_residuals(rng, row_count, map_view):
    x, y, confounds = (rng.normal(size=(row_count, width)) for width in (4, 2, 3))
    data = Views({"x": x, "y": y}, confounds=confounds, groups=np.arange(row_count) // 2)
    scheme = use_buckets(SignFlipScheme(data, 1))
    (tile,) = PairwiseNullMaps(PairwiseStatistic(data, map_view), scheme, 9).iterate_tiles(range(3))
    basis = np.linalg.qr(np.column_stack([np.ones(row_count), confounds]))[0]
    residuals = y - basis @ (basis.T @ y)
    rows = adjust_for_leverage(residuals / residuals.std(axis=0), basis, data.group_codes())
    expected = [
        [[compute_t(a, signs * b, confounds) for a in x.T] for b in rows.T]
        for signs in scheme.draw_batch(range(3))
    ]
    assert_allclose(tile.values if map_view == "x" else tile.values.mT, expected, atol=1e-3)


def test_skewed_views_are_also_permuted(rng, tables):
    lesions, score = 1.0 * (rng.random((60, 40)) < 0.1), rng.lognormal(size=60)
    lesions[:, 0] = score >= np.sort(score)[-12]
    result = univariate_test(Views({"x": lesions, "y": score}), n_resamples=1_999, **OPTIONS)
    assert "permuting" in result.description
    null = [np.corrcoef(rng.permutation(score), lesions.T)[0, 1:] for _ in range(1_000)]
    expected = np.mean(np.abs(null).max(axis=1) >= result.correlations.abs().to_numpy(), axis=1)
    assert np.all(result.p_values[0] > expected - 0.05)
    symmetric = univariate_test(Views({"x": tables[0], "y": tables[1]}), n_resamples=9)
    assert "permuting" not in symmetric.description


def test_confounds_of_either_view_and_strata_are_removed(tables):
    x, y, confounds = tables
    strata, by_view = np.arange(200) % 2, {"x": confounds[:, :1], "y": confounds[:, 1:]}
    result = univariate_test(Views({"x": x, "y": y}, confounds=by_view, strata=strata), **OPTIONS)
    expected = compute_t(x[:, 2], y[:, 1], np.column_stack([confounds, strata]))
    assert result.statistics.iloc[2, 1] == pytest.approx(expected)


def test_absorbed_levels_count_as_confounds(rng):
    x, y, levels = rng.normal(size=(330, 2)), rng.normal(size=330), np.arange(330) // 3
    data = Views({"x": x, "y": y}, confounds=pd.DataFrame({"family": pd.Categorical(levels)}))
    expected = compute_t(x[:, 0], y, np.eye(110)[levels][:, 1:])
    assert univariate_test(data, **OPTIONS).statistics.iloc[0, 0] == pytest.approx(expected)


def test_pairs_use_their_observed_rows(tables):
    x, y, confounds = tables
    x[:50, 5], y[150:, 0], x[:, 7], x[8:, 8], confounds[60, 0] = np.nan, np.nan, 2, np.nan, np.nan
    data = Views({"x": x, "y": y}, confounds=confounds)
    with pytest.warns(covary.CovaryWarning, match="confound is missing for 1 subject"):
        result = univariate_test(data, n_resamples=199, random_state=0)
    rows = np.setdiff1d(np.arange(50, 150), 60)
    expected = compute_t(x[rows, 5], y[rows, 0], confounds[rows])
    assert result.statistics.iloc[5, 0] == pytest.approx(expected, rel=0.05)
    assert np.flatnonzero(result.p_values.isna().any(axis=1)).tolist() == [7, 8]
    with pytest.raises(InputError, match="missing"):
        univariate_test(data, prepare=Prepare())


def test_ranks_give_spearman_correlations(tables):
    x, y, _ = tables
    prepare = Prepare(distribution="rank", pca=2)
    result = univariate_test(Views({"x": np.exp(x), "y": y}), prepare=prepare, n_resamples=9)
    assert_allclose(result.correlations, stats.spearmanr(x, y).statistic[:30, 30:], atol=1e-9)


def test_sites_are_harmonized_on_request(tables):
    x, y, _ = tables
    sites = np.arange(200) % 2
    views, confounds = {"x": x * (1 + 9 * sites[:, None]), "y": y}, pd.DataFrame({"site": sites})
    data, prepare = Views(views, confounds=confounds), Prepare(harmonize="site")
    result = univariate_test(data, prepare=prepare, n_resamples=9)
    harmonized = prepare.fit_transform(data).arrays
    expected = compute_t(harmonized["x"][:, 5], harmonized["y"][:, 0], sites)
    assert result.statistics.iloc[5, 0] == pytest.approx(expected)


@pytest.mark.parametrize("correction", ["max", "fdr", "cluster", "tfce"])
def test_result_depends_on_neither_cores_nor_view_order(rng, correction):
    series, scores = rng.normal(size=(5, 4, 3, 50)), rng.normal(size=(50, 2))
    series[:2, :2] += scores[:, 0]
    views = {"brain": covary.read_images(nibabel.Nifti1Image(series, np.eye(4))), "scores": scores}
    options = {"correction": correction, "n_resamples": 299, "random_state": 0}
    result = univariate_test(Views(views), n_jobs=1, **options)
    swapped = univariate_test(Views(dict(reversed(views.items()))), n_jobs=2, **options)
    pd.testing.assert_frame_equal(result.p_values, swapped.p_values.T)
    is_signal = np.zeros((5, 4, 3), bool)
    is_signal[:2, :2] = True
    assert (result.p_values[0][is_signal.ravel()] < 0.05).all()
    assert (result.p_values < 0.05).sum(axis=None) <= 14
    assert swapped.find_clusters()["size"][0] >= 12
    assert list(result.to_frame()) == ["first", "second", "r", "t", "p"]
    assert "of 120 pairs" in repr(result)


def test_invalid_input_is_rejected(tables):
    x, y, confounds = tables
    with pytest.raises(InputError, match="two views"):
        univariate_test(Views({"x": x, "y": y, "z": confounds}))
    with pytest.raises(InputError, match="adjacent"):
        univariate_test(Views({"x": x, "y": y}), correction="cluster")
    with pytest.raises(InputError, match="degrees of freedom"), pytest.warns(match="only 8"):
        univariate_test(Views({"x": x, "y": y}, confounds=confounds)[:4])
    with pytest.raises(InputError, match="no images"):
        univariate_test(Views({"x": x, "y": y}), n_resamples=9).find_clusters()
