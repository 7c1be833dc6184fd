"""The statistics that combine a sum over roots with the largest root."""

import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_canonical_correlations, compute_residuals, compute_ridge_weights

from covary import CCA, PLS, RidgeCCA, Views, permutation_test
from covary.resampling.permutations import PermutationScheme
from covary.solvers.null_statistics.step_roots import compute_step_roots

OPTIONS = {"n_resamples": 39, "scheme": "permute", "random_state": 5}


def compute_top_squares(matrices):
    return np.linalg.svd(matrices, compute_uv=False)[..., 0] ** 2


def standardize_columns(table):
    return (table - table.mean(axis=0)) / table.std(axis=0, ddof=1)


def simulate_views(rng, shape, loadings):
    """Return two views with one mode for each of `loadings`, each on one feature."""
    row_count, *widths = shape
    latents = rng.normal(size=(row_count, len(loadings))) * loadings
    x, y = (rng.normal(size=(row_count, width)) for width in widths)
    x[:, : len(loadings)] += latents
    y[:, : len(loadings)] += latents
    return standardize_columns(x), standardize_columns(y)


def compute_maximum(compute_statistics, data):
    """Return the observed and then the null maxima of z scores, in the first statistic's units."""
    scheme = PermutationScheme(data, OPTIONS["random_state"])
    pilot = np.array([*map(compute_statistics, scheme.draw_batch(scheme.select_pilot(99)))])
    orders = [np.arange(len(data)), *scheme.draw_batch(range(OPTIONS["n_resamples"]))]
    z_scores = ([*map(compute_statistics, orders)] - pilot.mean(axis=0)) / pilot.std(axis=0)
    return pilot[:, 0].mean() + pilot[:, 0].std() * z_scores.max(axis=1)


@pytest.mark.parametrize("xp", [np, strict])
@pytest.mark.parametrize("subject_count", [50, 5_000])
@pytest.mark.parametrize("shape", [(37, 6, 9), (3, 6, 6), (3, 7, 4), (2, 130, 140)])
def test_step_roots_equal_singular_values(rng, xp, subject_count, shape):
    cross, scales = rng.normal(size=shape), rng.uniform(0.5, 2, (*shape[:2], 4))
    rows = rng.normal(size=(*shape[:2], 2 * shape[1]))
    covariance = rows @ rows.mT
    factors = np.linalg.cholesky(covariance[:, ::-1, ::-1])
    expected = np.zeros((2, shape[0], 4))
    for k in range(1, 4):
        block = cross[:, k:, k:]
        whitened = np.linalg.solve(np.linalg.cholesky(covariance[:, k:, k:]), block)
        expected[..., k] = compute_top_squares([block * scales[:, k:, k, None], whitened])
    for values, options in zip(
        expected, ({"row_scales": scales}, {"factors": factors}), strict=True
    ):
        options = {name: xp.asarray(array) for name, array in options.items()}
        actual = compute_step_roots(xp.asarray(cross), range(1, 4), subject_count, **options)
        assert_allclose(np.from_dlpack(actual), values, rtol=1e-8)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_root_kernel_handles_repeated_and_zero_roots(rng, scale):
    rotation = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    diagonal = np.diag([1, 3, 3, 0, 3 - 1e-9])
    cross = scale * np.stack([np.zeros((5, 5)), np.eye(5), np.ones((5, 5)), rotation @ diagonal])
    expected = np.column_stack([compute_top_squares(cross[:, k:, k:]) for k in range(5)])
    assert_allclose(compute_step_roots(cross, range(5), 5_000), expected, rtol=1e-9)


@pytest.mark.parametrize(("row_count", "loading"), [(80, 1.2), (1_100, 0.5)])
def test_cca_statistic_equals_an_explicit_loop(rng, row_count, loading):
    """Mode 1 is weak enough that Lawley's factor is 1, and that its step uses the root."""
    x, y = simulate_views(rng, (row_count, 6, 4), [loading])
    data = Views({"x": x, "y": y})
    result = permutation_test(CCA(2), data, **OPTIONS)
    a, b = compute_ridge_weights(x, y, [0, 0])
    for k in range(2):

        def compute_statistics(order, k=k):
            r = compute_canonical_correlations(x @ a[:, k:], y[order] @ b[:, k:])
            return -np.log1p(-(r**2)).sum(), -np.log1p(-(r.max() ** 2))

        expected = compute_maximum(compute_statistics, data)
        assert_allclose([result.observed[k], *result.null[:, k]], expected, rtol=1e-4)
        assert result.p_uncorrected[k] == np.mean(expected >= expected[0])


