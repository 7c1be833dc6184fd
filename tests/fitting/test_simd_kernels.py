"""The kernels with explicit SIMD vectors against NumPy, at the edges of their blocks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.fitting.moments.ranked_kernels import (
    _group_rows,
    add_column_products,
    add_row_products,
    compress_rows,
    gather_rows,
)
from covary.fitting.wide.kernels import combine_rows


@pytest.mark.parametrize("squares_last", [False, True])
@pytest.mark.parametrize("vector_count", [2, 4, 6, 12])
def test_row_combinations_equal_matrix_products(vector_count, squares_last):
    rng, row_counts = np.random.default_rng(0), np.array([8, 5, 0])
    rows = np.array([rng.permutation(11)[:8] for _ in row_counts], np.uint64)
    coefficients = rng.normal(size=(3, 8, vector_count)).astype(np.float32)
    used = coefficients * (np.arange(8) < row_counts[:, None])[..., None]
    for width in (1, 23, 24, 25, 100):
        chunk = rng.normal(size=(11, width)).astype(np.float32)
        expected = used.mT @ chunk[rows]
        if squares_last:
            expected[:, -1:] = used.mT[:, -1:] @ chunk[rows] ** 2
        actual = combine_rows(chunk, rows, row_counts, coefficients, squares_last)
        assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("column_count", [1, 7, 12, 13, 23])
def test_column_products_ignore_the_padding(column_count):
    rng = np.random.default_rng(0)
    for length in (1, 8, 37, 40):
        columns = np.full((24, 40), np.nan, np.float32)
        columns[:column_count, :length] = values = rng.normal(size=(column_count, length))
        actual = np.ones((column_count, column_count))
        add_column_products(columns, length, actual)
        assert_allclose(np.tril(actual), np.tril(1 + values @ values.T), atol=1e-4)


@pytest.mark.parametrize("sum_type", [np.uint16, np.uint32])
@pytest.mark.parametrize("row_count", [8, 9, 31, 1_700])
@pytest.mark.parametrize("fraction", [0.0, 0.05, 0.5, 1.0])
def test_gathered_rows_equal_indexing(fraction, row_count, sum_type):
    rng = np.random.default_rng(row_count)
    is_selected = rng.random(row_count) < fraction
    is_selected[-1] = fraction > 0
    rows = np.flatnonzero(is_selected).view(np.uintp)
    starts, _, offsets = _group_rows(rows, row_count)
    assert (starts + 8 <= row_count).all() and (offsets < 8).all()  # the loads stay in bounds
    factors = np.sqrt(rng.integers(1, 4, len(rows)), dtype=np.float32)
    columns = rng.normal(size=(3, row_count)).astype(np.float32)
    subject_count = 32_767 if sum_type == np.uint16 else 500_000
    sums = tuple(
        rng.integers(2 * subject_count, size=(n, row_count), dtype=sum_type) for n in (5, 2)
    )
    ranks = (np.vstack(sums).astype(float) - subject_count) / 2
    expected = np.vstack([columns, ranks])[:, rows] * factors
    arguments = columns, sums, subject_count, rows, factors
    for gather in (gather_rows, compress_rows):
        actual = np.full((11, len(rows) + 8), np.nan, np.float32)
        gather(*arguments, actual)
        assert_allclose(actual[:10, : len(rows)], expected, rtol=2e-7)
        assert np.isnan(actual[10]).all()
    products, norms = np.zeros((10, 10)), np.linalg.norm(expected, axis=1)
    add_row_products(*arguments, products)
    errors = np.tril(products - expected @ expected.T)
    assert (np.abs(errors) <= 1e-6 * np.outer(norms, norms)).all()
