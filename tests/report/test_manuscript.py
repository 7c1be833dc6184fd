"""methods.md and references.bib: citations, escaping, and results that follow the verdicts."""

import codecs
import html
import re
from dataclasses import replace
from pathlib import Path

import latexcodec  # noqa: F401 (it registers the "ulatex" codec)
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from pybtex.database import parse_string

import covary
from covary import CCA, PLS, Prepare, Views, analyze, simulate
from covary.core.citations.bibliography import find_references, format_citation, load_references
from covary.io.subjects.exclusions import ExclusionReason
from covary.report.feature_tests import _summarize_clusters
from covary.report.manuscript.document import Manuscript, escape_markdown
from covary.report.manuscript.provenance import describe_exclusions
from covary.report.manuscript.results import format_results
from covary.report.page import ReportMetadata, render_template
from covary.report.text.citations import describe_null
from covary.report.text.methods import format_methods
from covary.study.loading.reader import read_study
from covary.study.schema import Study, load_study
from covary.workflows import run

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")

OPTIONS = {"n_permutations": 39, "n_splits": 4, "n_bootstraps": 0, "n_split_halves": 0}
OPTIONS |= {"n_feature_splits": 0, "univariate": False, "random_state": 0, "n_jobs": 1}
FEATURE_OPTIONS = OPTIONS | {"n_feature_splits": 3, "n_feature_permutations": 99}
LIBRARY_KEYS = {"harris2020", "virtanen2020", "mckinney2010", "pedregosa2011", "hunter2007"}
MARKUP_NAME = "*a* _b_ <b>[c](d) `e` &amp; $f$"
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def list_cited_keys(text):
    return {work.key for work in find_references(text)}


