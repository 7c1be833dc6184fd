"""The summary figure shows the analysis's numbers, at a journal's sizes, with editable text."""

import os
import re
from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from combinations import CASES, CELL_CASES, Setup, planted
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from numpy.testing import assert_allclose

import covary
from covary import CCA, InputError, Views, analyze, plot
from covary.execution.local.background import BackgroundProcess
from covary.plot.journal.export import use_journal_style
from covary.plot.style import BLUE, GREY, INK, ORANGE
from covary.report.journal_figures import encode_summary_figures

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")

OPTIONS = {"n_permutations": 39, "n_splits": 4, "n_bootstraps": 10, "n_split_halves": 0}
OPTIONS |= {"n_feature_permutations": 39, "univariate": False, "random_state": 0, "n_jobs": 1}
LABELS = ["$x$", "<b>a & b", "Größe Ж 脳", "a name that is much longer than thirty-six characters"]
# Machado, Oliveira and Fernandes (2009), at severity 1, for linear RGB.
DEFICIENCY_MATRICES = {
    "protanopia": [[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.052]],
    "deuteranopia": [[0.3673, 0.8606, -0.228], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]],
    "tritanopia": [[1.2555, -0.0767, -0.1788], [-0.0784, 0.9308, 0.1476], [0.0047, 0.6914, 0.3039]],
}


@pytest.fixture(scope="module")
def analysis():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(150, 1))
    x = pd.DataFrame(factor * [2, -1, 0.7, 0] + rng.normal(size=(150, 4)), columns=LABELS)
    y = pd.DataFrame(factor + rng.normal(size=(150, 2)), columns=["iq", "rare"])
    y["rare"] = pd.Categorical(["Rarity"] * 2 + ["common"] * 148)
    variables = {"iq": "Full-scale IQ", "y": "Tests & $"}
    return analyze(CCA(2), Views({"x": x, "y": y}, variables=variables), **OPTIONS)


def check_text_layout(figure):
    """Check that all text has 5 to 8 points, lies inside the figure, and overlaps no other."""
    drawn_texts = []
    for text in figure.findobj(Text):
        text.draw = lambda renderer, text=text: (
            drawn_texts.append(text) if text.get_visible() and text.get_text() else None,
            Text.draw(text, renderer),
        )
    with use_journal_style():
        figure.set_dpi(150)
        FigureCanvasAgg(figure).draw()
        boxes = [(text.get_text(), text.get_window_extent()) for text in drawn_texts]
    assert {5 <= text.get_fontsize() <= 8 for text in drawn_texts} == {True}
    for label, box in boxes:
        assert all(figure.bbox.padded(1).contains(*corner) for corner in box.corners()), label
    upright = [
        pair for pair, x in zip(boxes, drawn_texts, strict=True) if not x.get_rotation() % 90
    ]
    for (first, first_box), (second, second_box) in combinations(upright, 2):
        assert not first_box.padded(-1).overlaps(second_box.padded(-1)), (first, second)


@pytest.mark.parametrize(("width", "expected_width"), [("single", 89), ("double", 183)])
def test_panels_show_the_results_at_the_column_width(analysis, width, expected_width):
    figure = plot.mode_summary(analysis, width=width)
    assert_allclose(figure.get_figwidth() * 25.4, expected_width)
    assert [text.get_text() for text in figure.texts if text.get_weight() == "bold"] == [*"abcde"]
    scores, null, correlations, loadings, _ = figure.axes
    assert_allclose(scores.lines[0].get_xydata().T, [x[1] for x in analysis.held_out.values()])
    assert null.lines[0].get_xdata()[0] == analysis.permutation.observed[0]
    actual = [line.get_xdata()[0] for line in correlations.lines if line.get_marker() != "None"]
    assert_allclose(actual, analysis.modes.loc[0, ["r_holdout", "r", "r_noise"]].astype(float))
    expected = analysis.features.query("view == 'x' and mode == 1")
    expected = expected.sort_values("loading", key=abs, ascending=False)
    assert_allclose([bar.get_width() for bar in loadings.patches], expected["loading"])
    is_dark = [bar.get_facecolor()[3] == 1 for bar in loadings.patches]
    assert is_dark == (expected["p"] < 0.05).tolist() == [True, True, True, False]
    intervals = np.array(loadings.collections[0].get_segments())[:, :, 0]
    assert_allclose(intervals, expected[["loading_low", "loading_high"]])
    assert_allclose(np.clip(intervals, *loadings.get_xlim()), intervals)
    check_text_layout(figure)


