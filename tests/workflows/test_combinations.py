"""Every estimator with every inference function, the model file, the study file and the report.

`make test` gives each estimator confounds, families and missing values at once. `make simulations`
runs the other seven combinations.
"""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from combinations import CASES, CELL_CASES, COMPLICATIONS, Setup, planted
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator

import covary as cv

pytestmark = pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")

SUBJECT_COUNT, RUN_OPTIONS = 120, {"random_state": 0, "n_jobs": 1}
IMPUTATION = cv.Prepare(missing="impute")
SETUPS = [
    pytest.param(
        Setup(name, chosen),
        id="-".join([name, *chosen]),
        marks=[] if chosen == COMPLICATIONS else pytest.mark.simulation,
    )
    for name in CASES
    for count in range(len(COMPLICATIONS) + 1)
    for chosen in combinations(COMPLICATIONS, count)
]
PILOT_METHODS = {"cca", "pls", "ensemble", "mean_centered_pls"}


def test_cases_cover_every_public_estimator():
    public_members = (getattr(cv, name) for name in cv.__all__)
    estimator_classes = {
        member
        for member in public_members
        if isinstance(member, type) and issubclass(member, BaseEstimator)
    }
    assert estimator_classes - {case.kind for case in (CASES | CELL_CASES).values()} == {
        cv.LinearModel,
        cv.Prepare,
        cv.Tuned,
    }


@pytest.mark.parametrize("setup", SETUPS)
def test_each_combination(setup, covary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (people, _), (others, source) = (
        planted(setup.complications, SUBJECT_COUNT, seed) for seed in (0, 1)
    )
    setup.write_study(people, "study.toml")
    setup.write_study(others, "new.toml")
    data, new = setup.data(people), setup.data(others)
    model = setup.model().fit(data)

    scores = compute_first_scores(model, new)
    assert_allclose(compute_first_scores(cv.load(cv.save(model, "saved.covary")), new), scores)
    assert abs(np.corrcoef(scores, source)[0, 1]) > 0.6
    assert abs(np.corrcoef(scores, others["age"])[0, 1]) < 0.3

    covary("marker" if setup.is_marker else "run", "study.toml", "--out", "out", "--jobs", 1)
    covary("apply", "saved.covary", "new.toml", "--out", "applied", "--jobs", 1)
    if setup.is_marker:
        check_marker(setup, model, data, scores)
    else:
        check_inference_functions(setup, model, data, new)
        check_stability()
        check_curve(covary)
    for report in Path().glob("*/report.html"):
        text = re.sub(r"<(style|script).*?</\1>|<[^>]*>", " ", report.read_text(), flags=re.S)
        assert not re.search(r"\b(nan|None)\b", text), report
        assert ("age" in text and "site" in text) or "confounds" not in setup.complications


@pytest.mark.simulation
@pytest.mark.parametrize(
    "setup", [s.values[0] for s in SETUPS if s.values[0].name in PILOT_METHODS]
)
def test_each_plan_from_a_pilot(setup):
    data = setup.data(planted(setup.complications, SUBJECT_COUNT, 0)[0])
    plan = cv.required_sample_size(pilot=data, model=setup.model(), n_resamples=10, **RUN_OPTIONS)
    assert plan.correlation > 0.5


def compute_first_scores(model, data):
    if hasattr(model, "subject_scores"):
        return model.subject_scores(data).to_numpy()
    return np.asarray(model.transform(data))[:, 0]


def check_inference_functions(setup, model, data, new):
    """Check that each function recovers the planted mode and matches the command's output."""
    modes, applied = pd.read_csv("out/modes.csv"), pd.read_csv("applied/modes.csv")
    test = cv.permutation_test(setup.model(), data, n_resamples=39, **RUN_OPTIONS)
    assert test.p_values[0] < 0.05
    assert_allclose(modes["p"], test.p_values)
    assert_allclose(modes["r"], model.correlations_, atol=1e-4)

    held_out = cv.holdout(setup.model(), data, n_resamples=3, **RUN_OPTIONS).to_frame()
    assert held_out["r_holdout"][0] > 0.5
    assert_allclose(modes["r_holdout"], held_out["r_holdout"], atol=1e-4)
    assert modes["verdict"][0] == "replicable"

    comparison = cv.compare(
        setup.model(), cv.MultisetCCA(prepare=IMPUTATION), data, n_resamples=3, **RUN_OPTIONS
    )
    assert comparison.to_frame()["r_holdout_first"][0] == pytest.approx(held_out["r_holdout"][0])

    replication = cv.replicate(model, new, n_resamples=39, **RUN_OPTIONS).to_frame()
    assert replication["r"][0] > 0.5
    assert replication["p"][0] < 0.05
    assert_allclose(applied[["r", "p"]], replication[["r", "p"]], atol=1e-4)


def check_stability():
    """`bootstrap`, `split_half` and `feature_test`, as the command ran them."""
    modes, features = pd.read_csv("out/modes.csv"), pd.read_csv("out/features.csv")
    brain = features.query("view == 'brain' and mode == 1")
    if modes["intervals"][0] == "mode":
        assert (brain["loading_low"] <= brain["loading"]).all()
        assert (brain["loading"] <= brain["loading_high"]).all()
        assert brain["loading_se"].between(1e-5, 0.3).all()
    else:  # three resamples could not separate it from mode 2
        assert brain["loading_se"].isna().all()
    assert brain["p"].min() < 0.05
    assert modes["similarity_brain"][0] > 0.3


def check_curve(covary):
    covary("curve", "study.toml", "--out", "curve", "--jobs", 1)
    curve = pd.read_csv("curve/curve.csv")
    assert curve["r_test"][0] > 0.3


def check_marker(setup, marker, data, scores):
    column = {"pattern": "pattern", "univariate": "best_feature"}[setup.name]
    assert_allclose(pd.read_csv("out/scores.csv")[column], marker.scores_, atol=1e-4)
    assert_allclose(pd.read_csv("applied/scores.csv")["score"], scores, atol=1e-4)
    comparison = cv.compare_markers(
        data, markers=[setup.model()], n_resamples=10, **RUN_OPTIONS
    ).to_frame()
    assert comparison["auc"][0] > 0.7
    assert pd.read_csv("out/markers.csv")["auc"].round(4).isin(comparison["auc"].round(4)).any()
