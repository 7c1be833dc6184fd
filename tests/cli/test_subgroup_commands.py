"""Group comparisons and outcome tests from the command line and the study file."""

import numpy as np
import pandas as pd
import pytest

from covary import InputError
from covary.study.loading.reader import read_study
from covary.study.schema import Study, load_study
from covary.workflows.check import check_study
from covary.workflows.recommendation.from_study import recommend_study


@pytest.fixture
def people(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, index = np.random.default_rng(0), pd.Index([f"sub-{n:03}" for n in range(160)], name="id")
    factor, is_patient = rng.normal(size=(160, 1)), rng.random(160) < 0.4
    for view in "xy":
        values = factor * np.where(is_patient, 0.5, 1.5)[:, None] + rng.normal(size=(160, 3))
        pd.DataFrame(values, index).add_prefix(view).to_csv(f"{view}.csv")
    table = pd.DataFrame({"diagnosis": np.where(is_patient, "<patient>", "control")}, index)
    table["later"] = factor[:, 0] + rng.normal(size=160)
    table["course"] = np.where(
        np.arange(160) == 7, "fulminant", rng.choice(["mild", "severe"], 160)
    )
    table[["diagnosis"]].to_csv("people.csv")
    table[["later", "course"]].iloc[119::-1].to_csv("followup.csv")
    return table


def test_both_tests_write_tables_and_report_sections(people, tmp_path, covary):
    command = (
        "analyze x.csv y.csv --method pls --components 1 --compare-groups people.csv:diagnosis "
        "--outcomes followup.csv --permutations 99 --splits 20 --bootstraps 99 --split-halves 0 "
        "--feature-splits 0 --feature-permutations 99 --no-univariate --jobs 1"
    )
    output = " ".join(covary(*command.split()).split())
    assert "differ in the strength of mode 1" in output
    assert "relate significantly to later" in output
    results = tmp_path / "results"
    assert pd.read_csv(results / "group_correlations.csv")["n"].sum() == 160
    assert len(pd.read_csv(results / "group_features.csv")) == 6
    outcomes = pd.read_csv(results / "outcomes.csv")
    assert (outcomes["n"] == 120).all()
    scores = pd.read_csv(results / "scores.csv").filter(regex="^x_mode1_").iloc[:120, 0]
    assert outcomes["r"][0] == pytest.approx(np.corrcoef(scores, people["later"][:120])[0, 1], 1e-4)
    page = (results / "report.html").read_text()
    assert 'id="groups"' in page and 'id="outcomes"' in page and "step-down max-T" in page
    assert "&lt;patient&gt;" in page and "<patient>" not in page
    assert "fulminant" in set(outcomes["level"])
    assert "fulminant" not in page + (results / "figures/outcomes.svg").read_text()
    study = load_study(results / "study.toml")
    recommendation, _ = recommend_study(study)
    assert "compare_groups" in " ".join(recommendation.reasons)
    assert "Remove [labels]" not in recommendation.study_lines


def test_check_rejects_an_outcome_that_is_a_feature(people):
    views = {"x": {"files": "x.csv", "columns": "x*"}, "y": {"files": "y.csv"}}
    settings = {"views": views, "outcomes": {"files": "x.csv", "columns": "x1"}}
    with pytest.raises(InputError, match="'x1' is the feature 'x1' of view 'x'"):
        check_study(Study.from_settings(settings, "study"))


@pytest.mark.parametrize("level", ["within", ["first", "last"]])
def test_outcomes_of_subjects_are_matched_to_their_visits(people, level):
    rows = pd.MultiIndex.from_product([people.index, [1, 2]], names=["id", "visit"])
    values = np.random.default_rng(0).normal(size=(320, 2))
    pd.DataFrame(values, rows, ["a", "b"]).to_csv("visits.csv")
    settings = {
        "input": {"relate_visits": level},
        "views": {name: {"files": "visits.csv", "columns": name} for name in "ab"},
        "outcomes": {"files": "followup.csv", "columns": "later"},
    }
    actual = read_study(Study.from_settings(settings, "study")).outcomes["later"]
    expected = people["later"].where(np.arange(160) < 120)
    np.testing.assert_allclose(actual, expected.repeat(len(actual) // 160))
