"""The first mode for a grid of shrinkages equals that of an SVD for each pair."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.solvers.ridge_grid import solve_ridge_grid


@pytest.mark.parametrize("shape", [(1, 1), (9, 1), (20, 10), (6, 40), (60, 45), (30, 80)])
@pytest.mark.parametrize("unit", [1.0, 1e-30])
def test_weights_equal_singular_vectors(shape, unit, rng):
    cross = unit * rng.standard_normal((2, *shape))
    left_scales, right_scales = (rng.uniform(0.1, 2, (2, 3, size)) for size in shape)
    left, right = solve_ridge_grid(cross, left_scales, right_scales)
    for index, i, j in np.ndindex(2, 3, 3):
        a, b = left_scales[index, i], right_scales[index, j]
        u, _, vt = np.linalg.svd(a[:, None] * cross[index] * b)
        vectors = left[index, i, j] / a, right[index, i, j] / b
        cosines = [x @ y / np.linalg.norm(x) for x, y in zip(vectors, (u.T[0], vt[0]), strict=True)]
        assert_allclose(np.prod(cosines), 1, atol=1e-5)


@pytest.mark.parametrize("size", [8, 40])
@pytest.mark.parametrize("case", ["clustered", "rank_one", "zero"])
def test_special_spectra(size, case, rng):
    u, v = np.linalg.qr(rng.standard_normal((2, size, size)))[0]
    is_first = np.arange(size) == 0
    values = {
        "clustered": 1 + 0.01 * np.where(is_first, 1.2, rng.random(size)),
        "rank_one": is_first,
        "zero": np.zeros(size),
    }[case]
    left, right = solve_ridge_grid(u * values @ v.T, np.ones((1, size)), np.ones((1, size)))
    if case == "zero":
        assert not left.any()
    else:
        assert abs(right[0, 0] @ v[:, 0]) / np.linalg.norm(right) == pytest.approx(1, abs=1e-4)
