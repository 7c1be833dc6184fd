"""The pooled correlation of leave-one-site-out validation, and its interval."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import covary
from covary.inference.stability.site_pooling import pool_site_correlations


def pool_mode(correlations, counts, training_correlation):
    table = pool_site_correlations(np.c_[correlations], np.array(counts), [training_correlation])
    return table.iloc[0, 1:].to_numpy(float)


def test_equal_heterogeneous_sites_without_overfitting_give_the_t_interval():
    r = np.array([0.3, 0.5, 0.7, 0.4, 0.6])
    expected = stats.ttest_1samp(np.arctanh(r), 0).confidence_interval()
    assert_allclose(
        np.arctanh(pool_mode(r, [10**6] * 5, 0.1)), [np.arctanh(r).mean(), *expected], atol=1e-5
    )


def test_overfitting_widens_the_interval_of_homogeneous_sites():
    z, half_width = np.arctanh(0.5) - 0.5 / 204, 1.96 / np.sqrt(400)
    exact, overfitted = (pool_mode([0.5] * 4, [103] * 4, r) for r in (0.3, 0.9))
    assert_allclose(np.arctanh(exact), [z, z - half_width, z + half_width], atol=1e-4)
    assert overfitted[1] < exact[1] < overfitted[0] < exact[2] < overfitted[2]


def test_fewer_than_two_informative_sites_give_nan():
    assert np.isnan(pool_mode([0.5, 1.0], [50, 3], 0.6)).all()


@pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
def test_holdout_pools_sites_and_counts_a_group_once():
    data = covary.simulate(600, correlations=[0.6], n_sites=6, random_state=0).data
    rows = np.arange(len(data)).repeat(3)
    repeated = covary.Views(
        {view: values[rows] for view, values in data.arrays.items()},
        confounds=data.confounds[data.names[0]].iloc[rows].reset_index(drop=True),
        groups=rows,
    )
    model = covary.CCA(1, prepare=covary.Prepare(expand_confounds=False))
    result, actual = (
        covary.holdout(model, x, leave_out="site", n_jobs=1) for x in (data, repeated)
    )
    row = result.to_frame().iloc[0]
    assert 0.4 < row["r_pooled_low"] < 0.6 < row["r_pooled_high"] < 0.7
    assert_allclose(actual.pooled, result.pooled, atol=1e-6)
    assert covary.holdout(model, data, n_resamples=2, n_jobs=1).pooled is None