def test_wide_ridge_statistic_equals_an_explicit_loop(rng):
    x, y = simulate_views(rng, (30, 45, 4), [1.0])
    x = standardize_columns(x + rng.normal(size=(30, 1)))
    data = Views({"x": x, "y": y})

    def whiten_view(table, penalty):
        left, singular_values, _ = np.linalg.svd(compute_residuals(table), full_matrices=False)
        variances = singular_values[:29] ** 2 / 29
        return left[:, :29] * np.sqrt(variances / (variances + penalty * variances.mean()))

    pairs = [(x / 29, y), *((whiten_view(x, k), whiten_view(y, k)) for k in (0.1, 1))]

    def compute_statistics(order):
        roots = [np.linalg.svd(u.T @ v[order], compute_uv=False) ** 2 for u, v in pairs]
        return [value for squares in roots for value in (squares.sum(), squares[0])]

    expected = compute_maximum(compute_statistics, data)
    for shrinkage in (0.05, 0.9, "cv"):
        result = permutation_test(RidgeCCA(2, shrinkage=shrinkage), data, **OPTIONS)
        assert_allclose([result.observed[0], *result.null[:, 0]], expected, rtol=1e-4)
        assert result.is_ridge_grid and not result.as_pls
        assert result.p_uncorrected[1] == result.split_rank.p_values[1]


def test_wide_ridge_keeps_a_stepwise_null_where_halves_are_invalid(rng):
    data = Views(dict(zip("xy", simulate_views(rng, (30, 45, 4), [1.0]), strict=True)))
    orders = [rng.permutation(30) for _ in range(19)]
    ridge, pls = (
        permutation_test(model, data, permutations=orders)
        for model in (RidgeCCA(2, shrinkage=0.5), PLS(2))
    )
    assert ridge.is_ridge_grid and ridge.as_pls and ridge.split_rank is None
    assert_allclose(ridge.null[:, 1], pls.null[:, 1], rtol=1e-5)
    assert np.isfinite(ridge.p_values).all()


def test_a_tuned_shrinkage_does_not_enter_the_test_of_mode_1(rng):
    """A statistic at the shrinkage that best fits the observed pairing would be too large."""
    x, y = simulate_views(rng, (60, 8, 5), [])
    tuned = [
        permutation_test(
            RidgeCCA(2, shrinkage={"x": "cv", "y": s}), Views({"x": x, "y": y}), **OPTIONS
        )
        for s in (0.0, 1.0)
    ]
    assert_allclose(tuned[0].null[:, 0], tuned[1].null[:, 0], rtol=1e-5)
    assert not np.allclose(tuned[0].null[:, 1], tuned[1].null[:, 1])


@pytest.mark.parametrize("model_class", [CCA, PLS])
def test_roots_are_used_only_in_the_steps_that_they_can_decide(rng, model_class):
    x, y = simulate_views(rng, (400, 7, 6), [3.0, 0.55])
    combined, sums = (
        permutation_test(model_class(), Views({"x": x, "y": y}), statistic=name, **OPTIONS)
        for name in ("auto", "wilks")
    )
    is_changed = ~np.isclose(combined.null, sums.null, rtol=1e-5).all(axis=0)
    assert_array_equal(is_changed, [False, True, True, False, False, False])
    assert combined.last_significant == 2


def test_supplied_permutations_give_an_exact_test(rng):
    """Over the 12 rotations of the rows, each p-value from 1/12 to 1 occurs once."""
    x, y = simulate_views(rng, (12, 3, 3), [])
    orders = [np.roll(np.arange(12), shift) for shift in range(12)]
    p_values = [
        permutation_test(PLS(1), Views({"x": x[order], "y": y}), permutations=orders).p_values[0]
        for order in orders
    ]
    assert_allclose(np.sort(p_values), np.arange(1, 13) / 12)
