"""Selecting rows, checking a study, and applying its model."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import get_shared_path

from covary import CCA, Views, load, replicate
from covary.study.loading.reader import read_study
from covary.study.schema import Study
from covary.workflows.output_directory import OutputDirectory

QUICK_OPTIONS = ["--permutations", 99, "--splits", 20, "--bootstraps", 0, "--split-halves", 0]
TRAIN_COMMAND = ["analyze", "brain.csv", "people.tsv:iq,memory_*", *QUICK_OPTIONS]


def read_directory(directory):
    return {
        f.relative_to(directory): f.read_bytes() for f in Path(directory).rglob("*") if f.is_file()
    }


def read_study_settings(**settings):
    return read_study(Study.from_settings(settings, "study"))


@pytest.fixture
def visits(tables):
    for name, table in zip(("brain", "people"), tables, strict=True):
        later = table.iloc[:80].assign(**{table.columns[0]: lambda t: t.iloc[:, 0] ** 2})
        pd.concat([later.assign(visit="Year 2"), table.assign(visit="Baseline")]).to_csv(
            f"{name}.csv"
        )
    return tables


def test_each_section_can_select_a_different_visit(visits):
    brain, people = visits
    views = {"brain": {"files": "brain.csv"}, "iq": {"files": "people.csv", "columns": "iq"}}
    assert len(read_study_settings(views=views).data) == 180
    views["brain"]["where"], views["iq"]["where"] = {"visit": "baseline"}, {"VISIT": "year 2"}
    reading = read_study_settings(views=views, confounds={"files": "people.csv", "columns": "age"})
    assert reading.data["brain"].equals(brain.iloc[:80])
    assert_allclose(reading.data["iq"]["iq"], people["iq"].iloc[:80] ** 2)
    assert list(reading.excluded) == ["not in people.csv where visit is year 2"]


def test_where_on_the_command_line(covary, visits):
    brain, people = visits
    covary("analyze", "brain.csv", "people.csv:iq", "--where", "visit=baseline", *QUICK_OPTIONS)
    assert_allclose(
        pd.read_csv("results/modes.csv")["r"], CCA().fit(brain, people["iq"]).correlations_
    )
    covary("run", "results/study.toml", "--out", "again")
    assert read_directory("again") == read_directory("results")


def test_first_visits_of_the_published_tract_profiles():
    file = {"files": str(get_shared_path("data/ms_dti/DTI.csv"))}
    views = {"callosum": file | {"columns": "cca_1?"}, "tract": file | {"columns": "rcst_5?"}}
    reading = read_study_settings(views=views, subset=file | {"where": {"visit": 1, "case": 1}})
    assert len(reading.data) + reading.n_excluded == 142
    assert len(reading.excluded["outside the subset by case"]) == 42


def test_few_ids_in_common(covary, tables):
    brain = tables[0]
    brain.rename(index=lambda i: i if int(i) < 30 else f"/scans/sub-{i}.nii").to_csv("brain.csv")
    output = covary(*TRAIN_COMMAND, status=2)
    assert "only 30 subjects in common" in output
    assert "'/scans/sub-030.nii'" in output and "has '030'" in output
    assert "30 subjects:" in covary(*TRAIN_COMMAND, "--min-overlap", 0.3)
    assert "100 subjects:" in covary(*TRAIN_COMMAND, "--id-pattern", r"sub-(\d+)")


def test_sheets_in_a_study(covary, tables):
    brain, people = tables
    with pd.ExcelWriter("all.xlsx") as book:
        brain.to_excel(book, sheet_name="MRI")
        people.to_excel(book, sheet_name="Visit 1")
    covary("analyze", "all.xlsx#MRI", "all.xlsx#Visit 1:iq", *QUICK_OPTIONS)
    assert_allclose(
        pd.read_csv("results/modes.csv")["r"], CCA().fit(brain, people["iq"]).correlations_
    )
    assert "sheet 'Visit 1'; 100 rows" in covary("check", "results/study.toml")


def test_check_describes_the_inputs_and_writes_nothing(covary, tables):
    tables[0].iloc[2:].to_csv("brain.csv", sep=";", decimal=",")
    Path("study.toml").write_text(
        """
        views.brain = { files = "brain.csv" }
        views.iq = { files = "people.tsv", columns = "iq" }
        confounds = { files = "people.tsv", columns = ["age", "site"] }
        groups = { files = "people.tsv", columns = "family" }
        """
    )
    before, output = read_directory("."), covary("check", "study.toml")
    assert read_directory(".") == before
    assert "brain.csv: text with semicolons and decimal commas; 98 rows" in output
    assert "age, site (3 levels: 1, 2 and 3)" in output
    assert "2 not in brain.csv ('000', '001')" in output
    assert "Groups: 49" in output
    Path("study.toml").write_text(Path("study.toml").read_text() + "prepare.pca = { brian = 2 }")
    assert "Did you mean 'brain'" in covary("check", "study.toml", status=2)


@pytest.fixture
def cohorts(covary, tables):
    """A model of sites 1 and 2, and site 3 as a new cohort in a different file format."""
    brain, people = tables
    confounds = ["--confounds", "people.tsv:age,sex,site"]
    covary(*TRAIN_COMMAND, *confounds, "--where", "site=1", "--where", "site=2")
    new = brain.join(people).query("site == 3").assign(sex=lambda t: t["sex"].str.lower(), note="x")
    new.iloc[:, ::-1].rename(columns=str.title).to_excel("new.xlsx")
    Path("new.toml").write_text(
        """
        views.mri = { files = "new.xlsx" }
        views.people = { files = "new.xlsx" }
        confounds = { files = "new.xlsx", columns = ["age", "sex", "site"] }
        groups = { files = "new.xlsx", columns = "family" }
        """
    )
    views = {"brain": brain, "people": people.iloc[:, :3]}
    data = Views(views, confounds=people[["age", "sex", "site"]], groups=people["family"])
    return data[people["site"] < 3], data[people["site"] == 3]


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
def test_apply_matches_the_python_api(covary, cohorts):
    training, new = cohorts
    output = covary("apply", "results/model.covary", "new.toml")
    assert "Not seen in training, so adjusted as the average level: 'site = 3'" in output
    expected = replicate(CCA().fit(training), new, random_state=0)
    pd.testing.assert_frame_equal(pd.read_csv("replication/modes.csv"), expected.to_frame())
    assert_allclose(
        pd.read_csv("replication/scores.csv")["brain_mode1"], expected.scores["brain"][1]
    )
    record = json.loads(Path("replication/run.json").read_text())
    assert (record["n_subjects"], record["scheme"]) == (len(new), "flip")
    assert "results/model.covary" in record["input_sha256"]
    before = read_directory("results")
    assert "results of `covary run`" in covary(
        "apply", "results/model.covary", "new.toml", "--out", "results", status=2
    )
    assert read_directory("results") == before


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
def test_apply_scores_one_view_of_one_subject(covary, cohorts):
    pd.read_excel("new.xlsx", dtype=str).iloc[:1].to_excel("new.xlsx", index=False)
    study = Path("new.toml").read_text()
    expected = load("results/model.covary").variates(cohorts[1])["brain"].iloc[0]
    for text in (study, study.replace("mri", "brain").replace("views.people", "#")):
        Path("new.toml").write_text(text)
        assert "The subjects were scored" in covary("apply", "results/model.covary", "new.toml")
        assert_allclose(
            pd.read_csv("replication/scores.csv").filter(like="brain").iloc[0], expected
        )


def test_apply_names_missing_confounds_and_features(covary, cohorts):
    command = ["apply", "results/model.covary", "new.toml"]
    Path("new.toml").write_text(Path("new.toml").read_text().replace('"age", ', ""))
    assert "removes the confounds 'age'" in covary(*command, status=2)
    table = pd.read_excel("new.xlsx", dtype=str)
    table.rename(columns={"Frontal": "frontl"}).to_excel("new.xlsx", index=False)
    assert "Did you mean 'frontl'" in covary(*command, status=2)
    assert not Path("replication").exists()


def test_model_file_excludes_subject_level_data(covary, tables):
    assert "subject-level data" not in covary(*TRAIN_COMMAND, "--distribution", "rank")
    assert "model.private.covary" in covary(*TRAIN_COMMAND, "--method", "kernel")
    assert Path("results/model.covary").stat().st_size < 1_000
    assert load("results/model.covary").n_subjects_ > 0
    covary(*TRAIN_COMMAND)
    assert not Path("results/model.private.covary").exists()


def test_study_file_can_request_the_exact_model(covary, tables):
    covary(*TRAIN_COMMAND, "--distribution", "rank")
    assert b'"subject_data": []' in Path("results/model.covary").read_bytes()
    study_file = Path("results/exact.toml")
    study_file.write_text("subject_data = true\n" + Path("results/study.toml").read_text())
    covary("run", study_file, "--out", "exact")
    assert b'"subject_data": ["the sorted values' in Path("exact/model.covary").read_bytes()


def test_option_can_request_the_exact_model(covary, tables):
    covary(*TRAIN_COMMAND, "--distribution", "rank", "--subject-data")
    study = Path("results/study.toml").read_text()
    assert "subject_data = true" in study
    Path("results/shared.toml").write_text(study.replace("subject_data = true", ""))
    covary("run", "results/shared.toml", "--subject-data", "--out", "exact")
    for directory in ("results", "exact"):
        model_bytes = Path(directory, "model.covary").read_bytes()
        assert b'"subject_data": ["the sorted values' in model_bytes


def test_request_beyond_the_memory_limit_is_an_error(covary, tables, monkeypatch):
    monkeypatch.setattr("covary.core.memory.get_memory_limit", lambda: 10**8)
    output = covary(
        "analyze", "brain.csv", "people.tsv:iq,memory_*", "--permutations", 10**7, status=2
    )
    assert "10,000,000 permutations of 3 modes would need about 510 MB" in output


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("step", range(8))
def test_interrupted_run_preserves_the_previous_results(tmp_path, monkeypatch, step, is_killed):
    previous_files = {"modes.csv": b"1", "scores.csv": b"same", "figures/null_2.svg": b"2"}
    OutputDirectory(tmp_path, [], None).replace_files(previous_files, {})
    before, moves, replace = read_directory(tmp_path), iter(np.arange(99)), os.replace

    def replace_or_interrupt(*paths):
        if (move := next(moves)) == step or (is_killed and move > step):
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_or_interrupt)
        new_files = {"modes.csv": b"3", "scores.csv": b"same", "sites.csv": b"4"}
        with pytest.raises(KeyboardInterrupt):
            OutputDirectory(tmp_path, [], None).replace_files(new_files, {})
    if is_killed:  # it could not clean up, so the next run does
        OutputDirectory(tmp_path, [], None)
    assert read_directory(tmp_path) == before
