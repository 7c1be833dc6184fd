import numpy as np
import pytest
from scipy.signal import lfilter

from covary import CCA, Views, permutation_test
from covary.core.errors import CovaryWarning


def test_undeclared_time_series_are_tested_in_blocks_and_against_surrogates(rng):
    x, y = lfilter([1], [1, -0.8], rng.normal(size=(2, 400, 3)), axis=1)
    data = Views({"x": x, "y": y})
    with pytest.warns(CovaryWarning, match="Adjacent rows are autocorrelated"):
        result = permutation_test(CCA(), data, n_resamples=99, random_state=0)
    assert "20 blocks" in result.description and "phases" in result.description
    assert result.p_values[0] > 0.05
    options = {"n_resamples": 99, "random_state": 0}
    assert permutation_test(CCA(), data, scheme="flip", **options).scheme == "flip"
    assert permutation_test(CCA(), data, scheme="phase", **options).p_values[0] > 0.05


def test_rows_sorted_by_site_or_score_are_not_treated_as_a_time_series(rng):
    site, (x, y) = np.repeat(list("abcd"), 50), rng.normal(size=(2, 200, 3))
    shifts = np.repeat(rng.normal(0, 3, (4, 3)), 50, axis=0)
    by_site = Views({"x": x + shifts, "y": y + shifts}, confounds=site)
    assert permutation_test(CCA(), by_site, n_resamples=99, random_state=0).p_values[0] > 0.05
    score = np.sort(y[:, :1], axis=0)
    by_score = Views({"x": x + 0.4 * score, "y": score})
    assert permutation_test(CCA(), by_score, n_resamples=99, random_state=0).p_values[0] == 0.01
