"""Confound formulas, and ranks that are computed after confound regression."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import compute_canonical_correlations, compute_residuals
from scipy.stats import rankdata
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from covary import CCA, CovaryWarning, InputError, Prepare, Views, holdout, save


@pytest.fixture
def confounds(rng):
    return pd.DataFrame({"age": rng.uniform(20, 80, 100), "sex": rng.choice(["F", "M"], 100)})


def build_confounded_views(xy, people, formula):
    return Views({"x": xy[0], "y": xy[1]}, confounds=people, formula=formula)


def test_squares_interactions_and_splines(xy, confounds):
    age, male = confounds["age"], confounds["sex"] == "M"
    spline = SplineTransformer(4, knots="quantile").fit_transform(confounds[["age"]])
    for formula, columns in [
        ("I(age**2) + age:sex", np.c_[age, male, age**2, age * male]),
        ("bs(age, df=5)", np.c_[male, spline]),
        ("log(age)", np.c_[age, male, np.log(age)]),
    ]:
        expected = compute_canonical_correlations(
            *(compute_residuals(values, columns) for values in xy)
        )
        assert_allclose(
            CCA().fit(build_confounded_views(xy, confounds, formula)).correlations_, expected
        )


def test_new_subjects_keep_the_training_knots(xy, confounds):
    data = build_confounded_views(xy, confounds, {"x": "bs(age, df=5) + age:sex"})
    model = CCA().fit(data[confounds["age"] < 70])
    assert_allclose(model.transform(data[:3]), model.transform(data)[:3])
    squared = build_confounded_views(xy, confounds, "I(age**2) + age:sex")
    batched, refitted = (
        holdout(m, squared, n_resamples=5, random_state=0) for m in (CCA(), make_pipeline(CCA()))
    )
    assert_allclose(batched.correlations, refitted.correlations)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("I(aeg**2)", "Did you mean 'age'"),
        ("age:sex + age**2", r"I\(age\*\*2\)"),
        ("age * age", "write a power"),
        ("y ~ age", "right side alone"),
        ("age +* (", "cannot be used"),
        ("log(age - 50)", "undefined for some"),
        ("I(sex**2)", "cannot be used"),
        ("print(age)", "not allowed"),
        ("{age.to_csv('file')}", "not allowed"),
    ],
)
def test_invalid_formulas_raise_input_error(xy, confounds, formula, message):
    with pytest.raises(InputError, match=message):
        CCA().fit(build_confounded_views(xy, confounds, formula))


def test_interaction_with_an_unseen_site_does_not_reintroduce_the_confound(rng):
    people = pd.DataFrame({"age": rng.uniform(20, 80, 900), "site": list("abc") * 300})
    views = {view: people["age"] / 5 + rng.normal(size=900) for view in "xy"}
    data = Views(views, confounds=people, formula="age * site")
    batched, refitted = (holdout(m, data, leave_out="site") for m in (CCA(), make_pipeline(CCA())))
    assert_allclose(batched.correlations, refitted.correlations)
    assert np.abs(batched.correlations).max() < 0.2
    with pytest.warns(CovaryWarning, match="Not seen"):
        scores = CCA().fit(data[people["site"] != "a"]).variates(data[::3])["x"][1]
    assert abs(scores.corr(people["age"])) < 0.2


def test_ranking_after_residualizing_warns_and_matches_the_reference(xy, confounds):
    tables, male = (xy[0], xy[1].round()), (confounds["sex"] == "M").to_numpy()
    data = build_confounded_views(tables, confounds["sex"], None)
    with pytest.warns(CovaryWarning, match="published work only"):
        model = CCA(prepare=Prepare(distribution="rank_residuals")).fit(data)
    ranked = [
        compute_residuals(rankdata(compute_residuals(t, male).round(9), axis=0)) for t in tables
    ]
    assert_allclose(model.correlations_, compute_canonical_correlations(*ranked))
    assert_allclose(model.transform(data[:7]), model.transform(data)[:7])
    a, b = model.variates(data).values()
    assert_allclose(a.corrwith(b), model.correlations_)


def test_scoring_without_a_categorical_confound_names_it(xy, confounds):
    model = CCA().fit(build_confounded_views(xy, confounds, None))
    with pytest.raises(InputError, match="removes the confounds 'sex'"):
        model.score(build_confounded_views(xy, confounds[["age"]], None))


@pytest.mark.filterwarnings("ignore:Not seen in training")
def test_numeric_code_in_a_formula_scores_as_a_category(xy, rng):
    people = pd.DataFrame({"age": rng.normal(size=100), "code": np.arange(100) % 4 * 1.0})
    people.loc[90:, "code"] = 250.0
    scores = []
    for options in ({"formula": "C(code):age"}, {"formula": "code:age", "categorical": ["code"]}):
        data = Views({"x": xy[0], "y": xy[1]}, confounds=people, **options)
        scores.append(CCA().fit(data[:80]).transform(data[80:]))
    assert_allclose(*scores, atol=1e-9)


def test_model_file_omits_a_rare_code_that_is_also_used_as_a_number(xy, rng, tmp_path):
    people = pd.DataFrame({"age": rng.normal(size=100), "code": np.arange(100) % 4 * 1.0})
    people.loc[98:, "code"] = 7531.0
    model = CCA().fit(build_confounded_views(xy, people, "C(code) + code:age"))
    assert "7531" not in zipfile.ZipFile(save(model, tmp_path / "m")).read("model.json").decode()
