"""The batched decompositions agree with LAPACK's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.backend.decompositions import compute_thin_svd, invert_lower_triangular


@pytest.mark.parametrize("size", [1, 16, 17, 75])
def test_triangular_inverse(size, rng):
    matrices = np.tril(rng.normal(size=(3, size, size))) + size * np.eye(size)
    assert_allclose(invert_lower_triangular(matrices), np.linalg.inv(matrices), atol=1e-12)


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (5, 1)])
def test_thin_svd_is_accurate_for_ill_conditioned_and_zero_matrices(shape, rng):
    matrices = rng.normal(size=(2, 3, *shape))
    matrices[0, 1] *= np.logspace(0, -9, shape[1])
    matrices[1, 2] = 0
    left, values, right = compute_thin_svd(matrices)
    assert_allclose(values, np.linalg.svd(matrices, compute_uv=False), rtol=1e-7)
    assert_allclose(left * values[..., None, :] @ right, matrices, atol=1e-12)
    for gram in (left.mT @ left, right @ right.mT):
        assert_allclose(gram - np.eye(min(shape)), 0, atol=1e-7)
