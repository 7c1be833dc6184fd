"""`load_analysis` restores what a run computed, and rejects inputs that differ from the run's."""

import json
import shutil
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from combinations import CASES, CELL_CASES, COMPLICATIONS, Setup, planted
from persistence.model_cases import FIXTURES

import covary as library
from covary import InputError, Views, load_analysis
from covary.io.writing import encode_csv
from covary.persistence import analysis_file, container
from covary.persistence.result_values import decompose_result, get_result_builders
from covary.persistence.values import decode_value, encode_value
from covary.report.page import Report, ReportMetadata, render_analysis
from covary.study.schema import load_study
from covary.workflows import run

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")

COUNTS = "permutations = 39\nsplits = 3\nbootstraps = 5\nsplit_halves = 2\nhalf_permutations = 0\n"
COUNTS += "feature_splits = 2\nfeature_permutations = 39\n"
STUDY = f"""
views.brain = {{ files = "people.csv", columns = "brain_*" }}
views.behavior = {{ files = "people.csv", columns = "behavior_*" }}
confounds = {{ files = "people.csv", columns = ["age", "site"] }}
model = {{ method = "cca", n_components = 1 }}
[inference]
{COUNTS}"""
QUICK_STUDY = STUDY.replace("split_halves = 2", "split_halves = 0\nunivariate = false").replace(
    "feature_splits = 2", "feature_splits = 0"
)
OPTIONAL_ANALYSES = """leave_out = "site"
compare_groups = true
published = true
[labels]
files = "people.csv"
columns = "diagnosis"
[outcomes]
files = "people.csv"
columns = "score"
[compare]
method = "pls"
n_components = 1
[[sensitivity]]
name = "Ranks"
prepare = { distribution = "rank" }
"""


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    """Return a function that runs a study file's text into out/, without drawing any figure."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "render_analysis", lambda *_: Report("", {}))
    monkeypatch.setattr(run, "encode_summary_figures", lambda *_: {})
    planted(("confounds",), 120, seed=0)[0].to_csv("people.csv")

    def run_text(text=None):
        if text is not None:
            Path("study.toml").write_text(text)
        return run.run_study(load_study(Path("study.toml")), Path("out"), n_jobs=1)[0]

    return run_text


def assert_identical(actual, expected):
    """Compare results recursively, with their types, labels and dtypes."""
    if isinstance(expected, Views | library.LinearModel):
        assert repr(actual) == repr(expected)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected, check_exact=True)
    elif isinstance(expected, np.ndarray | pd.Index):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif is_dataclass(expected):
        assert type(actual) is type(expected)
        for field in fields(expected):
            assert_identical(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_identical(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_equal(actual, expected)


def check_loaded_analysis(expected, monkeypatch):
    """Load out/ while resampling raises, and compare the results with the run's."""
    with monkeypatch.context() as patch:
        patch.setattr("covary.execution.executor.open_checkpoint", None)  # in run_resamples
        patch.setattr("numpy.random.PCG64", None)  # the source of every resample
        actual = load_analysis("out")
    assert_identical(actual, expected)
    for name, table in run._build_tables(actual).items():
        assert encode_csv(table) == Path(f"out/{name}.csv").read_bytes(), name
    for name, content in run._encode_map_files(actual).items():
        assert content == Path("out", name).read_bytes(), name
    return actual


def read_manifest():
    with zipfile.ZipFile("out/analysis.zip") as archive:
        return json.loads(archive.read("analysis.json"))


def assert_equal_reports(actual, expected):
    assert render_analysis(actual, ReportMetadata()) == render_analysis(expected, ReportMetadata())


def test_loaded_analysis_gives_the_same_tables_and_report(run_study, monkeypatch):
    expected = run_study(QUICK_STUDY)
    assert_equal_reports(check_loaded_analysis(expected, monkeypatch), expected)


