"""No report contains a subject's id or values."""

import html
import re
from base64 import b64decode
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from covary import CCA, KernelCCA, Prepare, Views, analyze
from covary.core.formatting import format_list
from covary.data.connections import ConnectionGraph
from covary.plot.markers import draw_scores_by_label
from covary.plot.modes import draw_score_pairs
from covary.report.figures import render_svg, use_report_style
from covary.report.privacy import WITHHELD, Redactor

QUICK_OPTIONS = {"n_permutations": 39, "n_splits": 3, "n_bootstraps": 0, "n_split_halves": 0}
QUICK_OPTIONS |= {"n_feature_splits": 0, "random_state": 0, "n_jobs": 1}


def read_report(path):
    """Return the text of a report, followed by the labels of its figures."""
    markup = Path(path).read_text(encoding="utf-8")
    figures = [b64decode(code).decode() for code in re.findall('base64,([^"]+)', markup)]
    visible = re.sub(r"<style.*?</style>|<[^>]*>", " ", markup + "".join(figures), flags=re.DOTALL)
    return " ".join(html.unescape(visible).split())


def make_views(ids, **options):
    tables = {view: pd.DataFrame(0.0, ids, [f"{view}_a", f"{view}_b"]) for view in ("x", "y")}
    return Views(tables, check_codes=False, **options)


@pytest.mark.parametrize(
    "template", ["{:03d}", "5{:04d}", "NDAR_INV{}XK", "011_S_{:04d}", "O'Brien {}", "Zoë-{}"]
)
def test_listed_ids_are_withheld_and_features_are_not(template, rng):
    ids = pd.Index([template.format(number) for number in range(10, 40)])
    redactor = Redactor([make_views(ids)])
    for count in rng.integers(1, 9, 5):
        names = format_list(rng.choice(ids, count, replace=False))
        for redact in (redactor.redact_text, redactor.redact_note):
            assert redact(f"'x_a' is high in {names}.") == f"'x_a' is high in {WITHHELD}."
            assert redact(f"Dropped 9 scans ({names}).") == "Dropped 9 scans."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Without 50012 and fam3.", "Without # and #."),
        ("conn_50012_aal.txt has 12 rows", "conn_#_aal.txt has 12 rows"),
        ("The header of jones_T1w.nii.gz is odd.", "The header of # is odd."),
        ("Not kept in /home/jane/results: full.", "Not kept in #: full."),
        ("the 30 files like a_7.txt: 30 scans", "the 30 files: 30 scans"),
        ("ids such as 'unknown' in 'ID'", "ids in 'ID'"),
        ("No class at site = Oslo or site = Bergen.", "No class at # or site = Bergen."),
        (
            "The value 213 was read as 21 in 1 cell of 'age'.",
            "The value # was replaced in 1 cell of 'age'.",
        ),
        ("The views' r is 0.50012 in mg/dl, for sub-cortical *.nii.gz.", None),
        ("See https://example.org/a/b.html for the subjects' 'real' ages.", None),
    ],
)
def test_redaction_of_unquoted_names(text, expected):
    ids = pd.Index(range(50_001, 50_031)).astype(str)
    sites = pd.DataFrame({"site": ["Oslo"] + ["Bergen"] * 29}, ids)
    data = make_views(ids, confounds=sites, groups=[f"fam{row // 2}" for row in range(30)])
    assert Redactor([data]).redact_text(text) == (expected or text).replace("#", WITHHELD)


def test_note_withholds_names_that_the_data_do_not_contain():
    redactor = Redactor([make_views(pd.Index(list("abcdef")))])
    assert redactor.redact_note("Skipped 'smith' in 'x'.") == f"Skipped {WITHHELD} in 'x'."
    assert redactor.redact_note("Set scheme to 'flip'.") == "Set scheme to 'flip'."


def test_subjects_of_a_multiindex_are_withheld_but_not_its_visits():
    index = pd.MultiIndex.from_product([[f"P{n}" for n in range(25)], ["m06", "m12"]])
    redactor = Redactor([make_views(index)])
    assert redactor.redact_text("P7 lacks m12") == f"{WITHHELD} lacks m12"


@pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
def test_analysis_report_omits_ids_in_notes_checks_levels_and_figures(tmp_path, rng):
    ids = pd.Index([f"PT{number:03d}" for number in range(60)])
    factor = rng.normal(size=(60, 1))
    x, y = (pd.DataFrame(factor + rng.normal(size=(60, 3)), ids) for _ in range(2))
    x.iloc[3], x.iloc[9], y.iloc[9] = np.nan, 30, 30
    y["dose"] = np.where(ids == "PT020", 60 * 41.73, 0)
    sites = pd.DataFrame({"site": ["Tromso"] + ["Bergen"] * 29 + ["Oslo"] * 30}, ids)
    data = Views({"x": x, "y": y}, confounds=sites, check_codes=False)
    model = CCA(1, prepare=Prepare(missing="impute"))
    sensitivity = {"Without PT009": (model, data[ids != "PT009"])}
    analysis = analyze(
        model, data, leave_out="site", sensitivity=sensitivity, excluded=data[40:], **QUICK_OPTIONS
    )
    assert np.isclose(analysis.exclusions["mean_included"], 41.73).any()
    full_text = " ".join([*analysis.notes, *(check.finding for check in analysis.checks)])
    assert all(name in full_text for name in ("PT003", "PT009", "Tromso"))
    text = read_report(analysis.save_report(tmp_path / "report.html"))
    assert re.findall(r"PT\d+|Tromso|41\.73", text) == []
    for phrase in ("no value at all for 1 subject,", "without 1 subject.", "Bergen (29)"):
        assert phrase in text


def test_precomputed_kernel_has_no_figure_of_its_subjects(tmp_path, rng):
    ids, x = pd.Index([str(number) for number in range(700, 740)]), rng.normal(size=(40, 2))
    y = pd.DataFrame(x + 0.1 * rng.normal(size=(40, 2)), ids)
    data = Views({"x": pd.DataFrame(x @ x.T, ids, ids), "y": y})
    analysis = analyze(KernelCCA(kernel={"x": "precomputed"}), data, **QUICK_OPTIONS)
    assert analysis.n_significant == 1
    text = read_report(analysis.save_report(tmp_path / "report.html"))
    assert set(text.split()).isdisjoint(ids)


@pytest.mark.parametrize("classes", [None, [0.0, 1.0]])
def test_binned_figures_do_not_depend_on_single_values(classes, rng):
    """Three subjects in one cell move, while the mean and the SD stay the same."""
    values = rng.normal(size=60)
    labels = pd.Series(np.arange(60) // 30 * 1.0, name="label")

    def draw_figures(offsets, binned):
        scores = pd.Series(np.concatenate([6 + np.array(offsets) / 100, values[3:]]))
        with use_report_style():
            return [
                render_svg(
                    lambda ax: draw_scores_by_label(scores, labels, classes, 1.0, "", ax, binned),
                    3,
                    3,
                ),
                render_svg(
                    lambda ax: draw_score_pairs(
                        {"x": scores, "y": labels},
                        ConnectionGraph.from_connections("xy"),
                        "",
                        ax,
                        binned,
                    ),
                    3,
                    3,
                ),
            ]

    def list_coordinates(offsets, binned):
        return re.findall(rb' (?:d|x|y)="[^"]*"', b"".join(draw_figures(offsets, binned)))

    assert list_coordinates([1, 5, 6], True) == list_coordinates([2, 3, 7], True)
    if classes is None:
        assert list_coordinates([1, 5, 6], False) != list_coordinates([2, 3, 7], False)


def test_binned_scores_count_every_subject(rng):
    scores = {"x": rng.standard_cauchy(200), "y": rng.standard_cauchy(200)}
    ax = draw_score_pairs(
        scores, ConnectionGraph.from_connections("xy"), "", Figure().subplots(), binned=True
    )
    assert ax.collections[0].get_array().sum() == 200


def test_reports_of_markers_omit_ids_and_single_results(covary, scans):
    Path("scans/sub-05.nii.gz").unlink()
    with Path("marker.toml").open("a") as study:
        study.write("marker = { permutations = 9, bootstraps = 0 }")
    covary("marker", "marker.toml", "--simulations", 1)
    assert "sub-05" in Path("marker/excluded.csv").read_text()
    assert "above the threshold" in covary("apply", "marker/model.covary", "scans/sub-07.nii.gz")
    assert "sub-" not in read_report("marker/report.html")
    text = read_report("replication/report.html")
    assert "Scored 1 scan." in text
    assert re.findall("sub-|above the threshold", text) == []


def test_report_of_a_recording_omits_its_name_and_traces(covary, eeg):
    Path("eeg.csv").rename("Jane Doe.csv")
    covary("denoise", "Jane Doe.csv", "--sfreq", 250, "--channels", "c*")
    assert "Jane" not in read_report("denoised/report.html")
    assert Path("denoised/report.html").read_text(encoding="utf-8").count("<img") == 2
    assert Path("denoised/figures/before_after.svg").exists()
