"""The sparse estimators, run from study files."""

import runpy
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import ROOT

import covary as api

FAST_INFERENCE = (
    "inference = { permutations = 39, splits = 4, bootstraps = 4, split_halves = 2, "
    "half_permutations = 0, feature_splits = 1 }\n"
)
BRAIN = 'views.brain = { files = "brain.csv" }\n'
MIND = 'views.mind = { files = "people.tsv", columns = ["iq", "memory_*"] }\n'
LABELS = 'labels = { files = "people.tsv", columns = "sex" }\n'
GROUPS = {"frontal": "a", "parietal": "a", "temporal": "b", "größe": None}
STUDIES = {
    "tuned": (
        BRAIN + 'model = { method = "sparse", tune.grid.l1_bound.brain = [0.6, 1] }',
        api.Tuned(api.SparseCCA(), {"l1_bound": {"brain": [0.6, 1]}}),
    ),
    "structured": (
        'views.brain = { files = "brain.csv", feature_groups = "lobes.csv", graph = "graph.csv" }\n'
        'model = { method = "StructuredSparseCCA", l1_bound = 1, group_bound = 0.9 }',
        api.StructuredSparseCCA(
            groups={"brain": GROUPS}, graph={"brain": "chain"}, l1_bound=1, group_bound=0.9
        ),
    ),
    "discriminant": (BRAIN + LABELS + 'model.method = "discriminant"', api.DiscriminantSparseCCA()),
    "lasso": (BRAIN + LABELS + "prepare.lasso = 2", api.CCA(prepare=api.Prepare(lasso=2))),
    "longitudinal": (
        BRAIN + 'model = { method = "longitudinal", visits = { brain = 2 } }',
        api.LongitudinalSparseCCA(visits={"brain": 2}),
    ),
    "constrained": (
        BRAIN + '[model]\nmethod = "constrained"\nbounds.brain = [0, inf]\n'
        'constraints = [{ weights.mind = { iq = 1, "memory_*" = -1 }, min = 0 }]',
        api.ConstrainedCCA(
            bounds={"brain": (0, None)},
            constraints={"type": "ineq", "fun": lambda w: w[4] - w[5] - w[6]},
        ),
    ),
}


@pytest.fixture(autouse=True)
def reduce_validation_splits(monkeypatch):
    monkeypatch.setattr("covary.inference.stability.bootstrap._CHECKING_SPLITS", 2)


@pytest.mark.parametrize("name", STUDIES)
def test_study_matches_python_api(name, covary, tables):
    (brain, people), (text, model) = tables, STUDIES[name]
    pd.Series(GROUPS, name="lobe").rename_axis("feature").iloc[::-1].to_csv("lobes.csv")
    chain = pd.DataFrame(np.eye(4, k=1) + np.eye(4, k=-1), brain.columns, brain.columns)
    chain.iloc[[2, 0, 3, 1], [2, 0, 3, 1]].to_csv("graph.csv")
    first_line, _, remaining_lines = text.partition("\n")
    Path("study.toml").write_text(f"{FAST_INFERENCE}{first_line}\n{MIND}{remaining_lines}")
    covary("check", "study.toml")
    assert "Mode 1 is replicable" in covary("run", "study.toml") or name == "lasso"
    data = api.Views({"brain": brain, "mind": people.iloc[:, :3]}, labels=people["sex"])
    features, weights = pd.read_csv("results/features.csv"), model.fit(data).weights_
    assert_allclose(features.query("mode == 1")["weight"], pd.concat(weights)[1], atol=1e-4)
    assert ("selected" in features) == (name != "constrained")
    assert Path("results/tuning.csv").exists() == (name == "tuned")
    assert Path("results/visits.csv").exists() == (name == "longitudinal")
    covary("apply", "results/model.covary", "results/study.toml", "--permutations", 99)
    assert pd.read_csv("replication/modes.csv")["p"][0] < 0.05 or name == "lasso"


def test_three_views_with_voxels_on_their_grid(covary, scans, rng):
    people = scans.people.assign(
        memory=scans.people["iq"] + rng.normal(0, 10, 80), noise=rng.random(80)
    )
    people.to_csv("people.csv")
    nib.Nifti1Image(1.0 + scans.planted, scans.affine).to_filename("atlas.nii")
    Path("study.toml").write_text(
        FAST_INFERENCE
        + """
        views.brain = { files = "scans/*.nii.gz", graph = "grid", feature_groups = "atlas.nii" }
        views.iq = { files = "people.csv", columns = "iq" }
        views.rest = { files = "people.csv", columns = ["memory", "noise"] }
        model = { method = "structured", l1_bound = 1, group_bound = 0.2 }
        """
    )
    assert "Mode 1 is replicable" in covary("run", "study.toml")
    assert_allclose(nib.load("results/maps/brain_mode1_selected.nii.gz").get_fdata(), scans.planted)
    assert "replicated" in covary("apply", "results/model.covary", "study.toml")
    covary("curve", "study.toml", "--sizes", "20,40", "--repeats", 2)
    assert pd.read_csv("curve/curve.csv")["r_test"].min() > 0.5


def test_bounds_on_the_command_line_are_tuned(covary, tables):
    options = "--permutations", 19, "--splits", 2, "--bootstraps", 0, "--split-halves", 0
    covary(
        "analyze",
        "brain.csv",
        "people.tsv:iq,memory_*",
        "--method",
        "sparse",
        "--l1-bound",
        "0.6,1",
        *options,
    )
    assert len(pd.read_csv("results/tuning.csv")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model.l1_bound = 0.5", "belongs to method 'sparse'"),
        ('model.method = "structured"', "needs a view with feature_groups"),
        ('model.method = "discriminant"', "[labels] goes with"),
        ('model = { method = "sparse", tune.grid.l1_bound = [1, 2] }', "at most 1"),
        ('model = { method = "constrained", bounds.z = [0, 1] }', "not a view"),
        (LABELS, "[labels] goes with"),
        ('views.more = { files = "people.tsv", columns = "age" }', "'multiset' takes more"),
        ('model = { method = "sparse", tune.grid.l1 = [1] }', "no parameter 'l1' to tune"),
    ],
)
def test_check_reports_invalid_studies(text, message, covary, tables):
    Path("study.toml").write_text(BRAIN + MIND + text)
    assert message in covary("check", "study.toml", status=2)


def test_two_modalities_example():
    example = runpy.run_path(ROOT / "examples" / "two_modalities.py")
    table = example["compare_methods"](example["simulate_scans"](), 19, 2)
    assert (table["p"] == 0.05).all()
    assert (table.filter(like="accuracy") > 0.75).all(axis=None)
    assert table["weight on signal voxels"].idxmin() == "PCA + CCA"
