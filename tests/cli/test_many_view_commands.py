"""Three or more views from study files, from the command line, and on real data."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import ROOT, get_shared_path

import covary as api

VIEWS = """
inference = { permutations = 20, splits = 3, bootstraps = 2, split_halves = 2, feature_splits = 1 }
views.brain = { files = "brain.csv" }
views.mind = { files = "people.tsv", columns = ["iq", "memory_a"] }
views.blood = { files = "blood.csv" }
"""
LABELS = 'labels = { files = "people.tsv", columns = "sex" }\n'
REFERENCE = 'reference = { files = "people.tsv", columns = ["memory_b", "sex"] }\n'
STUDIES = {
    "multiset": (
        'model = { method = "mCCA", criterion = "ssqcor", connections = [["brain", "mind"], '
        '["blood", "mind"]] }',
        api.MultisetCCA(criterion="ssqcor", connections="mind"),
        ["pairs"],
    ),
    "reference": (
        REFERENCE + 'model = { method = "reference", n_components = 2, joint_ica = true }',
        api.ReferenceCCA(2),
        ["guide", "ica_maps", "ica_scores"],
    ),
    "local": (
        LABELS + 'model = { method = "SupervisedLocalCCA", n_neighbors = [4, 1] }',
        api.SupervisedLocalCCA(n_neighbors=[4, 1]),
        ["guide"],
    ),
    "bayesian": (
        'model = { method = "bayesian", max_factors = 5, noise = "feature", starts = 1 }',
        api.BayesianCCA(max_factors=5, noise="feature", starts=1),
        ["factors", "factor_loadings"],
    ),
    "tensor": (
        'model = { method = "tensor", shapes.blood = [2, 3], starts = 2 }',
        api.TensorCCA(shapes={"blood": (2, 3)}, starts=2),
        ["axis_weights"],
    ),
    "tuned": (
        'model = { method = "bayesian", starts = 1, tune = { folds = 2, grid.max_factors = [3] } }',
        api.Tuned(api.BayesianCCA(starts=1), {"max_factors": [3]}, n_folds=2),
        ["factors", "tuning"],
    ),
    "higher_order": ('model.method = "higher-order"', api.HigherOrderCCA(), []),
}


@pytest.fixture
def data(tables, rng):
    brain, people = tables
    blood = pd.DataFrame(rng.standard_normal((100, 6)), brain.index).add_prefix("marker_")
    blood = blood.add(people["iq"] / people["iq"].std(), axis=0).round(3)
    blood.sample(frac=1, random_state=0).to_csv("blood.csv")
    views = {"brain": brain, "mind": people[["iq", "memory_a"]], "blood": blood}
    return api.Views(views, labels=people["sex"], reference=people[["memory_b", "sex"]])


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
@pytest.mark.parametrize("name", STUDIES)
def test_study_matches_python_api_and_applies_to_new_data(name, covary, data):
    text, model, files = STUDIES[name]
    Path("study.toml").write_text(VIEWS + text)
    assert "brain and mind" in covary("run", "study.toml", "--out", "out")
    expected = model.fit(data).pair_correlations_.to_numpy().ravel()
    assert_allclose(pd.read_csv("out/pairs.csv")["r"], expected, atol=2e-4)
    assert all(len(pd.read_csv(f"out/{file}.csv")) for file in files)
    assert ("p_guide" in json.loads(Path("out/run.json").read_text())) == ("guide" in files)
    Path("new.toml").write_text(VIEWS + REFERENCE.replace("memory_b", "absent"))
    assert "no replication" in covary("apply", "out/model.covary", "new.toml", "--out", "new")
    assert_allclose(pd.read_csv("new/modes.csv")["r"], model.correlations_, atol=2e-4)


def test_options_imply_the_method(covary, data):
    views = ("brain.csv", "people.tsv:iq", "blood.csv", "people.tsv:memory_a")
    fast_options = ("--permutations", 20, "--splits", 3, "--bootstraps", 0, "--split-halves", 0)
    output = covary(
        "analyze", *views, "--reference", "people.tsv:memory_b", *fast_options, "--out", "out"
    )
    assert "Mode 1 is associated with the reference" in output
    assert "people and people_b" in output
    assert "The method 'multiset' takes more" in covary(
        "analyze", *views, "--method", "pls", status=2
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model.method = "reference"', "each need the other"),
        (REFERENCE + 'model.method = "multiset"', "each need the other"),
        ('model = { method = "multiset", discrimination = 1 }', "[labels] goes with"),
        ('model = { method = "multiset", connections = "mimd" }', "Did you mean 'mind'"),
        ('model = { method = "tensor", shapes.blood = [2, 2] }', "4 entries"),
    ],
)
def test_check_reports_invalid_studies(text, message, covary, data):
    Path("study.toml").write_text(VIEWS + text)
    assert message in covary("check", "study.toml", status=2)


def test_fused_digit_features_outperform_every_single_view():
    example = runpy.run_path(ROOT / "examples" / "six_views.py")
    digits = example["read_digits"](get_shared_path("data/mfeat"))
    accuracies = example["compute_accuracies"](digits, 1)["mean"].droplevel(1)
    assert accuracies["SupervisedLocalCCA"] > accuracies[list(example["VIEWS"])].max() > 0.95


def test_subjects_as_views_outperform_the_best_channel():
    example = runpy.run_path(ROOT / "examples" / "subjects_as_views.py")
    voltage = example["read_voltage"](get_shared_path("data/eeg_erp_20subjects/eegdata.npz"))
    held_out_r = example["compare_models"](voltage).xs("held-out trials", level=1)[1]
    assert np.all(held_out_r.drop("best channels") > held_out_r["best channels"] + 0.1)