def test_optional_analyses_are_restored(run_study, monkeypatch):
    expected = run_study(STUDY + OPTIONAL_ANALYSES)
    actual = check_loaded_analysis(expected, monkeypatch)
    assert None not in (actual.sites, actual.outcomes, actual.group_comparison, actual.published)


def test_loaded_images_give_the_same_maps(run_study, scans, monkeypatch):
    views = 'views.flow = { files = "scans/*.nii.gz", mask = "mask.nii.gz" }\n'
    views += 'views.test = { files = "people.csv", columns = "iq", atlas = "mask.nii.gz", '
    views += 'atlas_names = "names.csv" }\n'
    Path("names.csv").write_text("index,name\n1,iq\n")
    expected = run_study(f'{views}model.method = "pls"\n[inference]\n{COUNTS}')
    actual = check_loaded_analysis(expected, monkeypatch)
    assert_identical(actual.atlases["test"].assignment, expected.atlases["test"].assignment)
    assert actual.feature_test.spaces["flow"] is actual.data.spaces["flow"]
    shutil.copy("scans/sub-00.nii.gz", "copy.nii.gz")
    Path("scans/sub-00.nii.gz").unlink()
    with pytest.raises(InputError, match=r"missing: 'scans/sub-00\.nii\.gz'"):
        load_analysis("out")


@pytest.mark.parametrize("subject_data", [False, True])
def test_values_of_subjects_are_stored_only_on_request(run_study, subject_data):
    setting = f"subject_data = {str(subject_data).lower()}\nprepare.distribution = 'rank'\n"
    text = QUICK_STUDY.replace(
        'confounds = { files = "people.csv", columns = ["age", "site"] }', ""
    )
    expected = run_study(setting + text)
    content = Path("out/analysis.zip").read_bytes()
    assert not any(subject.encode() in content for subject in expected.data.index)
    is_stored = [value.tobytes() in content for value in expected.data.arrays["brain"].ravel()]
    assert set(is_stored) == {subject_data}
    assert len(read_manifest()["subject_data"]) == (3 if subject_data else 1)
    assert_identical(load_analysis("out").scores, expected.scores)


def test_held_out_scores_are_limited_to_the_modes_in_the_score_table(run_study):
    data = library.simulate(150, (12, 12), correlations=[0.8], random_state=0).data
    for view in data.names:
        data[view].rename_axis("id").to_csv(f"{view}.csv")
    views = "".join(f'views.{view}.files = "{view}.csv"\n' for view in data.names)
    expected, actual = (
        run_study(views + QUICK_STUDY[QUICK_STUDY.index("[inference]") :]),
        load_analysis("out"),
    )
    assert [table.shape[1] for table in actual.held_out.values()] == [10, 10]
    assert_identical(actual.scores, expected.scores)
    with pytest.raises(InputError, match="held-out scores of 10 modes"):
        library.plot.scores(actual, mode=11)


def test_moved_changed_and_edited_inputs(run_study, monkeypatch):
    expected = run_study(QUICK_STUDY)
    monkeypatch.chdir("out")  # the paths do not depend on the working directory
    assert_identical(load_analysis(".").modes, expected.modes)
    monkeypatch.chdir("..")

    Path("people.csv").rename("moved.csv")
    with pytest.raises(InputError, match=r"missing: 'people\.csv'.*study_file"):
        load_analysis("out")
    Path("new.toml").write_text(text := STUDY.replace("people.csv", "moved.csv"))
    assert_identical(load_analysis("out", "new.toml").modes, expected.modes)

    for old, new, message in [
        ('"brain_*"', '"eeg_*"', r"had views of the shapes .*\[120, 6\].* now gives"),
        ('"behavior_*"', '"eeg_*"', "scores of the analysis differ from those of the run"),
    ]:
        Path("edited.toml").write_text(text.replace(old, new))
        with pytest.raises(InputError, match=message):
            load_analysis("out", "edited.toml")

    Path("moved.csv").write_text(Path("moved.csv").read_text().replace("patient", "case"))
    with pytest.raises(InputError, match=r"changed or added after the run.*'moved\.csv'"):
        load_analysis("out", "new.toml")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "has no run.json"),
        ("{", "run.json is damaged"),
        ('{"command": "curve", "covary_outputs": {}}', "results of `covary curve`"),
        ('{"input_sha256": {}, "covary_outputs": {"modes.csv": ""}}', "earlier releases.*again"),
    ],
)
def test_directory_without_stored_results(tmp_path, record, message):
    if record is not None:
        (tmp_path / "run.json").write_text(record)
    with pytest.raises(InputError, match=message):
        load_analysis(tmp_path)


