"""Tables, figures and messages state what was computed, and commands check where they write."""

import errno
import io
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import covary as library
from covary import CCA, PLS, MultisetCCA, Prepare, SparseCCA, Views, analyze, plot
from covary.cli import main
from covary.core.formatting import format_p, format_p_columns
from covary.core.results import compute_minimum_p

QUICK_OPTIONS = {"n_permutations": 39, "n_splits": 5, "n_bootstraps": 0, "n_split_halves": 0}
QUICK_OPTIONS |= {"n_feature_splits": 0, "random_state": 0, "n_jobs": 1}


@pytest.fixture
def frames(rng):
    factor = rng.normal(size=(120, 1))
    return [
        pd.DataFrame(factor + rng.normal(size=(120, 3)), columns=list(names))
        for names in ("abc", "def", "ghi")
    ]


def get_title_value(ax):
    return float(ax.get_title("left").split("= ")[1].replace("−", "-"))


@pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
def test_filtered_and_constant_features_have_no_results(frames):
    x, y, _ = frames
    x = x.assign(incomplete=np.exp(3 * x["a"]).where(x.index < 30), constant=2.5)
    model = PLS(1, prepare=Prepare(missing="impute", max_missing=0.5))
    options = QUICK_OPTIONS | {"n_bootstraps": 5, "n_feature_splits": 1}
    analysis = analyze(model, Views({"x": x, "y": y}), **options)
    features, dropped = analysis.features.set_index("feature"), ["incomplete", "constant"]
    assert features["verdict"].tolist() == ["replicable"] * 3 + ["dropped"] * 2 + ["replicable"] * 3
    assert features.loc[dropped].filter(regex="loading|^p$|weight_").isna().all(axis=None)
    for result, column in ((analysis.bootstrap, "low"), (analysis.feature_test, "p")):
        table = result.to_frame()
        assert set(table["feature"][table[column].isna()]) == set(dropped)
    ax = plot.loadings(analysis, "x", ax=Figure().subplots())
    assert {label.get_text() for label in ax.get_yticklabels()} == set("abc")
    assert all(check.passed for check in analysis.checks)


def test_feature_without_a_sparse_weight_is_not_dropped(frames):
    data = Views(dict(zip("xy", frames, strict=False)))
    features = analyze(SparseCCA(1, l1_bound=0.6), data, **QUICK_OPTIONS).features
    assert (features["weight"] == 0).any()
    assert "dropped" not in set(features["verdict"])


def test_sensitivity_signs_and_intervals_follow_the_main_analysis(frames):
    """Negating both views gives the same relation, and negating one view the opposite."""
    x, y, _ = frames
    x["a"] = -x["b"] - x["c"] + 0.3 * x["a"]
    sensitivity = {
        "without a": (PLS(1), Views({"x": x[["b", "c"]], "y": y})),
        "both negated": (PLS(1), Views({"x": -x, "y": -y})),
        "one negated": (PLS(1), Views({"x": x, "y": -y})),
    }
    options = QUICK_OPTIONS | {"n_bootstraps": 10}
    analysis = analyze(PLS(1), Views({"x": x, "y": y}), sensitivity=sensitivity, **options)
    agreement = analysis.side_by_side.set_index("analysis").filter(like="agreement")
    assert (agreement.drop("one negated") > 0.98).all(axis=None)
    assert_allclose(np.sort(agreement.loc["one negated"]), [-1, 1])
    other, expected = analysis.sensitivity["without a"], analysis.features.iloc[1:]
    assert other.flipped_modes == (1,)
    for column in ("weight", "loading", "cross_loading", "loading_low", "loading_ratio"):
        assert np.sign(other.features[column]).tolist() == np.sign(expected[column]).tolist()
    assert other.features.eval("loading_low <= loading <= loading_high").all()
    for column in ("y_mode1", "y_mode1_holdout"):
        assert other.scores[column].corr(analysis.scores[column]) > 0.9


def test_methods_that_find_opposite_relations_do_not_agree(rng):
    """One feature has a large variance and a weak negative link; the other a strong positive."""
    first, second, noise = rng.normal(size=(3, 600))
    x = np.column_stack([100 * first, second + 0.6 * first])
    y = (second - 0.25 * first + 0.3 * noise)[:, None]
    unscaled = PLS(1, prepare=Prepare(scale=False))
    result = library.compare(
        CCA(1), unscaled, Views({"x": x, "y": y}), n_resamples=5, random_state=0
    )
    models = [model.fit(x, y) for model in (CCA(1), unscaled)]
    a, b = (m.loadings_["X"][1] * m.loadings_["Y"][1].iloc[0] for m in models)
    expected = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert expected < 0
    assert result.congruence["x"].iloc[0, 0] == pytest.approx(expected)
    assert result.to_frame()["agreement_x"][0] < 0


def test_titles_have_the_correlation_of_the_points(frames, rng):
    data = Views(dict(zip("xyz", frames, strict=True)))
    analysis = analyze(MultisetCCA(1), data[:60], **QUICK_OPTIONS)
    replication = library.replicate(analysis.model, data[60:], n_resamples=19, random_state=0)
    age = rng.normal(size=120)
    scans = Views({"x": frames[0] + 20}, labels=frames[1]["d"] + age, confounds=age)
    markers = [library.UnivariateMarker(scaling=None)]
    comparison = library.compare_markers(scans, markers=markers, n_resamples=1, random_state=0)
    for ax in (
        plot.scores(analysis, ax=Figure().subplots()),
        plot.new_scores(replication, ax=Figure().subplots()),
        plot.marker_scores(comparison, comparison.simulations["marker"][0], ax=Figure().subplots()),
    ):
        expected = np.corrcoef(ax.lines[0].get_xydata().T)[0, 1]
        assert get_title_value(ax) == pytest.approx(expected, abs=0.0051)


