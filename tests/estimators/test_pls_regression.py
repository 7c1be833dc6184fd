"""PLS regression against scikit-learn, and its resamples against separate fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cross_decomposition
from sklearn.pipeline import Pipeline

import covary as cv
from covary.fitting.moments.shrinkage_search import InnerFolds
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.splits import DistanceSampler, SplitSampler

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
OPTIONS = {"random_state": 0, "n_jobs": 1}


def simulate_tables(row_count, feature_count, target_count, rank=3, seed=0, noise=0.5):
    """Return features and targets in unequal units, which share `rank` factors."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, rank))
    x = (factors * 0.6 ** np.arange(rank)) @ rng.normal(size=(rank, feature_count))
    y = factors @ rng.choice([-1, 1], (rank, target_count))
    x, y = x + 0.2 * rng.normal(size=x.shape), y + noise * rng.normal(size=y.shape)
    return x * rng.uniform(1, 9, feature_count) + 5, y * rng.uniform(1, 9, target_count) - 3


def fit_reference(x, y, count, **parameters):
    return cross_decomposition.PLSRegression(count, tol=1e-22, max_iter=20_000, **parameters).fit(
        x, y
    )


def compute_q2(predictions, y_test, y_train):
    deviations = y_train.std(axis=0, ddof=1)
    errors, baseline = (y_test - predictions, y_test - y_train.mean(axis=0))
    return 1 - np.sum((errors / deviations) ** 2) / np.sum((baseline / deviations) ** 2)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("shape", [(80, 9, 3), (80, 9, 1), (30, 200, 1), (30, 50, 2), (60, 5, 8)])
def test_fit_equals_scikit_learn(shape, scale):
    x, y = simulate_tables(*shape)
    model = cv.PLSRegression(4, prepare=cv.Prepare(scale=scale)).fit(x, y)
    expected = fit_reference(x, y, 4, scale=scale)
    assert_allclose(model.coef_, expected.coef_, atol=1e-8)
    assert_allclose(model.predict(x[:7] + 1), expected.predict(x[:7] + 1), atol=1e-7)
    assert_allclose(np.abs(model.transform(x)), np.abs(expected.x_scores_), atol=1e-7)
    scores = model.variates(x, y)
    for view, other, table in (("X", "Y", x), ("Y", "X", y)):
        variates = np.hstack([scores[view], scores[other]])
        loadings = np.hstack([model.loadings_[view], model.cross_loadings_[view]])
        assert_allclose(loadings, np.corrcoef(table.T, variates.T)[:-8, -8:], atol=1e-8)
    explained = np.sum(expected.x_scores_**2, axis=0) * np.sum(expected.y_loadings_**2, axis=0)
    vip = np.sqrt(x.shape[1] * expected.x_weights_**2 @ explained / explained.sum())
    assert_allclose(model.vip_, vip, atol=1e-8)


def test_all_components_give_least_squares_with_the_confounds():
    x, y = simulate_tables(70, 5, 2)
    age = np.random.default_rng(1).normal(size=(70, 1))
    x, y = x + 3 * age, y - 2 * age
    model = cv.PLSRegression(5).fit(cv.Views({"x": x, "y": y}, confounds=age))
    design = np.hstack([x, age, np.ones((70, 1))])
    slopes = np.linalg.lstsq(design, y)[0]
    assert_allclose(model.coef_, slopes[:5].T, atol=1e-9)
    assert_allclose(model.predict(cv.Views({"x": x}, confounds=age)), design @ slopes, atol=1e-8)
    with pytest.raises(cv.InputError, match="onfound"):
        model.predict(x)


@pytest.mark.parametrize("shape", [(60, 7, 2), (30, 90, 1)])
def test_q2_equals_separate_scikit_learn_fits(shape):
    x, y = simulate_tables(*shape)
    data = cv.Views({"x": x, "y": y})
    result = cv.holdout(cv.PLSRegression(3), data, n_resamples=3, **OPTIONS)
    for q2, is_test in zip(result.q2, SplitSampler(data, 0.2, 0).draw_batch(range(3)), strict=True):
        fits = (fit_reference(x[~is_test], y[~is_test], count) for count in (1, 2, 3))
        expected = [compute_q2(fit.predict(x[is_test]), y[is_test], y[~is_test]) for fit in fits]
        assert_allclose(q2, expected, atol=1e-8)
    assert_allclose(result.to_frame()["q2"], result.q2.mean(axis=0))