def test_file_from_a_newer_release_or_with_other_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "analysis1", "out")
    path, file_format = Path("out/analysis.zip"), analysis_file.ANALYSIS_FORMAT
    payload, _ = container.read_archive(file_format, path)
    text = json.dumps(payload.tree)
    for version, old, new, message in [
        (2, "", "", "format version 2, from a newer release"),
        (1, '"HoldoutResult"', '"Study"', "'Study', which this version of covary lacks"),
        (1, '"n_forced"', '"new_field"', "HoldoutResult has 'new_field'.*upgrade"),
    ]:
        edited = payload._replace(tree=json.loads(text.replace(old, new)))
        path.write_bytes(container.pack_archive(file_format._replace(version=version), edited, []))
        with pytest.raises(InputError, match=message):
            load_analysis("out")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="is damaged, or is not an analysis file"):
        load_analysis("out")


def test_size_limit_does_not_discard_the_run(run_study, monkeypatch):
    monkeypatch.setattr(container, "_MAX_TOTAL_BYTES", 18_000)  # the model file is below it
    with pytest.warns(library.CovaryWarning, match="not written.*over the limit"):
        run_study(QUICK_STUDY)
    assert Path("out/modes.csv").exists()
    assert not Path("out/analysis.zip").exists()


def test_committed_directory_of_format_1_opens():
    """Its tables were written by the same run. The files in fixtures/analysis1 never change."""
    actual = load_analysis(directory := FIXTURES / "analysis1")
    tables = {"modes": actual.modes.merge(actual.sites.pooled), "sensitivity": actual.side_by_side}
    for name, table in (tables | {"outcomes": actual.outcomes.to_frame()}).items():
        expected = pd.read_csv(directory / f"{name}.csv")
        pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False)


def test_tables_keep_their_dtypes(xy):
    data, arrays = Views(dict(zip("xy", xy, strict=True))), []
    table = pd.DataFrame(
        {
            "text": ["a", None],
            "level": pd.Categorical(["b", None], ["c", "b"], ordered=True),
            "count": pd.array([1, None], "Int64"),
            "label": pd.array([("a", 1), 2], object),
            "flag": [True, False],
        }
    )
    expected = [table, table[:0], table["level"]]
    tree = encode_value(expected, arrays, decompose_extra=lambda x: decompose_result(data, x))
    actual = decode_value(json.loads(json.dumps(tree)), arrays, get_result_builders(data))
    assert_identical(actual, expected)


@pytest.mark.simulation
@pytest.mark.parametrize("complications", [(), COMPLICATIONS], ids=["plain", "complicated"])
@pytest.mark.parametrize("name", [n for n, c in (CASES | CELL_CASES).items() if len(c.views) > 1])
def test_every_estimator_is_restored(name, complications, run_study):
    complications = complications[:1] if name in CELL_CASES else complications
    Setup(name, complications).write_study(planted(complications, 120, 0)[0], "study.toml")
    expected, actual = run_study(), load_analysis("out")
    assert_identical(actual, expected)
    for stem, table in run._build_tables(actual).items():
        assert encode_csv(table) == Path(f"out/{stem}.csv").read_bytes(), stem
    if not complications:
        assert_equal_reports(actual, expected)
