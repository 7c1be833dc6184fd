"""Bayesian CCA against planted factors, and against its updates written out in full."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_canonical_correlations, compute_residuals, correlate_paired_columns

from covary import CCA, BayesianCCA, CovaryWarning, InputError, Prepare, Views
from covary.core.diagnostics import resample_context
from covary.fitting.sources.clone_adapter import CloneAdapter, build_resample
from covary.fitting.wrappers import fit_clone
from covary.solvers.bayesian.elimination import invert_matrix
from covary.solvers.bayesian.variational_bayes import (
    StackedViews,
    fit_best_posterior,
    iterate_posteriors,
)

UNSCALED = Prepare(scale=False)


def simulate_factors(rng, n=200, widths=(40, 25), activity=((1, 1, 1, 0), (1, 1, 0, 1)), noise=1.0):
    z = rng.standard_normal((n, len(activity[0])))
    loadings = [rng.standard_normal((p, len(u))) * u for p, u in zip(widths, activity, strict=True)]
    views = {
        name: z @ matrix.T + noise * rng.standard_normal((n, len(matrix)))
        for name, matrix in zip("xyz", loadings, strict=False)
    }
    return Views(views), z, loadings


def stack_views(data, has_feature_noise):
    tables = [table / table.std() for table in map(compute_residuals, data.arrays.values())]
    widths = [table.shape[1] for table in tables]
    return StackedViews.from_tables(tables, widths, has_feature_noise, len(data) - 1), tables


@pytest.mark.parametrize("noise", ["view", "feature"])
@pytest.mark.parametrize("widths", [(40, 25), (500, 25)])
def test_recovers_shared_and_private_factors(noise, widths, rng):
    data, z, _ = simulate_factors(rng, widths=widths)
    model = BayesianCCA(max_factors=6, noise=noise, starts=2, prepare=UNSCALED).fit(data)
    table = model.factor_table()
    assert table["kind"].tolist() == ["shared", "shared", "private", "private"]
    assert sorted(table["views"]) == ["x", "x, y", "x, y", "y"]
    assert model.n_components_ == 2
    assert_allclose(
        [variances.mean() for variances in model.noise_variances_.values()], 1, atol=0.05
    )
    scores = model.factor_scores(data)[0].to_numpy()
    assert compute_canonical_correlations(scores[:, :2], compute_residuals(z[:, :2])).min() > 0.97
    for view, variates in model.variates(data).items():
        single_view_scores = model.factor_scores(data.without({"x", "y"} - {view}))[0]
        assert_allclose(variates, single_view_scores.iloc[:, :2], atol=1e-9)
    if widths[0] < 100:
        cca = CCA(2).fit(data).variates(data)["y"].to_numpy()
        assert compute_canonical_correlations(cca, variates.to_numpy()).min() > 0.98


def test_three_views_with_a_factor_for_each_pair(rng):
    uses = ((1, 1, 0, 1), (1, 0, 1, 1), (0, 1, 1, 1))
    model = BayesianCCA(starts=2, prepare=UNSCALED).fit(
        simulate_factors(rng, 300, (20, 15, 12), uses)[0]
    )
    assert sorted(model.factor_table()["views"]) == ["x, y", "x, y, z", "x, z", "y, z"]
    assert (model.pair_correlations_ > 0.8).sum().tolist() == [3, 1, 1, 1]


@pytest.mark.parametrize("has_feature_noise", [False, True])
def test_evidence_bound_never_decreases(has_feature_noise, rng):
    views, _ = stack_views(simulate_factors(rng, 60)[0], has_feature_noise)
    run = iterate_posteriors(views, rng.standard_normal((60, 8)))
    bounds = [next(run).bound for _ in range(60)]
    assert np.diff(bounds).min() > -1e-6
    assert bounds[-1] - bounds[30] < 0.1


@pytest.mark.parametrize("has_feature_noise", [False, True])
def test_result_is_a_fixed_point_of_the_textbook_updates(has_feature_noise, rng):
    (views, tables), n = stack_views(simulate_factors(rng, 100, (12, 8))[0], has_feature_noise), 99
    posterior, _ = fit_best_posterior(views, 6, 1, 0, 1e-9)
    count, information, evidence = len(posterior.score_gram), 0, 0
    for table, loadings, alpha in zip(
        tables, posterior.iterate_loadings(views), posterior.alphas, strict=True
    ):
        taus = np.broadcast_to(loadings.precisions[:, 0], table.shape[1])
        covariances = np.linalg.inv(np.diag(alpha) + taus[:, None, None] * posterior.score_gram)
        second_moments = covariances + loadings.means[:, :, None] * loadings.means[:, None]
        assert_allclose(alpha, table.shape[1] / np.diag(second_moments.sum(axis=0)), rtol=1e-3)
        information += np.tensordot(taus, second_moments, 1)
        evidence += table @ (taus[:, None] * loadings.means)
    z = evidence @ (covariance := np.linalg.inv(np.eye(count) + information))
    assert_allclose(squares := z.T @ z + n * covariance, posterior.score_gram, atol=0.02)
    means = (covariances @ (taus[:, None] * table.T @ z)[..., None])[..., 0]
    assert_allclose(means, loadings.means, atol=1e-3)
    residual_squares = np.sum(table**2 - 2 * table * (z @ means.T), axis=0)
    residual_squares += np.einsum("dij,ij->d", second_moments, squares)
    assert_allclose(
        n / (residual_squares if has_feature_noise else residual_squares.mean()), taus, rtol=1e-3
    )


@pytest.mark.parametrize("size", [0, 1, 7])
def test_elimination_equals_lapack(size, rng):
    table = rng.standard_normal((20, size)) * np.logspace(-3, 3, size)
    diagonally_dominant = np.eye(size) + rng.uniform(-0.07, 0.07, (size, size))
    for matrix in (table.T @ table, diagonally_dominant):
        inverse, log_det = invert_matrix(matrix.copy())
        assert_allclose(inverse, np.linalg.inv(matrix), rtol=1e-8)
        assert log_det == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_a_noise_variance_for_each_feature(rng):
    noise_sds = np.linspace(0.5, 2, 20)
    data = simulate_factors(rng, 2000, (20, 20), noise=noise_sds)[0]
    model = BayesianCCA(noise="feature", starts=1, prepare=UNSCALED).fit(data)
    assert_allclose(model.noise_variances_["y"], noise_sds**2, rtol=0.2)
    assert len(model.active_) == 4


@pytest.mark.parametrize("prepare", [UNSCALED, Prepare(), Prepare(pca={"z": 8})], ids=repr)
def test_a_missing_view_is_predicted_with_its_uncertainty(prepare, rng):
    data, _, loadings = simulate_factors(rng, 2000, (15, 10, 12), ((1, 1, 0), (1, 0, 1), (1, 1, 1)))
    model = BayesianCCA(noise="feature", starts=1, prepare=prepare).fit(data[:1000])
    new = data[1000:]
    for observed_views, w in ((["x", "y"], np.vstack(loadings[:2])), (["y"], loadings[1])):
        mean, sds = model.predict(
            new.without({"x", "y", "z"} - {*observed_views}), "z", return_std=True
        )
        coefficients = np.linalg.solve(w @ w.T + np.eye(len(w)), w @ loadings[2].T)
        optimal_prediction = np.hstack([new.arrays[view] for view in observed_views]) @ coefficients
        errors = new.arrays["z"] - mean
        assert np.mean(errors**2) < 1.05 * np.mean((new.arrays["z"] - optimal_prediction) ** 2)
        assert 0.92 < np.mean(np.abs(errors) < 1.96 * sds) < 0.98
    with pytest.raises(InputError, match="one of the model's other views"):
        model.predict(new.without(["x", "y"]), "z")


def test_rows_without_a_view_equal_leaving_it_out(rng):
    data = simulate_factors(rng, 100, (8, 6, 5), ((1,), (1,), (1,)))[0]
    model = BayesianCCA(starts=1, prepare=Prepare("impute")).fit(data)
    incomplete = data.with_values({"x": np.where(np.arange(100)[:, None] < 40, np.nan, data["x"])})
    actual, without, complete = (
        np.array(model.predict(subset, return_std=True))
        for subset in (incomplete, data.without("x"), data)
    )
    assert_allclose(actual, np.hstack([without[:, :40], complete[:, 40:]]))


def test_posterior_intervals_cover_the_truth(rng):
    data, z, (truth, _) = simulate_factors(rng, 300, (400, 30), ((1,), (1,)))
    model = BayesianCCA(starts=1, prepare=UNSCALED).fit(data)
    scores, sds = model.factor_scores(data)
    sign = np.sign(scores[1] @ z[:, 0])
    errors = model.factor_loadings_["x"] - sign * truth * z.std()
    assert 0.91 < np.mean(errors.abs() < 1.96 * model.factor_loadings_sd_["x"]) < 0.98
    errors = scores[1] - sign * (z[:, 0] - z.mean()) / z.std()
    assert 0.91 < np.mean(errors.abs() < 1.96 * sds[1]) < 0.98


def test_unrelated_views_share_nothing(rng):
    for uses in (((0,), (0,)), ((1, 0), (0, 1))):
        data = simulate_factors(rng, activity=uses)[0]
        with pytest.warns(CovaryWarning, match="share no factor"):
            model = BayesianCCA(starts=2, prepare=UNSCALED).fit(data)
        assert model.factor_table()["kind"].tolist() == ["private"] * 2 * any(uses[0])
        assert not model.transform(data).any()
        assert model.predict(data).var(axis=0).sum() < 0.03 * data["y"].var().sum()


def test_repeated_bootstrap_rows_add_no_factors(rng):
    data, counts = simulate_factors(rng, 100, (100, 25))[0], rng.multinomial(100, [0.01] * 100)
    source = CloneAdapter(BayesianCCA(starts=1, prepare=UNSCALED), data)
    assert len(fit_clone(source.model, build_resample(data, counts)).active_) == 4
    assert len(source.model.active_) == 4


def test_units_constants_and_the_number_of_modes_change_nothing(rng):
    data = simulate_factors(rng)[0]
    model = BayesianCCA(noise="feature", starts=1, prepare=UNSCALED)
    expected = model.fit(data).transform(data)[:, ::2]
    other = Views({"x": 1e6 * data.arrays["x"], "y": np.pad(data.arrays["y"], [(0, 0), (0, 1)])})
    with pytest.warns(CovaryWarning, match="Constant"):
        assert_allclose(
            model.set_params(n_components=1).fit(other).transform(other), expected, atol=1e-6
        )
    with pytest.warns(CovaryWarning, match="Raise max_factors"):
        model.set_params(max_factors=3).fit(data)


@pytest.mark.filterwarnings("ignore:All .* factors are in use")
def test_a_large_resample_stops_once_three_starts_have_the_same_modes(rng, monkeypatch):
    """Unequal noise gives each start other private factors, and so another bound."""
    starts = []

    def record_start(views, scores):
        starts.append(scores)
        return iterate_posteriors(views, scores)

    monkeypatch.setattr(
        "covary.solvers.bayesian.variational_bayes.iterate_posteriors", record_start
    )
    data, z, _ = simulate_factors(rng, 5_000, (30, 20), ((1,), (1,)))
    expected = BayesianCCA(max_factors=8).fit(data).transform(data)
    full_start_count = len(starts)
    with resample_context():
        actual = BayesianCCA(max_factors=8).fit(data).transform(data)
    assert len(starts) - full_start_count == 3 < full_start_count
    assert np.abs(correlate_paired_columns(actual, expected)).min() > 0.999
    assert np.abs(correlate_paired_columns(actual, np.hstack([z, z]))).min() > 0.95