def build_planted_views(subject_count=120):
    """Return two tables in which only the first column of each carries a shared factor."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, subject_count, 3))
    x[:, 0] += 2 * y[:, 0]
    return {
        "brain": pd.DataFrame(x, columns=[MARKUP_NAME, "noise_1", "noise_2"]),
        "tests": pd.DataFrame(y, columns=["memory", "noise_3", "noise_4"]),
    }


@pytest.fixture(scope="module")
def analysis():
    data = Views(build_planted_views(), variables={"memory": "Word recall"})
    return analyze(CCA(2), data, **FEATURE_OPTIONS)


def set_verdict_inputs(analysis, p_values, held_out_signs=(1, 1, 1, 1)):
    correlations = np.abs(analysis.holdout.correlations) * np.array(held_out_signs)[:, None]
    return replace(
        analysis,
        permutation=replace(analysis.permutation, p_values=np.array(p_values)),
        holdout=replace(analysis.holdout, correlations=correlations),
    )


def test_pybtex_reads_every_field_of_every_reference():
    def decode_latex(text):
        return re.sub("[{}]", "", codecs.decode(text, "ulatex"))

    references = load_references()
    text = "\n".join(work.format_bibtex() for work in references.values())
    entries = parse_string(text, "bibtex").entries
    assert text.isascii() and list(entries) == list(references)
    for key, work in references.items():
        fields, authors = entries[key].fields, entries[key].persons.get("author", [])
        assert decode_latex(fields["title"]) == work.title
        assert (int(fields["year"]), fields.get("doi", "")) == (work.year, work.doi)
        assert [decode_latex(str(author)) for author in authors] == list(work.authors)
        assert key.endswith(str(work.year))


def test_each_citation_resolves_to_its_reference_only():
    for key in load_references():
        assert list_cited_keys(f"A method{format_citation(key, prefix='see')}.") == {key}


def test_the_source_and_the_bibliography_have_the_same_keys():
    source = "".join(p.read_text("utf-8") for p in Path(covary.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"""["']([a-z]+(?:19|20)\d\d)["']""", source)) == set(load_references())


def test_every_estimator_cites_its_method():
    classes = [getattr(covary, name) for name in dir(covary) if name.endswith(("CCA", "PLS"))]
    classes = [c for c in [*classes, covary.PLSRegression] if issubclass(c, covary.LinearModel)]
    assert len(classes) > 20
    assert [c for c in classes if "method_references" not in vars(c)] == []
    assert covary.Tuned(covary.SparseCCA()).format_method_citation().endswith("2009)")


def test_save_methods_replaces_only_unmodified_saved_files(analysis, tmp_path):
    methods, references = analysis.save_methods(tmp_path)
    renamed = analysis.with_variables({analysis.data.names[0]: "Renamed view"})
    renamed.save_methods(tmp_path)
    assert "Renamed view" in methods.read_text("utf-8")
    references.write_text("edited")
    with pytest.raises(covary.InputError, match=r"would overwrite 'references\.bib'"):
        analysis.save_methods(tmp_path)
    assert references.read_text() == "edited"
    assert "Renamed view" in methods.read_text("utf-8")


def test_saved_files_cite_exactly_the_methods_that_ran(analysis, tmp_path):
    paths = analysis.save_methods(tmp_path)
    markdown, bibtex = (path.read_text("utf-8") for path in paths)
    assert [path.name for path in paths] == ["methods.md", "references.bib"]
    assert (markdown, bibtex) == (analysis.format_methods(), analysis.format_references())
    entries = parse_string(bibtex, "bibtex").entries
    expected = {"hotelling1936", "winkler2020", "winkler2014", "phipson2010", "westfall1993"}
    assert set(entries) == expected | LIBRARY_KEYS
    text, reference_list = markdown.split("## References\n\n")
    citations = set(re.findall(r"([A-Z]\w+)(?: et al\.| and \w+)?, (\d{4})[;)]", text))
    assert citations == {
        (entry.persons["author"][0].last_names[0], entry.fields["year"])
        for entry in entries.values()
    }
    assert len(reference_list.split("\n\n")) == len(entries)
    assert f"NumPy {np.__version__} " in text and "against 39 resamples" in text


def test_optional_steps_add_their_citations():
    views = build_planted_views()
    data = Views(views, confounds=pd.DataFrame({"site": np.tile(["a", "b", "c"], 40)}))
    model = PLS(1, prepare=Prepare(distribution="inverse_normal", harmonize="site"))
    options = FEATURE_OPTIONS | {"correction": "fdr", "n_bootstraps": 5, "leave_out": "site"}
    result = analyze(model, data, sensitivity={"No ComBat": (PLS(1), data)}, **options)
    methods, sensitivity = format_methods(result).split("In the sensitivity analysis “No ComBat”")
    assert list_cited_keys(methods) == {
        *("mcintosh2004", "krishnan2011", "blom1958", "johnson2007", "fortin2018"),
        *("winkler2014", "phipson2010", "efron1979", "hartung2001", "benjamini1995"),
    }
    assert "We removed site" in sensitivity and "harmonized" not in sensitivity
    results = " ".join(format_results(result))
    assert f"pooled correlation of mode 1 was {result.sites.pooled['r_pooled'][0]:.2f}" in results
    assert "“No ComBat” (n = 120), mode 1 was replicable" in results


@pytest.mark.parametrize(
    ("description", "scheme", "expected"),
    [
        ("rotating", "spin", {"alexanderbloch2018"}),
        ("flipping", "variogram", set()),
        ("permuting subjects in whole groups", "permute", {"winkler2014", "winkler2015"}),
        ("flipping (in cosets of a Hadamard group)", "flip", {"winkler2014", "koning2024"}),
    ],
)
def test_null_schemes_cite_only_published_procedures(description, scheme, expected):
    text = describe_null(description, scheme)
    assert list_cited_keys(text) == expected and ") (" not in text


def test_replicable_mode_names_only_the_features_that_pass(analysis):
    row, text = analysis.modes.iloc[0], " ".join(format_results(analysis))
    assert analysis.modes["verdict"].tolist() == ["replicable", "not significant"]
    assert "Mode 1 was significant (corrected p ≤ 0.025) and met our criterion" in text
    assert f"held-out correlation was {row['r_holdout']:.2f}" in text
    assert f"biased upwards, was {row['r']:.2f}" in text
    assert "not an independent replication" in text and "Mode 2 was not significant" in text
    loading = analysis.model.loadings_["tests"][1].abs().max()
    assert f"Word recall ({loading:.2f})" in text and MARKUP_NAME in text
    assert "noise_" not in text and "memory" not in text


def test_significant_only_mode_is_not_said_to_hold(analysis):
    text = " ".join(format_results(set_verdict_inputs(analysis, [0.03, 0.5], (1, 1, 1, -1))))
    assert "but did not meet our criterion" in text and "positive in 75%" in text
    assert "and met our criterion" not in text


def test_non_significant_modes_have_no_features(analysis):
    text = " ".join(format_results(set_verdict_inputs(analysis, [0.05, 0.5])))
    assert "No mode was significant (smallest corrected p = 0.05)" in text
    assert "does not show that the views are unrelated" in text
    assert "Word recall" not in text and "replicable" not in text


def test_untested_mode_has_no_conclusion(analysis):
    text = " ".join(format_results(set_verdict_inputs(analysis, [0.03, np.nan])))
    assert "Mode 2 was not tested" in text and "not significant" not in text


def test_features_are_not_named_without_the_feature_test(analysis):
    text = " ".join(format_results(replace(analysis, feature_test=None)))
    assert "not tested individually" in text and "Word recall" not in text


def test_time_points_are_not_called_subjects():
    data = simulate(150, (3, 2), [0.6], random_state=0).data
    text = analyze(CCA(1), data, scheme="phase", **OPTIONS).format_methods()
    assert "150 time points from 1 run" in text and "Prichard and Theiler, 1994" in text
    assert "subject" not in text.split("## Results")[0]


def test_exclusions_count_each_subject_once(analysis):
    reasons = {ExclusionReason("no value for {}", f"x{i}"): ["a", f"b{i}"] for i in range(13)}
    text = describe_exclusions(analysis.data, reasons, 14, {})
    assert "Of 134 subjects in the input files, we excluded 14 and analysed 120." in text
    assert "no value for x0 (n = 2)" in text and "2 other reasons (n = 3)" in text
    assert text.endswith("Some subjects had several reasons.")
    named_reasons = {ExclusionReason("no value for {}", "memory"): ["a"]}
    assert "no value for Word recall" in describe_exclusions(analysis.data, named_reasons, 1, {})


def test_exclusions_name_views_and_variables_instead_of_files(tmp_path, rng):
    table = pd.DataFrame(rng.normal(size=(40, 4)), columns=["left", "right", "iq", "age"])
    table = table.set_axis(pd.Index([f"sub-{n:02}" for n in range(40)], name="subject"))
    paths = [str(tmp_path / f"{name}.csv") for name in ("lh", "rh", "people")]
    parts = table[["left"]][2:], table[["right"]][3:], table[["iq", "age"]][:-4]
    for path, part in zip(paths, parts, strict=True):
        part.to_csv(path)
    settings = {
        "views": {"brain": {"files": paths[:2]}, "tests": {"files": paths[2], "columns": "iq"}},
        "confounds": {"files": paths[2], "columns": "age"},
        "variables": {"brain": "Thickness", "tests": "Cognition", "age": "Age"},
    }
    reading = read_study(Study.from_settings(settings, "study"))
    text = describe_exclusions(reading.data, reading.exclusions, 7, reading.variables_by_table)
    assert text.endswith("no record of Cognition and Age (n = 4); no record of Thickness (n = 3).")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("family_id", "60 subjects in 30 families"),
        ("patient", "60 observations of 30 subjects"),
        ("school", "60 subjects in 30 groups by school"),
        (None, "60 subjects in 30 groups"),
    ],
)
def test_groups_are_named_after_their_column(name, expected):
    data = simulate(60, (2, 2), [0.0], random_state=0).data
    groups = pd.Series(range(60), data.index, name=name) // 2
    data = covary.Views({view: data[view] for view in data.names}, groups=groups)
    text = analyze(CCA(1), data, **OPTIONS).format_methods()
    assert f"in {expected} by canonical" in text
    page = render_template("base.html", {}, ReportMetadata(), data, None, "", method="CCA")
    assert f"CCA · {expected}</p>" in page.html


