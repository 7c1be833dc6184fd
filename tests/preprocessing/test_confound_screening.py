"""The nonlinear confound terms that `Prepare` selects by default."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import compute_canonical_correlations, compute_residuals
from scipy.interpolate import CubicSpline
from sklearn.pipeline import make_pipeline

import covary
from covary import CCA, CovaryWarning, Prepare, Views
from covary.data.confound_terms import Factor, Term
from covary.preprocessing.confounds.candidate_pool import CandidatePool

EFFECTS = {
    "age²": lambda confounds: (confounds["age"] - 50) ** 2,
    "age × sex": lambda confounds: (
        (confounds["age"] - 50) * np.where(confounds["sex"] == "F", 1, -1)
    ),
    "ward as categories": lambda confounds: np.sin(confounds["ward"] ** 2),
}


def simulate_study(rng, effect="age²", row_count=400, **structure):
    """Return unrelated views whose features all follow one nonlinear function of the confounds."""
    confounds = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, row_count),
            "sex": rng.choice(["F", "M"], row_count),
            "ward": rng.integers(1, 13, row_count),
        }
    )
    values = np.asarray(EFFECTS[effect](confounds))[:, None]
    views = {
        view: rng.normal(size=(row_count, width)) + 0.6 * values / values.std()
        for view, width in (("x", 8), ("y", 4))
    }
    return Views(views, confounds=confounds, **structure)


def build_design(confounds, effect=None):
    columns = [confounds["age"], confounds["sex"] == "F", confounds["ward"]]
    if effect == "ward as categories":
        columns.append(pd.get_dummies(confounds["ward"]))
    elif effect:
        columns.append(EFFECTS[effect](confounds))
    return np.column_stack(columns).astype(float)


@pytest.mark.parametrize("effect", EFFECTS)
def test_fit_equals_partial_cca_with_the_true_term(effect, rng):
    data = simulate_study(rng, effect)
    for expands, term in ((True, effect), (False, None)):
        model = CCA(prepare=Prepare(expand_confounds=expands)).fit(data)
        design = build_design(data.confounds["x"], term)
        expected = compute_canonical_correlations(
            *(compute_residuals(v, design) for v in data.arrays.values())
        )
        assert model.confound_terms_ == {view: [term] * expands for view in "xy"}
        assert_allclose(model.correlations_, expected)


@pytest.mark.parametrize(
    "model",
    [
        covary.PLS(1),
        covary.SparseCCA(starts=1),
        covary.MultisetCCA(1),
        covary.KernelCCA(1),
        covary.Tuned(covary.RidgeCCA(1), {"shrinkage": [0.1, 0.9]}, n_folds=2),
        make_pipeline(Prepare(), CCA(1)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_nonlinear_confound_does_not_inflate_held_out_correlation(model, rng):
    result = covary.holdout(model, simulate_study(rng), n_resamples=10, random_state=0)
    assert abs(result.correlations.mean()) < 0.15  # it is about 0.65 without the quadratic term


def test_pipeline_step_can_disable_the_screen(rng):
    model = make_pipeline(Prepare(expand_confounds=False), CCA(1))
    result = covary.holdout(model, simulate_study(rng), n_resamples=4, random_state=0)
    assert result.correlations.mean() > 0.5


@settings(max_examples=15)
@given(seed=st.integers(0, 999), effect=st.sampled_from(list(EFFECTS)))
def test_selection_is_invariant_to_row_order_units_and_association(seed, effect):
    rng = np.random.default_rng(seed)
    data = simulate_study(rng, effect, 200)
    expected = CCA().fit(data).confound_terms_
    x, y = data.arrays.values()
    # Reflecting a view changes every cross-covariance, but no within-view covariance.
    changed = data.with_values({"x": x * rng.uniform(0.1, 10, 8), "y": -y})[rng.permutation(200)]
    assert CCA().fit(changed).confound_terms_ == expected


def test_spline_basis_spans_scipys_natural_splines(rng):
    knots, values = (1.0, 2.0, 4.0, 7.0, 8.0), np.linspace(1, 8, 50)
    basis = Factor("age", "spline", knots).compute_columns(pd.DataFrame({"age": values}))
    curve = CubicSpline(knots, rng.normal(size=5), bc_type="natural")(values)
    assert_allclose(compute_residuals(curve[:, None], np.c_[values, basis]), 0, atol=1e-10)


def test_saved_terms_score_new_subjects_and_hold_no_subject_value(rng, tmp_path):
    age = rng.uniform(20, 80, 500)
    views = {view: rng.normal(size=(500, 3)) + np.sin(age / 7)[:, None] for view in "xy"}
    data = Views(views, confounds=pd.DataFrame({"age": age}), formula="bs(age, knots=[50])")
    model = CCA().fit(data[:400])
    assert "a spline of age" in model.confound_terms_["x"]
    path = covary.save(model, tmp_path / "model.covary")
    assert_allclose(covary.load(path).transform(data[400:]), model.transform(data[400:]))
    stored = []
    json.loads(zipfile.ZipFile(path).read("model.json"), parse_float=stored.append)
    assert not np.isin(np.array(stored, float), age).any()


def test_interaction_that_is_a_feature_is_not_removed(rng):
    group, task = np.arange(120) % 2, np.arange(120) // 2 % 2
    confounds = pd.DataFrame({"group": group, "task": task})
    scans = rng.normal(size=(120, 20)) + (group == task)[:, None]
    data = Views({"scans": scans, "design": covary.cells(confounds)}, confounds=confounds)
    model = covary.MeanCenteredPLS().fit(data)
    assert model.confound_terms_["scans"] == [] and model.correlations_[0] > 0.8


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("container", [list, iter])
def test_chunks_give_the_fit_in_memory(effect, container, rng):
    data = simulate_study(rng, effect, strata=np.arange(400) % 3)
    chunks = container(data[start : start + 50] for start in range(0, 400, 50))
    actual, expected = CCA().fit_chunks(chunks), CCA().fit(data)
    assert actual.confound_terms_ == expected.confound_terms_ != {"x": [], "y": []}
    assert_allclose(actual.transform(data), expected.transform(data), atol=1e-7)


def test_replication_screens_the_new_cohort(rng):
    model = CCA(1).fit(simulate_study(rng, "age²"))
    result = covary.replicate(model, simulate_study(rng, "age × sex"), random_state=0)
    assert result.confound_terms["x"] == ["age²", "age × sex"]
    assert abs(result.correlations[0]) < 0.15


def test_strata_are_removed_and_matched_by_name(rng):
    site = rng.choice(["Oslo", "Lima", "Pune"], 300)
    x, y = rng.normal(size=(2, 300, 3)) + 3 * (site == "Oslo")[:, None]
    data = Views({"x": x, "y": y}, strata=site)
    model, design = CCA().fit(data), pd.get_dummies(site).to_numpy(float)
    expected = compute_canonical_correlations(
        compute_residuals(x, design), compute_residuals(y, design)
    )
    assert_allclose(model.correlations_, expected)
    rows = np.argsort(site)  # another stratum now comes first
    assert_allclose(model.transform(data[rows]), model.transform(data)[rows])
    with pytest.warns(CovaryWarning, match="adjusted as the average level"):
        assert model.transform(x).shape == (300, 3)


def test_matched_pairs_as_strata_are_not_split(rng):
    pair = np.arange(160) // 2
    x, y = rng.normal(size=(2, 160, 3)) + 2 * rng.normal(size=(2, 80, 3))[:, pair]
    data = Views({"x": x, "y": y + x[:, :1]}, strata=pair)
    analysis = covary.analyze(CCA(1), data, n_splits=50, n_bootstraps=50, random_state=0)
    assert analysis.modes["verdict"][0] == "replicable"
    assert analysis.split_half.similarity["x"].mean() > 0.8


@pytest.mark.parametrize("marker_class", [covary.PatternMarker, covary.UnivariateMarker])
def test_markers_remove_the_same_terms(marker_class, rng):
    age = rng.uniform(20, 80, 300)
    curve = ((age - 50) / 17) ** 2
    is_patient = rng.random(300) < np.where(curve > 1, 0.8, 0.2)
    scans = 10 + rng.normal(size=(300, 30)) + np.outer(curve, rng.normal(0, 0.6, 30))
    data = Views({"scans": scans}, confounds=pd.DataFrame({"age": age}), labels=is_patient)
    for expands in (True, False):
        marker = marker_class(expand_confounds=expands).fit(data)
        r = np.corrcoef(marker.left_out_scores_, is_patient)[0, 1]
        assert (r < 0.2) == expands == ("age²" in marker.confound_terms_["scans"])


def test_chunks_may_hold_one_stratum_each(rng):
    site = np.arange(400) // 100
    data = simulate_study(rng, strata=site)
    data = data.with_values({view: x + site[:, None] for view, x in data.arrays.items()})
    actual = CCA().fit_chunks([data[site == code] for code in range(4)])
    assert_allclose(actual.correlations_, CCA().fit(data).correlations_)


def test_model_file_omits_small_strata(rng, tmp_path):
    strata = np.array([f"PAT{row // 2:03d}" if row < 100 else "clinic" for row in range(200)])
    data = simulate_study(rng, row_count=200, strata=strata)
    model = CCA().fit(data)
    path = covary.save(model, tmp_path / "model.covary")
    loaded = covary.load(path)
    assert b"PAT0" not in path.read_bytes()
    assert len(np.unique(loaded.fitted_views_["x"].confound_effect.coefficients, axis=0)) < 10
    assert_allclose(loaded.transform(data[100:]), model.transform(data[100:]))


def test_strata_that_determine_the_labels_raise_input_error(rng):
    labels = np.arange(400) % 2
    with pytest.raises(covary.InputError, match="strata determine the labels"):
        covary.DiscriminantSparseCCA().fit(simulate_study(rng, strata=labels, labels=labels))


def test_compare_gives_each_model_its_terms(rng):
    models, data = [CCA(1, prepare=Prepare(expand_confounds=False)), CCA(1)], simulate_study(rng)
    for step in (1, -1):
        result = covary.compare(*models[::step], data, n_resamples=20, random_state=0)
        unscreened, screened = result.correlations[::step]
        assert unscreened.mean() > 0.5 > 0.15 > screened.mean()


def test_leaving_out_the_reference_site_removes_its_slope(rng):
    site = np.repeat(list("abcd"), [200, 100, 100, 3])
    age = rng.normal(size=403)
    trend = age * pd.Series(site).map({"a": 1.5, "b": -1, "c": 0, "d": -2}).to_numpy()
    views = {view: rng.normal(size=(403, 3)) + trend[:, None] for view in "xy"}
    data = Views(views, confounds=pd.DataFrame({"age": age, "site": site}))
    assert CCA().fit(data).confound_terms_["x"] == ["age × site"]
    with pytest.warns(CovaryWarning, match="never left out: 'd'"):
        assert np.abs(covary.holdout(CCA(1), data, leave_out="site").correlations).max() < 0.3


@pytest.mark.parametrize("offset", [0, 3e3])
def test_downdated_candidates_equal_explicit_residuals(offset):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-1, 1, (400, 2)), columns=["a", "b"])
    linear = [Factor(name, "linear", (offset,)) for name in "ab"]  # nearly collinear if offset > 0
    terms = [Term(tuple(linear)), Term((Factor("a", "spline", (-0.8, -0.3, 0.2, 0.8)),))]
    design = np.column_stack([np.ones(400), frame])
    view = np.column_stack([5 * frame["a"] * frame["b"], np.sin(3 * frame["a"])])
    view += 0.2 * rng.normal(size=view.shape)
    scores = view - design @ np.linalg.lstsq(design, view)[0]
    pool = CandidatePool(terms, frame, np.linalg.qr(design)[0], lambda x: x, [scores])

    selected_terms = []
    while best := pool.find_best(np.arange(400), 400 - design.shape[1], 0.01, 50):
        term, columns = best
        values = term.compute_columns(frame)
        expected = np.linalg.qr(values - design @ np.linalg.lstsq(design, values)[0])[0]
        np.testing.assert_allclose(columns @ columns.T, expected @ expected.T, atol=1e-7)
        pool.remove_columns(columns)
        design = np.hstack([design, expected])
        selected_terms.append(term)
    assert len(selected_terms) == 2 and set(selected_terms) == set(terms)
