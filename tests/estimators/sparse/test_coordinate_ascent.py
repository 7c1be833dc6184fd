"""Bounded CCA reaches the optimum that an enumeration of all supports finds."""

from itertools import product

import numpy as np
import pytest

from covary import ConstrainedCCA
from covary.solvers.constrained.coordinate_ascent import ascend_coordinates


def find_best_nonnegative_correlation(x, y):
    """Return the largest canonical correlation of any columns of `x` whose weights share a sign."""
    x, y_basis, best = x - x.mean(axis=0), np.linalg.qr(y - y.mean(axis=0))[0], 0.0
    for mask in list(product([False, True], repeat=x.shape[1]))[1:]:
        basis, triangular = np.linalg.qr(x[:, list(mask)])
        left, correlations, _ = np.linalg.svd(basis.T @ y_basis, full_matrices=False)
        weights = np.linalg.solve(triangular, left)
        is_feasible = (weights >= 0).all(axis=0) | (weights <= 0).all(axis=0)
        best = correlations[is_feasible].max(initial=best)
    return best


@pytest.mark.parametrize("noise_scale", [1, 0.3, 0.003], ids=["low", "high", "extreme"])
@pytest.mark.parametrize("seed", range(4))
def test_nonnegative_weights_are_optimal_at_any_collinearity(seed, noise_scale):
    rng = np.random.default_rng(seed)
    sources = rng.normal(size=(150, 2))
    x = sources[:, :1] + noise_scale * rng.normal(size=(150, 5))
    y = sources @ rng.normal(size=(2, 3)) + rng.normal(size=(150, 3))
    (actual,) = ConstrainedCCA(bounds={"X": (0, None)}).fit(x, y).correlations_
    assert actual == pytest.approx(find_best_nonnegative_correlation(x, y), abs=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_sweeps_stay_within_bounds_and_never_lower_the_correlation(seed):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(60, 1)) + rng.normal(size=(60, 7))
    lower, upper = rng.uniform(-1, 0.2, 7), rng.uniform(0.3, 1, 7)
    weights, correlations = upper.copy(), []
    for _ in range(10):
        correlations.append(
            np.corrcoef(table[:, :4] @ weights[:4], table[:, 4:] @ weights[4:])[0, 1]
        )
        assert not ascend_coordinates(np.cov(table.T), 4, lower, upper, weights, 0.0, 1)
        assert np.all((lower <= weights) & (weights <= upper))
    assert np.diff(correlations).min() > -1e-12
    assert correlations[-1] > correlations[0]