def test_cluster_tables_have_display_names():
    names = {"roi_1": "Motor (M1)", "roi_2": "Visual"}
    data = covary.Views({"x": pd.DataFrame(1.0, range(3), list(names))}, variables=names)
    table = pd.DataFrame({"cluster": [1, 2], "feature": list(names), "region": ["roi_1", None]})
    table["regions"] = [(("roi_1", 0.6), ("roi_2", 0.4)), ()]
    row = _summarize_clusters(table, data.variables)["rows"][0]
    assert (row["feature"], row["region"]) == ("Motor (M1)", "Motor (M1)")
    assert row["regions"] == "Motor (M1) (60%); Visual (40%)"


def test_names_stay_text_in_markdown(analysis):
    rendered = PARSER.render(analysis.format_methods())
    assert set(re.findall(r"<(\w+)", rendered)) == {"h2", "p", "a"}
    assert MARKUP_NAME in html.unescape(rendered)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab1_*`[]()<>!&#;\\~|$@:/. \n", max_size=12))
def test_escaped_text_renders_literally(name):
    expected = " ".join(f"In {name} too".split())
    rendered = PARSER.render(escape_markdown(f"In {name} too"))
    assert rendered == f"<p>{html.escape(expected, quote=False)}</p>\n"


def test_redaction_preserves_a_citation_with_a_private_name():
    manuscript = Manuscript([f"The family Johnson was harmonized{format_citation('johnson2007')}."])
    redacted = manuscript.redact_text(lambda text: text.replace("Johnson", "[withheld]"))
    assert redacted.methods == ["The family [withheld] was harmonized (Johnson et al., 2007)."]


def test_group_comparison_and_outcomes_follow_their_corrected_p_values():
    views = build_planted_views()
    outcomes = pd.DataFrame({"recall": views["tests"]["memory"] + views["tests"]["noise_3"]})
    outcomes["unrelated"] = np.random.default_rng(1).normal(size=120)
    data = Views(views, labels=np.tile(["control", "patient"], 60))
    options = FEATURE_OPTIONS | {"n_feature_splits": 0, "n_bootstraps": 99}
    result = analyze(CCA(1), data, compare_groups=True, outcomes=outcomes, **options)
    text = " ".join(format_results(result))
    assert (result.group_comparison.to_frame().filter(like="_corrected") > 0.05).all(axis=None)
    assert "did not differ significantly in strength" in text and "differed" not in text
    assert "recall with the tests score of mode 1" in text and "unrelated with" not in text
    assert {"hall1991", "wiens2003"} <= list_cited_keys(format_methods(result))


def test_atlas_is_cited_if_the_features_are_its_regions(analysis):
    views = build_planted_views()
    views["brain"].columns = [f"lh_{name}_thickness" for name in ("bankssts", "cuneus", "insula")]
    keys = list_cited_keys(format_methods(analyze(CCA(1), Views(views), **OPTIONS)))
    assert keys - list_cited_keys(format_methods(analysis)) == {"desikan2006", "fischl1999"}


def test_run_writes_the_exclusions_and_a_loaded_analysis_repeats_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "encode_summary_figures", lambda *_: {})
    table = simulate(60, (2, 2), [0.1], random_state=0).data.arrays
    table = pd.DataFrame(np.hstack(list(table.values())), columns=["x1", "x2", "y1", "y2"])
    table.loc[:2, "y1"] = np.nan
    table.set_axis([f"sub-{i:03}" for i in range(60)]).to_csv("table.csv", index_label="id")
    Path("study.toml").write_text(
        'views.x = { files = "table.csv", columns = "x*" }\n'
        'views.y = { files = "table.csv", columns = "y*" }\n'
        "inference = { permutations = 39, splits = 3, bootstraps = 0, split_halves = 0 }\n"
    )
    run.run_study(load_study(Path("study.toml")), Path("out"), n_jobs=1)
    markdown = Path("out/methods.md").read_text("utf-8")
    assert "we excluded 3 and analysed 57. The reason was: no value for y1 (n = 3)." in markdown
    assert "sub-0" not in markdown
    report = html.unescape(Path("out/report.html").read_text("utf-8"))
    for paragraph in markdown.split("\n\n## Results")[0].split("\n\n")[1:]:
        assert f"<p>{paragraph}</p>" in report
    assert "https://doi.org/10.1093/biomet/28.3-4.321" in report
    record = Path("out/run.json")
    record.write_text(record.read_text().replace(f'"{np.__version__}"', '"1.0.0"'))
    loaded = covary.load_analysis("out")
    assert loaded.format_methods() == markdown.replace(f"NumPy {np.__version__}", "NumPy 1.0.0")
    assert loaded.format_references() == Path("out/references.bib").read_text()
