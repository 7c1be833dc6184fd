import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import beta, pearsonr, wishart

from covary import CCA, PLS, InputError, Views, parametric_test
from covary.solvers.null_statistics.largest_root import compute_largest_root_tail

STATISTICS = ["wilks", "pillai", "hotelling_lawley", "roy"]


@pytest.mark.parametrize("statistic", STATISTICS)
def test_one_column_each_is_pearsons_test(statistic, xy):
    x, y = xy[0][:20, :1], xy[1][:20, 0]
    assert_allclose(
        parametric_test(CCA().fit(x, y), statistic).p_values, [pearsonr(x[:, 0], y).pvalue]
    )


@pytest.mark.parametrize(("p", "residual_dof"), [(1, 10), (7, 40), (160, 40_000)])
def test_a_single_root_is_beta_distributed(p, residual_dof):
    for tail in (0.9, 0.05, 1e-5):
        root = beta.isf(tail, p / 2, (residual_dof - p) / 2)
        assert_allclose(compute_largest_root_tail(root, p, 1, residual_dof), tail, atol=1e-7)


@pytest.mark.parametrize(
    ("p", "q", "residual_dof"), [(2, 2, 4), (5, 3, 41), (12, 12, 30), (60, 30, 5000)]
)
def test_roys_distribution_against_simulation(p, q, residual_dof, rng):
    between, within = (
        wishart(df, np.eye(q)).rvs(4000, random_state=rng) for df in (p, residual_dof - p)
    )
    roots = np.linalg.eigvals(np.linalg.solve(between + within, between)).real.max(axis=1)
    for tail in (0.5, 0.05):
        actual = compute_largest_root_tail(np.quantile(roots, 1 - tail), p, q, residual_dof)
        assert abs(actual - tail) < 3.5 * np.sqrt(tail * (1 - tail) / 4000)


def test_p_ignores_n_components_and_is_zero_for_a_perfect_correlation(xy):
    all_modes, leading_modes = (parametric_test(CCA(k).fit(*xy)).p_values for k in (None, 2))
    assert_allclose(leading_modes, all_modes[:2])
    for statistic in [*STATISTICS, "bartlett"]:
        assert parametric_test(CCA().fit(xy[0], xy[0][:, 0]), statistic).p_values[0] < 1e-12


def test_unsupported_models_raise(xy):
    views, codes = {"x": xy[0], "y": xy[1]}, np.arange(100) // 2
    for model, message in [
        (CCA(), "fitted CCA"),
        (PLS().fit(*xy), "plain CCA"),
        (CCA().fit(Views(views, groups=codes)), "not independent"),
        (CCA().fit(Views(views, confounds={"x": codes})), "same confounds"),
    ]:
        with pytest.raises(InputError, match=message):
            parametric_test(model)
