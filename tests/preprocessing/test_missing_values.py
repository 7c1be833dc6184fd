"""Imputation, feature filters, normal scores and robust scaling."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.linalg import subspace_angles
from sklearn.pipeline import make_pipeline

import covary
from covary import CCA, PLS, CovaryWarning, EnsembleCCA, InputError, Prepare, RidgeCCA, Views
from covary.preprocessing.steps.imputation import ConditionalMeanImputer

IMPUTATION_METHODS = ["impute", "pairwise"]


def add_missing_values(data, rng, fraction=0.2):
    arrays = {
        v: np.where(rng.random(x.shape) < fraction, np.nan, x) for v, x in data.arrays.items()
    }
    for view, values in arrays.items():
        values[:, 0] = data.arrays[view][:, 0]
    return data.with_values(arrays)


def simulate_study(n=300, **settings):
    settings = {"n_confounds": 2, "n_sites": 3, "random_state": 0} | settings
    return covary.simulate(n, (8, 5), [0.7], **settings).data


def build_design(data):
    return pd.get_dummies(data.confounds["X"]).to_numpy(dtype=float)


@given(seed=st.integers(0, 999), missing=st.sampled_from(IMPUTATION_METHODS))
def test_residuals_are_least_squares_on_each_columns_observed_rows(seed, missing):
    data = add_missing_values(
        simulate_study(120, random_state=seed), np.random.default_rng(seed), 0.4
    )
    data.arrays["X"][:40, 1:3] = np.nan
    z = build_design(data)
    result = Prepare(missing, expand_confounds=False).fit_transform(data).arrays["X"]
    assert_allclose(z.T @ result, 0, atol=1e-7)
    for column, actual in zip(data.arrays["X"].T, result.T, strict=True):
        is_observed = ~np.isnan(column)
        expected = (
            column[is_observed]
            - z[is_observed] @ np.linalg.lstsq(z[is_observed], column[is_observed])[0]
        )
        if missing == "impute":
            assert_allclose(actual[is_observed], expected / expected.std(ddof=1), atol=1e-7)
            assert_allclose(actual[~is_observed], 0, atol=1e-7)
        else:
            # The confounds are regressed out of all rows again after imputation.
            actual_residuals = (
                actual[is_observed]
                - z[is_observed] @ np.linalg.lstsq(z[is_observed], actual[is_observed])[0]
            )
            assert np.corrcoef(actual_residuals, expected)[0, 1] == pytest.approx(1)


def test_pairwise_components_and_conditional_means(rng):
    data = add_missing_values(simulate_study(2000, n_confounds=0, n_sites=0), rng, 0.3)
    frame = data["X"]
    standardized = (frame - frame.mean()) / frame.std()
    observed_mask = standardized.notna().to_numpy(float)
    zeroed = standardized.fillna(0).to_numpy(copy=True)
    values, vectors = np.linalg.eigh(zeroed.T @ zeroed / (observed_mask.T @ observed_mask - 1))
    leading, noise = vectors[:, -3:], values[:-3].mean()
    prepare = Prepare("pairwise", pca=3).fit(data)
    assert_allclose(subspace_angles(prepare.components_["X"], leading), 0, atol=1e-8)
    covariance = leading * (values[-3:] - noise) @ leading.T + noise * np.eye(8)
    for row, is_observed in zip(zeroed, observed_mask > 0, strict=True):
        row[~is_observed] = covariance[~is_observed][:, is_observed] @ np.linalg.solve(
            covariance[is_observed][:, is_observed], row[is_observed]
        )
    expected = (zeroed - zeroed.mean(axis=0)) @ prepare.components_["X"].to_numpy()
    assert_allclose(prepare.transform(data)["X"], expected, atol=1e-8)


def test_pairwise_imputation_attenuates_less_than_mean_imputation(rng):
    factor = rng.standard_normal((3000, 1))
    x, y = (factor + 0.5 * rng.standard_normal((3000, 6)) for _ in range(2))
    complete_data = Views({"X": x, "Y": y})
    data = add_missing_values(complete_data, rng, 0.5)
    complete_model = CCA(1).fit(complete_data)
    mean_model, pairwise_model = (CCA(1, prepare=Prepare(m)).fit(data) for m in IMPUTATION_METHODS)
    assert (
        mean_model.correlations_ + 0.02
        < pairwise_model.correlations_
        < complete_model.correlations_
    )
    expected = data["X"].corrwith(pairwise_model.variates(data)["Y"][1])
    assert_allclose(pairwise_model.cross_loadings_["X"][1], expected)


@pytest.mark.parametrize("missing", IMPUTATION_METHODS)
@pytest.mark.parametrize("model", [CCA(), PLS(), RidgeCCA(), EnsembleCCA(n_repeats=2)], ids=repr)
@pytest.mark.parametrize("settings", [{}, {"pca": 3}, {"distribution": "rank"}, {"scale": False}])
def test_imputer_fitted_to_complete_data_matches_default_and_imputes_new_rows(
    model, missing, settings, rng
):
    data = simulate_study()
    expected = model.set_params(prepare=Prepare(**settings)).fit(data).transform(data)
    model.set_params(prepare=Prepare(missing, **settings)).fit(data)
    assert_allclose(model.transform(data), expected, atol=1e-7)
    assert (
        np.corrcoef(model.transform(add_missing_values(data, rng))[:, 0], expected[:, 0])[0, 1]
        > 0.7
    )


def test_normal_scores_match_blom_and_clip_new_extremes(rng):
    x = np.column_stack([rng.lognormal(size=50), rng.integers(0, 4, 50)])
    x[:5, 0] = np.nan
    prepare = Prepare("impute", "inverse_normal", scale=False).fit(Views({"x": x}))
    ranks = stats.rankdata(x, axis=0, nan_policy="omit")
    blom = stats.norm.ppf((ranks - 3 / 8) / (np.array([45, 50]) + 1 / 4))
    expected = np.nan_to_num(blom - np.nanmean(blom, axis=0))
    assert_allclose(prepare.transform(Views({"x": x}))["x"], expected, atol=1e-12)
    new = prepare.transform(Views({"x": np.array([[1e9, 1e9], [-1e9, -1e9]])}))["x"]
    assert_allclose(new, [expected.max(axis=0), expected.min(axis=0)])


def test_robust_scaling_handles_outliers_and_ties(rng):
    x = np.column_stack([rng.standard_normal(101), np.arange(101) < 10])
    x[0, 0] = 1e4
    actual = Prepare(scale="robust").fit_transform(Views({"x": x})).arrays["x"]
    assert_allclose([stats.iqr(actual[:, 0], scale="normal"), actual[:, 1].std(ddof=1)], 1)


def test_filters_are_fitted_on_training_rows_and_give_zero_weight(xy):
    x = pd.DataFrame(xy[0], columns=list("abcd")).assign(rare=np.arange(100) % 10 == 0)
    x.loc[:59, "b"] = np.nan
    prepare = Prepare("impute", max_missing=0.5, max_dominant=0.8)
    model = CCA(prepare=prepare).fit(x, xy[1])
    assert list(model.dropped_["X"]) == ["b", "rare"]
    assert_array_equal(model.weights_["X"].loc[["b", "rare"]], 0)
    assert_allclose(model.correlations_, CCA().fit(x[["a", "c", "d"]], xy[1]).correlations_)
    assert list(prepare.fit_transform(Views({"X": x})).columns["X"]) == ["a", "c", "d"]
    assert list(model.fit(x[40:], xy[1][40:]).dropped_["X"]) == ["rare"]


def test_categories_among_features_become_indicators(xy, rng):
    x = pd.DataFrame({"a": xy[0][:, 0], "job": rng.choice(["none", "part", "full"], 100)})
    model = CCA().fit(Views({"X": x, "Y": xy[1]}, categorical=["job"]))
    assert list(model.weights_["X"].index) == ["a", "job = full", "job = none", "job = part"]
    assert_allclose(model.correlations_, CCA().fit(pd.get_dummies(x), xy[1]).correlations_)
    subset = x.query("job == 'part'")
    actual = model.variates(Views({"X": subset}, categorical=["job"]))["X"]
    assert_allclose(
        actual, model.variates(Views({"X": x}, categorical=["job"]))["X"].loc[subset.index]
    )
    x.loc[3, "job"] = None
    assert Views({"X": x}, categorical=["job"])["X"].loc[3].isna().tolist() == [0, 1, 1, 1]


def test_squared_confounds_equal_the_formula():
    data = simulate_study()
    views = {view: data[view] for view in data.names}
    formula = "I(confound_1**2) + I(confound_2**2)"
    formula_data = Views(views, confounds=data.confounds, formula=formula)
    model = CCA(prepare=Prepare(square_confounds=True))
    for inference_function, attribute in (
        (covary.holdout, "correlations"),
        (covary.permutation_test, "null"),
    ):
        actual, expected = (
            inference_function(*pair, n_resamples=20, random_state=0)
            for pair in ((model, data), (CCA(), formula_data))
        )
        assert_allclose(
            np.abs(getattr(actual, attribute)),
            np.abs(getattr(expected, attribute)),
            rtol=1e-3,
            atol=1e-8,
        )


def test_missing_confound_is_imputed_but_its_subjects_are_not_fitted(rng):
    height = rng.standard_normal(600)
    z = pd.DataFrame({"height": height, "weight": height + 0.5 * rng.standard_normal(600)})
    x, y = (3 * np.c_[z["weight"]] + rng.standard_normal((600, 3)) for _ in range(2))
    true_weight, z.loc[:239, "weight"] = z["weight"].copy(), np.nan
    data, model = Views({"X": x, "Y": y}, confounds=z), CCA(1, prepare=Prepare("impute"))
    with pytest.warns(CovaryWarning, match="missing for 240 subjects"):
        imputed = Prepare("impute").fit_transform(data)
        assert_allclose(model.fit(data).correlations_, CCA(1).fit(data.dropna()).correlations_)
        assert len(model.transform(data)) == 600
        for pair in ((model, data), (CCA(1), imputed)):
            assert covary.permutation_test(*pair, random_state=0).p_values[0] > 0.05
            assert abs(covary.holdout(*pair, random_state=0).correlations.mean()) < 0.1
    assert_allclose(imputed.confounds["X"]["weight"][:240], height[:240], atol=0.35)
    assert imputed.confounds["X"]["weight"][240:].equals(true_weight[240:])
    with pytest.warns(CovaryWarning, match="published work only"):
        assert model.set_params(prepare__fit_imputed=True).fit(data).correlations_[0] > 0.6
    assert abs(model.score(data)) < 0.15


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
def test_later_modes_are_not_tested_if_all_rows_have_correlated_missingness(rng, tmp_path):
    factor = rng.standard_normal((300, 1))
    x, y = (factor + rng.standard_normal((300, 4)) for _ in range(2))
    x[:150, :2] = y[:150, :2] = x[150:, 3:] = y[150:, 3:] = np.nan
    analysis = covary.analyze(
        CCA(prepare=Prepare("impute")),
        Views({"X": x, "Y": y}),
        n_splits=9,
        n_bootstraps=5,
        n_split_halves=3,
        n_half_permutations=3,
    )
    assert analysis.modes["verdict"].tolist() == ["replicable", *["not tested"] * 3]
    assert "Modes 3–4: not tested" in analysis.save_report(tmp_path / "r.html").read_text("utf-8")


def test_filtered_feature_is_excluded_from_the_null(rng):
    y = np.hstack([rng.standard_normal((200, 2)), rng.random((200, 10)) < 0.05])
    data = Views({"X": rng.standard_normal((200, 14)), "Y": y}, confounds=rng.standard_normal(200))
    model = CCA(1, prepare=Prepare(max_dominant=0.8))
    table = covary.sample_size_curve(
        model, data, sizes=[100], n_resamples=30, random_state=0
    ).summary
    assert_allclose(table["r_train_null"], table["r_train"], atol=0.06)


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
@pytest.mark.parametrize("missing", IMPUTATION_METHODS)
@pytest.mark.parametrize(
    "model_class", [CCA, PLS, RidgeCCA, lambda *a, **k: EnsembleCCA(*a, n_repeats=1, **k)]
)
def test_every_inference_function_accepts_missing_values(model_class, missing, rng, tmp_path):
    data = add_missing_values(simulate_study(family_size=2), rng)
    data.confounds["X"].iloc[:9, 0], data.confounds["X"].iloc[5:15, 2] = np.nan, np.nan
    prepare = Prepare(missing, "inverse_normal", "robust", max_missing=0.5, square_confounds=True)
    model = model_class(2, prepare=prepare)
    counts = {"n_permutations": 99, "n_splits": 8, "n_bootstraps": 5, "n_split_halves": 3}
    options = {
        "n_half_permutations": 1,
        "n_feature_splits": 2,
        "compare_with": PLS(2, prepare=prepare),
    }
    analysis = covary.analyze(model, data, **counts, **options, published=True, random_state=0)
    assert analysis.modes["verdict"][0] == "replicable"
    assert np.isfinite(analysis.modes.select_dtypes("number").iloc[0]).all()
    assert np.isfinite(analysis.features.query("mode == 1")[["loading", "loading_low", "p"]]).all(
        axis=None
    )
    loaded = covary.load(covary.save(model.fit(data[:200]), tmp_path / "m"))
    assert covary.replicate(loaded, data[200:], n_resamples=99).p_values[0] < 0.05
    assert np.isfinite(loaded.predict(data)).all()
    with pytest.raises(InputError, match="would not be valid"):
        covary.parametric_test(analysis.model)


def test_pipeline_accepts_missing_values(rng):
    data = add_missing_values(simulate_study(), rng)
    pipeline = make_pipeline(Prepare("pairwise"), CCA(1))
    model = CCA(1, prepare=Prepare("pairwise"))
    actual, expected = (
        covary.holdout(m, data, n_resamples=4, random_state=0) for m in (pipeline, model)
    )
    assert_allclose(actual.correlations, expected.correlations, atol=1e-8)
    assert covary.permutation_test(pipeline, data, n_resamples=24).p_values[0] == 0.04
    assert covary.feature_test(pipeline, data, n_resamples=2).p_values["X"].min().min() < 0.05
    assert (
        covary.sample_size_curve(pipeline, data, sizes=[150], n_resamples=2).summary["power"][0]
        == 1
    )
    with pytest.raises(InputError, match="needs complete data"):
        covary.parametric_test(pipeline.fit(data)[-1])


def test_values_that_cannot_be_imputed_are_reported(xy):
    x, model = xy[0].copy(), CCA(prepare=Prepare("pairwise"))
    x[3] = np.nan
    with pytest.raises(InputError, match="Prepare\\(missing='impute'\\)"):
        CCA().fit(x, xy[1])
    with pytest.warns(CovaryWarning, match="no value at all for 1 subject"):
        model.fit(x, xy[1])
    x[3, 0] = np.inf
    with pytest.raises(InputError, match="infinite"):
        model.fit(x, xy[1])
    with pytest.raises(InputError, match="The groups"):
        model.fit(Views({"X": xy[0], "Y": xy[1]}, groups=[np.nan, *range(99)]))


@pytest.mark.parametrize(("row_count", "axis_count"), [(200, 3), (200, 12), (3, 3)])
def test_imputed_values_are_conditional_means_for_every_size_of_system(rng, row_count, axis_count):
    factors = np.linalg.qr(rng.normal(size=(12, axis_count)))[0] * rng.uniform(0.3, 0.9, axis_count)
    counts = np.resize([0, 2, 5, 12, 1], row_count)
    missing_mask = rng.random((row_count, 12)).argsort(axis=1) < counts[:, None]
    table = np.where(missing_mask, 0.0, rng.normal(size=missing_mask.shape))
    covariance, expected = np.linalg.inv(np.eye(12) - factors @ factors.T), table.copy()
    for row, mask in zip(expected, missing_mask, strict=True):
        weights = np.linalg.solve(covariance[np.ix_(~mask, ~mask)], row[~mask])
        row[mask] = covariance[np.ix_(mask, ~mask)] @ weights
    ConditionalMeanImputer(factors).impute_in_place(table, missing_mask)
    np.testing.assert_allclose(table, expected, atol=1e-12)
