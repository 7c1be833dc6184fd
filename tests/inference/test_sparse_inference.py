"""`Tuned` against scikit-learn's search, and the sparse estimators in every inference function."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import covary
from covary import CCA, InputError, Prepare, RidgeCCA, SparseCCA, Tuned, Views


def simulate_study(rng, n=120, widths=(24, 8), strength=1.0):
    factor, age = rng.standard_normal((2, n))
    views = {
        f"v{k}": rng.standard_normal((n, width)) + age[:, None] for k, width in enumerate(widths)
    }
    for values in views.values():
        values[:, :3] += strength * factor[:, None]
    return Views(views, confounds=age, groups=np.arange(n) // 2, labels=factor > 0)


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (RidgeCCA(1), {"prepare__pca": [2, 6], "shrinkage": [0.0, 0.5, "auto"]}),
        (RidgeCCA(1, prepare=Prepare(distribution="rank")), {"shrinkage": [0.1, 1.0]}),
        (CCA(1), {"prepare__lasso": [2, 5]}),
        (SparseCCA(), {"l1_bound": [0.3, 0.4, 0.5, 0.7, 1.0], "shrinkage": [0.5, 1.0]}),
        (covary.LongitudinalSparseCCA(visits=2), {"shared_bound": [0.4, 0.8]}),
        (covary.StructuredSparseCCA(graph={"v0": "chain"}), {"smoothness": [0, 3]}),
        (covary.EnsembleCCA(1, n_repeats=1), {"prepare__pca": [2, 6]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_scores_are_those_of_refitting_each_candidate(model, grid, rng):
    data = Prepare().select_confounds(
        simulate_study(rng)
    )  # GridSearchCV would select them in each fold
    tuned = Tuned(model, grid).fit(data)
    search = GridSearchCV(model, grid, cv=data.splitter()).fit(data)
    assert_allclose(tuned.tuning_["r_inner"], search.cv_results_["mean_test_score"], atol=2e-3)
    assert tuned.best_params_ == search.best_params_
    assert_allclose(tuned.transform(data), search.transform(data))


def test_stability_and_lists_by_view(rng):
    data, grid = simulate_study(rng), {"l1_bound": {"v0": [0.25, 0.9]}}
    table = Tuned(SparseCCA(l1_bound=0.6), grid, stability=True).fit(data).tuning_
    model = SparseCCA(l1_bound={"v0": 0.9, "v1": 0.6})
    fits = [clone(model).fit(data[rows]).weights_ for rows, _ in data.splitter().split()]
    cosines = [abs(a[v][1] @ b[v][1]) for k, a in enumerate(fits) for b in fits[:k] for v in a]
    assert_allclose(table["stability"][1], np.mean(cosines), atol=1e-3)
    assert (
        table["chosen"].idxmax() == np.hypot(1 - table["r_inner"], 1 - table["stability"]).idxmin()
    )
    assert table["l1_bound_v0"].tolist() == [0.25, 0.9]


def test_a_structured_setting_is_tuned_by_view(rng):
    model, data = covary.StructuredSparseCCA(graph={"v0": "chain"}), simulate_study(rng)
    by_view, shared = (
        Tuned(model, {"smoothness": values}).fit(data) for values in ({"v0": [0.5, 4]}, [0.5, 4])
    )
    assert_allclose(by_view.tuning_["r_inner"], shared.tuning_["r_inner"])


def test_tuning_is_repeated_in_every_resample(rng):
    data = simulate_study(rng, 60, strength=0)
    data = Views(data.arrays)
    tuned = Tuned(SparseCCA(), {"l1_bound": [0.3, 1.0]})
    orders = np.array([rng.permutation(60) for _ in range(4)])
    for model, get_statistic in (
        (tuned, lambda fit: fit.tuning_["r_inner"].max()),
        (SparseCCA(), lambda fit: fit.objective_[0]),
    ):
        null = covary.permutation_test(model, data, permutations=orders).null[:, 0]
        # The narrower view is permuted, so that the folds stay with the other.
        null_data = (
            data.with_values({"v1": data.arrays["v1"][np.argsort(order)]}) for order in orders
        )
        assert_allclose(
            null, [get_statistic(clone(model).fit(sample)) for sample in null_data], atol=5e-3
        )


def test_copies_of_a_subject_stay_in_one_fold(rng, monkeypatch):
    searched_samples, search = [], Tuned.build_search
    monkeypatch.setattr(
        Tuned,
        "build_search",
        lambda self, data: searched_samples.append(data) or search(self, data),
    )
    monkeypatch.setattr("covary.inference.stability.bootstrap._CHECKING_SPLITS", 1)
    data = Views(simulate_study(rng).arrays)
    covary.bootstrap(Tuned(RidgeCCA(1), {"shrinkage": [0.1, 1]}), data, n_resamples=2, n_jobs=1)
    resample = next(sample for sample in searched_samples if sample.index.has_duplicates)
    for train_rows, test_rows in resample.splitter().split():
        assert not set(resample.index[train_rows]) & set(resample.index[test_rows])


MODELS = {
    "sparse": SparseCCA(2),
    "three views": SparseCCA(2, nonnegative=True),
    "missing values": SparseCCA(prepare=Prepare("pairwise", "rank")),
    "structured": covary.StructuredSparseCCA(
        groups={"v0": np.arange(24) // 3}, graph={"v1": "chain"}, smoothness=0, fusion=0.1
    ),
    "discriminant": covary.DiscriminantSparseCCA(),
    "longitudinal": covary.LongitudinalSparseCCA(visits=2),
    "constrained": covary.ConstrainedCCA(bounds={"v1": (0, None)}, starts=1),
    "sparse PCA": CCA(2, prepare=Prepare(pca={"v0": 2}, pca_l1_bound=0.4)),
    "lasso": CCA(2, prepare=Prepare(lasso=3)),
    "tuned": Tuned(SparseCCA(2), {"l1_bound": [0.45, 0.55]}, n_folds=2),
}


@pytest.mark.filterwarnings("ignore:Mode 2 largely")
@pytest.mark.parametrize("name", MODELS)
def test_every_inference_function(name, rng, monkeypatch):
    monkeypatch.setattr("covary.inference.stability.bootstrap._CHECKING_SPLITS", 2)
    model, widths = MODELS[name], (24, 8, 5) if name == "three views" else (24, 8)
    data, cohort = simulate_study(rng, 160, widths), simulate_study(rng, 100, widths)
    if name == "missing values":
        data.arrays["v0"][:20, 5] = np.nan
    options = {"random_state": 0, "n_jobs": 1}
    p = covary.permutation_test(model, data, n_resamples=19, **options).p_values
    assert p[0] == 0.05
    assert (p[1:] > 0.05).all() or name == "sparse PCA"
    assert covary.holdout(model, data, n_resamples=3, **options).correlations[:, 0].mean() > 0.4
    result = covary.bootstrap(model, data, n_resamples=5, **options)
    if name != "constrained":
        assert result.selected["v0"][1][:3].mean() > 0.7 > result.selected["v0"][1][3:].mean()
    halves = covary.split_half(model, data, n_resamples=2, n_permutations=1, **options)
    assert halves.p_values[0] == 0.5
    is_significant = (
        covary.feature_test(model, data, n_resamples=3, **options).p_values["v1"][1] < 0.05
    )
    assert is_significant[:3].any() and not is_significant[3:].any()
    curve = covary.sample_size_curve(model, data, sizes=[80], n_resamples=2, **options).to_frame()
    assert curve.query("mode == 1")["r_test"].mean() > 0.2
    assert covary.compare(model, model, data, n_resamples=1, **options).agreement["v0"][0, 0] > 0.99
    fitted = clone(model).fit(data)
    assert covary.replicate(fitted, cohort, n_resamples=99, **options).p_uncorrected[0] == 0.01
    assert np.corrcoef(fitted.predict(cohort, "v1")[:, 0], cohort.arrays["v1"][:, 0])[0, 1] > 0.6


def test_results_do_not_depend_on_n_jobs(rng):
    data = simulate_study(rng, strength=0)
    serial, parallel = (
        covary.permutation_test(SparseCCA(), data, n_resamples=70, random_state=0, n_jobs=jobs).null
        for jobs in (1, 2)
    )
    assert_array_equal(serial, parallel)


def test_three_views_predict_by_regression_on_the_mean_variate(rng):
    data = Views(simulate_study(rng, widths=(6, 5, 4)).arrays)
    scores = (model := SparseCCA(2).fit(data)).variates(data)
    mean = sum(scores[view] / scores[view].std() for view in ("v0", "v1")).assign(one=1.0)
    assert_allclose(model.predict(data), mean @ np.linalg.lstsq(mean, data.arrays["v2"])[0])
    pairs = pd.concat([table[1] for table in scores.values()], axis=1).corr().to_numpy()
    assert_allclose(model.correlations_[0], pairs[np.triu_indices(3, 1)].mean())


def test_invalid_grids_raise(xy):
    for model, grid, message in (
        (SparseCCA(), {"l1bound": [0.5]}, "Did you mean 'l1_bound'"),
        (SparseCCA(), {"l1_bound": 0.5}, "a list of values"),
        (SparseCCA(), {"l1_bound": [0.5, 7]}, "at most 1"),
        (SparseCCA(), {"l1_bound": {"Z": [0.5]}}, "not a view"),
        (SparseCCA(), {"l1_bound": np.linspace(0.1, 1, 5000)}, "the limit is"),
        ("sparse", {"l1_bound": [0.5]}, "one of covary's estimators"),
    ):
        with pytest.raises(InputError, match=message):
            Tuned(model, grid).fit(*xy)
