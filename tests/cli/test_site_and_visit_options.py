"""`--harmonize` and `--relate-visits` give the results of the Python calls, and are reported."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.cli import main
from covary.study.loading.reader import read_study
from covary.study.schema import Study, load_study
from covary.workflows.recommendation.from_study import recommend_study

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")


@pytest.fixture
def table(tmp_path, monkeypatch, rng):
    """Write 40 subjects with three visits each, apart from the first, who has only one."""
    monkeypatch.chdir(tmp_path)
    subjects, visits = np.divmod(np.arange(2, 120), 3)
    index = pd.MultiIndex.from_arrays(
        [[f"p{n:04}" for n in subjects], visits + 1], names=["subject", "visit"]
    )
    values = rng.normal(size=(len(index), 4)) + rng.normal(size=(len(index), 1))
    table = pd.DataFrame(values * (1 + subjects % 3)[:, None], index, ["x1", "x2", "y1", "y2"])
    table["site"] = np.array(["north", "south", "west"])[subjects % 3]
    table.to_csv("long.csv")
    return table


def build_study(**input_settings):
    views = {view: {"files": "long.csv", "columns": f"{view}*"} for view in "xy"}
    confounds = {"files": "long.csv", "columns": "site"}
    settings = {"views": views, "confounds": confounds, "input": input_settings}
    return Study.from_settings(settings, "study.toml")


def build_data(table):
    return covary.Views({v: table.filter(like=v) for v in "xy"}, confounds=table["site"])


@pytest.mark.parametrize(
    ("setting", "arguments", "excluded_id"),
    [("between", ["between"], "p0000_3"), ([1, 3], ["change", (1, 3)], "p0000")],
)
def test_study_reads_the_data_of_the_python_call(table, setting, arguments, excluded_id):
    reading = read_study(build_study(relate_visits=setting))
    expected = build_data(table).relate_visits(*arguments)
    for view in "xy":
        assert_allclose(reading.data[view], expected[view])
    assert list(reading.excluded.values()) == [[excluded_id]]


def test_invalid_visit_settings_raise(table):
    with pytest.raises(covary.InputError, match="or a list of two visits"):
        build_study(relate_visits="mean")
    table.xs(1, level="visit").to_csv("long.csv")
    with pytest.raises(covary.InputError, match="each subject has one row"):
        read_study(build_study(relate_visits="within"))


def test_recommend_names_both_settings_until_visits_are_related(table):
    before, after = (
        " ".join(recommend_study(build_study(relate_visits=setting))[0].reasons)
        for setting in (None, "within")
    )
    assert 'harmonize = "site"' in before
    assert "relate_visits" in before
    assert "relate_visits" not in after


def test_analyze_harmonizes_within_subjects_and_pools_the_sites(table, tmp_path, capsys):
    options = "--harmonize site --leave-out site --relate-visits within --components 1"
    counts = "--permutations 19 --splits 2 --bootstraps 0 --split-halves 0 --feature-splits 0"
    main(
        f"analyze x=long.csv:x* y=long.csv:y* --confounds long.csv:site {options} {counts}".split()
    )
    output = capsys.readouterr().out
    model = covary.CCA(1, prepare=covary.Prepare(harmonize="site"))
    data = build_data(table).relate_visits("within")
    modes = pd.read_csv("results/modes.csv")
    expected = covary.holdout(model, data, leave_out="site", n_jobs=1).pooled
    assert_allclose(modes[expected.columns], expected, atol=1e-5)
    assert_allclose(modes["r"], model.fit(data).correlations_, atol=1e-5)
    assert load_study(tmp_path / "results/study.toml").input.relate_visits == "within"
    assert "pooled r" in output
    report = (tmp_path / "results/report.html").read_text()
    assert all(text in report for text in ("ComBat", "within subjects", "Pooled correlation"))
    assert "p0001" not in report
    assert b"p0001" not in (tmp_path / "results/model.covary").read_bytes()