def test_a_bound_is_never_below_the_smallest_p(rng):
    for count in [19, 199, 299, 10_000, *rng.integers(1, 10**6, 200)]:
        minimum_p = compute_minimum_p(count)
        relation, number = format_p(minimum_p, minimum_p).split()
        assert relation == "≤"
        assert 1 - 1e-6 <= float(number) * (count + 1) < 1.1
        assert "≤" not in format_p(2 * minimum_p, minimum_p)


def test_a_corrected_p_is_a_bound_where_its_uncorrected_p_is():
    table = pd.DataFrame({"p": [0.0125, 0.1, np.nan], "p_uncorrected": [0.01, 0.02, np.nan]})
    assert format_p_columns(table, 0.01)["p"].tolist() == ["≤ 0.013", "0.10", "–"]


def test_smallest_p_is_a_bound_in_a_terminal_without_unicode(tables, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    options = ["--permutations=39", "--splits=5", "--bootstraps=0", "--split-halves=0"]
    main(["analyze", "brain.csv", "people.tsv:iq,memory_*", "--components=1", *options])
    assert "<= 0.025" in stream.buffer.getvalue().decode()
    report = Path("results/report.html").read_text(encoding="utf-8")
    assert report.count("p ≤ 0.025") == 2  # in the verdict and in the methods
    assert "<td>≤ 0.025</td>" in report
    assert "p ≤ 0.025" in Path("results/figures/null_1.svg").read_text(encoding="utf-8")


def test_split_half_caution_appears_only_without_a_p_value(frames, tmp_path):
    options = QUICK_OPTIONS | {"n_split_halves": 2, "n_half_permutations": 0}
    analysis = analyze(CCA(1), Views({"x": frames[0], "y": frames[1]}), **options)
    report = analysis.save_report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "not evidence without a p-value" in report
    assert "change order between halves" not in report
    assert re.search(r"<=0\.025 +replicable", repr(analysis))


@pytest.mark.parametrize("columns", [range(3), pd.MultiIndex.from_product([["left"], [1, 2, 3]])])
def test_tables_with_mixed_labels_write_to_parquet(frames, columns, tmp_path):
    index = pd.MultiIndex.from_product(
        [[f"s{n}" for n in range(60)], [1, 2]], names=["subject", "visit"]
    )
    views = {
        "x": frames[0].set_axis(index),
        "y": frames[1].set_axis(index).set_axis(columns, axis=1),
    }
    data, options = Views(views), QUICK_OPTIONS | {"n_bootstraps": 3, "n_feature_splits": 1}
    analysis = analyze(CCA(1), data[:100], excluded=data[100:], **options)
    curve = library.sample_size_curve(CCA(1), data, sizes=[30], n_resamples=2, random_state=0)
    results = (analysis, analysis.bootstrap, analysis.feature_test, curve)
    tables = [result.to_frame() for result in results]
    for table in (*tables, analysis.features, analysis.scores, analysis.exclusions, curve.loadings):
        table.to_parquet(tmp_path / "table.parquet")
        assert pd.read_parquet(tmp_path / "table.parquet").shape == table.shape


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "analyze brain.csv people.tsv:iq",
        "run study.toml",
        "curve study.toml",
        "marker study.toml",
        "apply model.covary study.toml",
        "plan --correlation 0.3 --features 5,5",
        "activation bold.nii.gz",
        "denoise brain.csv",
    ],
)
def test_read_only_output_directory_is_an_error(covary, tables, monkeypatch, command):
    """The file system is a mock, because root can write to any directory."""

    def fail_to_create(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", path)

    Path("study.toml").write_text('views.a.files = "brain.csv"\nviews.b.files = "people.tsv"')
    monkeypatch.setattr("os.mkdir", fail_to_create)
    output = covary(*command.split(), "--out", "archive/new", status=2)
    assert "archive/new is not writable: Read-only file system" in output


def test_headline_is_conditional_until_cohorts_are_declared_independent(covary, tables, rng):
    factor = rng.normal(size=(80, 1))
    names = [f"{view}{number}" for view in "xy" for number in range(8)]
    table = pd.DataFrame(factor + 1.5 * rng.normal(size=(80, 16)), tables[0].index[:80], names)
    model = CCA(1).fit(Views({view: table[:40].filter(like=view) for view in "xy"}))
    library.save(model, "model.covary", row_digests=False)
    table[40:].to_csv("new.csv")
    sections = (f'views.{view} = {{ files = "new.csv", columns = "{view}*" }}' for view in "xy")
    Path("study.toml").write_text("\n".join(sections))
    command = ("apply", "model.covary", "study.toml", "--permutations", 199)
    assert "Mode 1 is replicated if the cohorts share no subjects." in covary(*command)
    assert "Mode 1 is replicated." in covary(*command, "--independent")
    Path("study.toml").write_text("inference.independent = true\n" + Path("study.toml").read_text())
    assert "Mode 1 is replicated." in covary(*command)
