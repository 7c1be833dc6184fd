"""Groups and conditions on the command line: study files, options, outputs and advice."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary as cv
from benchmarks.designs.cells import simulate_cells
from covary.summary.cells import tabulate_cells

COUNTS = ["--permutations", 99, "--splits", 5, "--bootstraps", 0, "--split-halves", 0, "--jobs", 1]
SUBJECTS = ["--groups", "people.csv:person", "--id", "scan", "--components", 1]
VIEWS = ["brain=people.csv:brain_*", "tests=people.csv:test_*"]


@pytest.fixture
def people(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brain, tests, table, arguments = simulate_cells(
        np.random.default_rng(0), (14, 20), widths=(4, 2), condition_means=3, strengths=(1.5,)
    )
    table[[f"brain_{index}" for index in range(4)]], table[["test_a", "test_b"]] = brain, tests
    table = table.assign(person=arguments["groups"], scan=[f"r{i:03d}" for i in table.index])
    table.to_csv("people.csv", index=False)
    return table.set_index("scan")


def test_multiblock_run_writes_cells_and_applies_to_new_rows(covary, people):
    labels = ["--labels", "people.csv:group,condition"]
    covary("analyze", *VIEWS, *labels, "--method", "multiblock_pls", *SUBJECTS, *COUNTS)
    scores = pd.read_csv("results/scores.csv", index_col="subject")
    cells = pd.read_csv("results/cells.csv").set_index(["quantity", "cell"])
    for suffix, column in (("", "estimate"), ("_holdout", "holdout")):
        rows = people.assign(score=scores[f"brain_mode1{suffix}"]).groupby(["group", "condition"])
        expected = [x[name].corr(x["score"]) for _, x in rows for name in ("test_a", "test_b")]
        assert_allclose(cells.loc["correlation", column], expected, atol=1e-6)
        assert (cells[f"{column}_low"] < cells[column]).all()
    means = (
        people.assign(score=scores["brain_mode1"]).groupby(["group", "condition"])["score"].mean()
    )
    expected = (means - means.mean()) / scores["brain_mode1"].std(ddof=0)
    assert_allclose(cells.loc["mean", "estimate"], expected, atol=1e-6)
    assert "g1 / c0: test_b" in set(pd.read_csv("results/features.csv")["feature"])
    report = Path("results/report.html").read_text(encoding="utf-8")
    assert len(re.findall('alt="Each cell', report)) == 2
    assert "twice the smaller p" in report

    covary("apply", "results/model.covary", "results/study.toml", "--out", "applied")
    applied = pd.read_csv("applied/scores.csv", index_col="subject")
    assert_allclose(applied, scores[applied.columns])
    assert "Recommended: BehavioralPLS" in covary("recommend", "results/study.toml")


def test_contrast_option_names_the_modes(covary, people):
    arguments = ["analyze", VIEWS[0], "design=people.csv:group,condition", *SUBJECTS, *COUNTS]
    covary(*arguments, "--contrast", "<task>:g1 / c0=1,g1 / c1=-1")
    means = people.query("group == 'g1'").groupby("condition").mean(numeric_only=True)
    expected = np.linalg.norm(means.filter(like="brain").diff().iloc[1]) / np.sqrt(2)
    assert_allclose(pd.read_csv("results/modes.csv")["singular_value"], expected)
    assert "&lt;task&gt; (mode 1)" in Path("results/report.html").read_text(encoding="utf-8")
    assert "NAME:CELL=VALUE" in covary(*arguments, "--contrast", "g1=1", status=2)


def test_cell_intervals_match_the_normal_theory():
    rng, group = np.random.default_rng(0), np.repeat(["a", "b"], [100, 300])
    tests = rng.normal(size=(400, 1))
    views = {"brain": tests + rng.normal(size=(400, 1)), "tests": tests}
    model = cv.BehavioralPLS().fit(data := cv.Views(views, labels=cv.cells(group)))
    table = tabulate_cells(model, data, {"r": model.variates(data)["brain"]}, 0)
    half_widths = (np.arctanh(table["r_high"]) - np.arctanh(table["r_low"])) / 2
    assert_allclose(half_widths, 1.96 / np.sqrt([97, 297]), rtol=0.2)