def test_files_of_a_run_have_editable_text(analysis):
    files = encode_summary_figures(analysis, [1])
    assert list(files) == ["figures/summary_1.svg", "figures/summary_1.pdf"]
    svg, pdf = files.values()
    texts = [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]
    assert {*LABELS[:3], "Full-scale IQ", "Tests & $", "Tests & $ score (SD)"} <= set(texts)
    assert "[withheld]" in texts
    assert b"Rarity" not in svg
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    width = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1])
    assert_allclose(width * 25.4 / 72, 183)


def test_a_second_process_encodes_the_same_files(analysis, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)

    def encode_with_pid():
        return encode_summary_figures(analysis, [1]), os.getpid()

    with BackgroundProcess(["this"], 2) as process:  # importing this module prints text
        get_result = process.submit_task(encode_with_pid)
        assert process._is_ready.wait(60)
        expected, (actual, pid) = encode_summary_figures(analysis, [1]), get_result()
    assert pid != os.getpid()
    assert actual == expected


def test_mode_that_is_not_significant_has_loadings_only_on_request(analysis):
    assert analysis.modes["verdict"][1] == "not significant"
    assert len(plot.mode_summary(analysis, 2).axes) == 3
    figure = plot.mode_summary(replace(analysis, feature_test=None), 2, views=["x"], top=2)
    assert len(figure.axes[3].patches) == 2
    assert any("No feature test" in text.get_text() for text in figure.texts)


def test_invalid_arguments(analysis, tmp_path):
    for arguments in ({"mode": 3}, {"width": 89}, {"views": "x"}, {"views": ["z"]}, {"top": 0}):
        with pytest.raises(InputError, match=next(iter(arguments))):
            plot.mode_summary(analysis, **arguments)
    with pytest.raises(InputError, match=r"\.pdf"):
        plot.save_figure(None, tmp_path / "figure.jpg")


def simulate_lab(color, opacity, matrix):
    """Return the CIELAB coordinates of `color` on white, as seen through `matrix`."""
    rgb = opacity * np.array(to_rgb(color)) + 1 - opacity
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    to_xyz = np.array(
        [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
    )
    xyz = to_xyz @ np.clip(matrix @ linear, 0, 1) / to_xyz.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("deficiency", DEFICIENCY_MATRICES)
def test_colors_stay_distinct_for_colour_blind_readers(deficiency):
    def compute_min_distance(colors):
        matrix = np.array(DEFICIENCY_MATRICES[deficiency])
        points = [simulate_lab(*color, matrix) for color in colors]
        return min(np.linalg.norm(first - second) for first, second in combinations(points, 2))

    assert compute_min_distance([(color, 1) for color in (BLUE, ORANGE, INK, GREY)]) > 30
    assert compute_min_distance([(BLUE, 1), (ORANGE, 1), (BLUE, 0.3), (ORANGE, 0.3)]) > 20
    if deficiency == "deuteranopia":  # the simulation does detect a red and a green that merge
        assert compute_min_distance([("tab:red", 1), ("tab:green", 1)]) < 15


@pytest.mark.simulation
@pytest.mark.parametrize("name", [n for n, c in (CASES | CELL_CASES).items() if len(c.views) > 1])
def test_every_estimator_has_a_legible_summary(name):
    setup = Setup(name, ())
    analysis = covary.analyze(setup.model(), setup.data(planted((), 120, 0)[0]), **OPTIONS)
    for mode, width in ((1, "double"), (1, "single"), (analysis.model.n_components_, "double")):
        figure = plot.mode_summary(analysis, mode, width=width)
        assert figure.get_figheight() * 25.4 <= 247
        check_text_layout(figure)