@pytest.mark.parametrize("n_components", [3, "auto"])
@pytest.mark.parametrize(
    ("feature_count", "parameters", "leave_out"),
    [
        (7, {}, None),
        (7, {}, "site"),
        (90, {}, "site"),
        (90, {"scale": False, "pca": {"y": 2}}, None),
        (7, {"scale": False, "pca": {"x": 5, "y": 2}}, None),
        (7, {"missing": "impute"}, None),
        (7, {"distribution": "rank"}, None),
        (7, {"harmonize": "site"}, None),
    ],
)
def test_batched_splits_equal_clones(feature_count, parameters, leave_out, n_components):
    x, y = simulate_tables(72, feature_count, 3, noise=2)
    rng = np.random.default_rng(2)
    confounds = pd.DataFrame({"age": rng.normal(size=72), "site": np.repeat(list("abc"), 24)})
    y += 9 * (confounds[["site"]] == "a").to_numpy() + confounds[["age"]].to_numpy()
    if "missing" in parameters:
        x[::9, 0] = y[1::11, 1] = np.nan
    data = cv.Views({"x": x, "y": y}, confounds=confounds, groups=np.arange(72) // 2)
    model = cv.PLSRegression(n_components, prepare=cv.Prepare(**parameters))
    actual, expected = (
        cv.holdout(estimator, data, n_resamples=4, leave_out=leave_out, **OPTIONS)
        for estimator in (model, Pipeline([("model", model)]))
    )
    assert_array_equal(actual.component_counts, expected.component_counts)
    assert_allclose(actual.q2, expected.q2, atol=1e-7)
    assert_allclose(actual.correlations, expected.correlations, atol=1e-7)


@pytest.mark.parametrize("shape", [(90, 8, 2), (40, 70, 1)])
def test_auto_follows_the_one_standard_error_rule(shape):
    x, y = (
        (table - table.mean(axis=0)) / table.std(axis=0, ddof=1)
        for table in simulate_tables(*shape, noise=1.5)
    )
    data = cv.Views({"x": x, "y": y})
    folds = InnerFolds.from_data(data).split_counts(np.ones((1, len(x)), bool))[:, 0] > 0
    errors = np.array(
        [
            [
                np.mean((fit_reference(x[~f], y[~f], k, scale=False).predict(x[f]) - y[f]) ** 2)
                for k in range(1, min(15, x.shape[1]) + 1)
            ]
            for f in folds
        ]
    )
    excess = errors - errors[:, [errors.mean(axis=0).argmin()]]
    expected = 1 + np.argmax(excess.mean(axis=0) <= excess.std(axis=0, ddof=1) / np.sqrt(5))
    assert cv.PLSRegression("auto").fit(data).n_components_ == expected > 1


def test_auto_is_repeated_in_each_split():
    x, y = simulate_tables(60, 12, 1, noise=2)
    data, model = cv.Views({"x": x, "y": y}), cv.PLSRegression("auto")
    result = cv.holdout(model, data, n_resamples=8, **OPTIONS)
    assert len(set(result.component_counts)) > 1
    for index, is_test in enumerate(SplitSampler(data, 0.2, 0).draw_batch(range(8))):
        assert model.fit(data[~is_test]).n_components_ == result.component_counts[index]
        expected = compute_q2(model.predict(x[is_test]), y[is_test], y[~is_test])
        assert_allclose([result.q2[index, -1], model.score(data[is_test])], expected)


@pytest.mark.parametrize("shape", [(60, 6, 3), (30, 80, 1)])
def test_only_the_first_component_has_the_p_value_of_pls(shape):
    x, y = simulate_tables(*shape, noise=8)
    data = cv.Views({"x": x, "y": y}, confounds=np.random.default_rng(3).normal(size=len(x)))
    actual, expected = (
        cv.permutation_test(model, data, n_resamples=199, **OPTIONS).p_values
        for model in (cv.PLSRegression(3), cv.PLS())
    )
    assert 0.01 < actual[0] == expected[0]
    assert np.isnan(actual[1:]).all()


def test_ranking_equals_a_bootstrap_loop(tmp_path):
    x, y = simulate_tables(40, 60, 1)
    x[:, 1] = 2.0
    genes = pd.DataFrame(x, columns=["=A\tB", *(f"GENE{i}" for i in range(1, 60))])
    data = cv.Views({"genes": genes, "map": y})
    result = cv.bootstrap(cv.PLSRegression(2), data, n_resamples=12, **OPTIONS)
    x = np.delete(x, 1, axis=1)

    def compute_weights(counts):
        fit = fit_reference(x.repeat(counts, axis=0), y.repeat(counts, axis=0), 2)
        return fit.x_rotations_ * np.sign(fit.y_loadings_)

    samples = BootstrapSampler(data, 0).draw_samples(range(12)).counts
    errors = np.std([compute_weights(counts) for counts in samples], axis=0, ddof=1)
    for mode, ratios in enumerate((compute_weights(np.ones(40, int)) / errors).T, 1):
        path = result.save_ranking(tmp_path / "genes.rnk", "genes", mode)
        table = pd.read_csv(path, sep="\t", header=None, index_col=0)
        assert_allclose(table[1], np.sort(ratios)[::-1], rtol=1e-6)
        assert_allclose(table.loc[["'=A B", "GENE2"], 1], ratios[:2], rtol=1e-6)
    with pytest.raises(cv.InputError, match="no bootstrap ratios"):
        result.save_ranking(tmp_path / "map.rnk", "map")


def test_regions_get_a_spatial_null_distance_splits_and_blocks():
    rng = np.random.default_rng(4)
    points = rng.normal(size=(60, 3))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    maps = np.exp(-(distances**2) / 2) @ rng.normal(size=(60, 81))
    x, y = maps[:, 1:], maps[:, :1]
    data, model = cv.Views({"x": x, "y": y}, coordinates=points), cv.PLSRegression(2)
    actual, expected = (
        cv.permutation_test(estimator, data, n_resamples=99, **OPTIONS)
        for estimator in (model, cv.PLS(1))
    )
    assert (actual.scheme, actual.p_values[0]) == ("variogram", expected.p_values[0])
    splits = cv.holdout(model, data, n_resamples=2, **OPTIONS)
    (is_test,) = DistanceSampler(data, 0.2, 0, 2).draw_splits(range(1)).test_masks
    predictions = fit_reference(x[~is_test], y[~is_test], 2).predict(x[is_test])
    assert_allclose(splits.q2[0, 1], compute_q2(predictions, y[is_test], y[~is_test]))
    blocked, independent = (
        cv.bootstrap(model, views, n_resamples=30, **OPTIONS).intervals["loading", "x"]["se"][1]
        for views in (data, cv.Views({"x": x, "y": y}))
    )
    assert blocked.median() > 1.2 * independent.median()


def test_components_beyond_the_rank_are_zero():
    x, y = simulate_tables(40, 2, 1)
    with pytest.warns(cv.CovaryWarning, match="Component 3"):
        model = cv.PLSRegression(3).fit(np.hstack([x, x]), y[:, 0])
    assert_allclose(model.predict(np.hstack([x, x])), fit_reference(x, y[:, 0], 2).predict(x))


@pytest.mark.parametrize(
    ("n_components", "message"),
    [(0, "n_components"), ("best", "'auto'"), (5, "maximum is 4"), ("auto", "have 3")],
)
def test_invalid_component_counts_raise(n_components, message):
    x, y = simulate_tables(30, 4, 1)
    with pytest.raises(cv.InputError, match=message):
        cv.PLSRegression(n_components).fit(cv.Views({"x": x, "y": y}, groups=np.arange(30) % 3))


def test_wide_bootstrap_with_confounds_equals_clones():
    x, y = simulate_tables(40, 70, 1)
    confounds = pd.DataFrame({"age": x[:, 5] + x[:, 6], "site": np.tile(list("ab"), 20)})
    x[:, 0], x[:, 1], x[:, 2] = confounds["age"], np.arange(40) == 3, x[:, 2] + 1e6
    data, model = cv.Views({"x": x, "y": y}, confounds=confounds), cv.PLSRegression(2)
    actual, expected = (
        cv.bootstrap(estimator, data, n_resamples=6, **OPTIONS).to_frame()
        for estimator in (model, Pipeline([("model", model)]))
    )
    assert actual["se"].notna().any()
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)


def test_split_half_accepts_more_components_than_targets():
    x, y = simulate_tables(60, 6, 2)
    model, data = cv.PLSRegression(3), cv.Views({"x": x, "y": y})
    table = cv.split_half(model, data, n_resamples=3, n_permutations=0, **OPTIONS).to_frame()
    assert_allclose(table["subspace_y"][1:], 1)  # two components already span both targets


@pytest.mark.parametrize(("correlations", "is_identified"), [([0.8], True), ([0.6, 0.6], False)])
def test_first_component_is_tied_only_to_a_second_association(correlations, is_identified):
    data = cv.simulate(200, {"x": 30, "y": 3}, correlations, random_state=0).data
    result = cv.bootstrap(cv.PLSRegression(2), data, n_resamples=60, **OPTIONS)
    assert len(result.rank_features("x")) == 30 * is_identified
