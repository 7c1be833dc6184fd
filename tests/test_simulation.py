import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import skew

from covary import CCA, PLS, InputError, simulate


@pytest.mark.parametrize(("method", "estimator_class"), [("cca", CCA), ("pls", PLS)])
@pytest.mark.parametrize(
    "options", [{}, {"n_confounds": 2, "n_sites": 4, "family_size": 4, "skew": 2, "site_spread": 2}]
)
def test_large_sample_recovers_population_parameters(method, estimator_class, options):
    truth = simulate(100_000, (8, 5), [0.7, 0.3], method=method, random_state=0, **options)
    model = estimator_class(3).fit(truth.data)
    assert_allclose(model.correlations_, [0.7, 0.3, 0], atol=0.02)
    signs = np.sign(np.sum(model.loadings_["X"][[1, 2]] * truth.loadings["X"], axis=0))
    for view in "XY":
        assert_allclose(model.weights_[view][[1, 2]] * signs, truth.weights[view], atol=0.06)
        assert_allclose(model.loadings_[view][[1, 2]] * signs, truth.loadings[view], atol=0.04)


def test_family_skew_and_site_options():
    data = simulate(20_000, correlations=[], family_size=3, skew=2, random_state=0).data
    values, family = data.arrays["X"], data.group_codes()
    assert set(np.bincount(family)) == {1, 2, 3}
    siblings = np.flatnonzero(np.diff(family) == 0)
    assert abs(np.corrcoef(values[siblings, 0], values[siblings + 1, 0])[0, 1] - 0.5) < 0.05
    assert skew(values).min() > 1
    assert_allclose(values.std(0), 1, atol=0.05)

    data = simulate(20_000, correlations=0, n_sites=2, site_spread=3, random_state=0).data
    site_deviations = data["Y"].groupby(data.confounds["Y"]["site"], observed=True).std()
    assert_allclose(site_deviations.iloc[1] / site_deviations.iloc[0], 3, atol=0.15)


def test_wide_views_have_population_correlation():
    truth = simulate(2000, (3000, 4), 0.6, random_state=0)
    scores = [truth.data[view] @ truth.weights[view][1] for view in "XY"]
    assert abs(np.corrcoef(scores)[0, 1] - 0.6) < 0.05


@pytest.mark.parametrize(
    "options", [{"correlations": [0.2, 0.5]}, {"correlations": 1}, {"n_features": 5}, {"decay": 1}]
)
def test_invalid_parameters_raise(options):
    with pytest.raises(InputError, match=next(iter(options))):
        simulate(**options)
