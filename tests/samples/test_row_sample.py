"""Samples that are stored as rows, against NumPy's direct computations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.samples.basis import build_orthonormal_basis
from covary.samples.rows import RowSample, compute_principal_components


def build_table(singular_values, row_count=400):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, len(singular_values)))
    left = np.linalg.qr(values - values.mean(axis=0))[0]
    return left * singular_values @ np.linalg.qr(values[: len(singular_values)])[0]


def test_ill_conditioned_tall_table_has_precise_components():
    expected = np.logspace(0, -6.8, 12)
    scores, axes = compute_principal_components(build_table([*expected, 1e-9, 0, 0]))
    assert_allclose(np.sqrt(axes.variances * 399), expected, rtol=1e-8)
    assert_allclose(np.corrcoef(scores.T), np.eye(12), atol=1e-8)


@pytest.mark.parametrize("smallest_value", [0.1, 1e-6])
def test_basis_is_orthonormal_and_spans_collinear_columns(smallest_value):
    table = 3 + build_table([1, 0.5, smallest_value, 0])
    basis = build_orthonormal_basis([table], len(table))
    assert_allclose(basis.T @ basis, np.eye(4), atol=1e-8)
    assert_allclose(basis @ (basis.T @ table), table, atol=1e-9)


@pytest.mark.parametrize("mean", [0, 1e9])
def test_variances_follow_every_change_of_a_block(mean):
    rng = np.random.default_rng(0)
    sample = RowSample.from_blocks({name: mean + rng.normal(size=(50, 3)) for name in "xz"})
    changes = [
        lambda s: s,
        lambda s: s.scale_block_in_place("x", np.array([0.0, 2, 3])),
        lambda s: s.subtract_prediction("x", "z", np.ones((3, 3))),
        lambda s: s.project_block("z", np.ones((3, 2)), "z"),
    ]
    for change in changes:
        sample = change(sample)
        for name, values in sample.blocks.items():
            assert_allclose(sample.compute_variances(name), values.var(axis=0, ddof=1), rtol=1e-12)
            assert_allclose(values.mean(axis=0), 0, atol=1e-12)
