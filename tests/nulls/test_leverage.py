"""The leverage adjustment of independent rows, against the general one for groups."""

import numpy as np
from numpy.testing import assert_allclose

from covary.nulls.leverage import adjust_for_leverage


def test_independent_rows_equal_groups_padded_with_a_zero_row():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(30), rng.normal(size=(30, 3)), np.arange(30) == 4])
    basis, values = np.linalg.qr(design)[0], rng.normal(size=(30, 5)) * rng.gamma(2, size=(30, 1))
    residuals = values - basis @ (basis.T @ values)
    padded = [np.vstack([table, np.zeros(table.shape[1])]) for table in (residuals, basis)]
    expected = adjust_for_leverage(*padded, np.arange(31) % 30)[:30]
    assert_allclose(adjust_for_leverage(residuals, basis, np.arange(30)), expected, atol=1e-12)
