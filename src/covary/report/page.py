"""Assemble the report as one HTML file that needs no network."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from markupsafe import escape
from matplotlib.figure import Figure

from covary.core.formatting import (
    format_count,
    format_enumeration,
    format_list,
    format_p,
    format_p_relation,
)
from covary.core.tags import StatisticKind
from covary.core.version import __version__
from covary.data.views import Views
from covary.inference.held_out_scores import FOLD_COUNT
from covary.inference.published import INVALID_TEST_NOTICE
from covary.io.subjects.exclusions import ExclusionReason
from covary.plot.journal.export import encode_format
from covary.plot.style import format_r
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT
from covary.report import formatting as prose
from covary.report.brains import draw_mode_brains
from covary.report.feature_tests import draw_univariate_maps, summarize_feature_tests
from covary.report.figures import MAX_PLOTTED_MODE_COUNT, draw_figures
from covary.report.manuscript.document import Manuscript
from covary.report.manuscript.provenance import describe_exclusions, describe_software, get_versions
from covary.report.manuscript.results import format_results
from covary.report.privacy import Redactor
from covary.report.subgroups import draw_subgroup_figures, summarize_subgroups
from covary.report.templates.cache import open_template_cache
from covary.report.text.methods import format_methods
from covary.report.text.verdicts import explain_verdict, format_headline
from covary.summary.results import AnalysisSummary

_SVG_URI = "data:image/svg+xml;base64,"


@dataclass(frozen=True)
class ReportMetadata:
    """The information about a study that a report shows besides its results."""

    title: str | None = None
    note: str | None = None
    excluded: Mapping[ExclusionReason, Sequence[str]] | None = None
    """The ids of the excluded subjects by reason, or None if the data did not come from files."""
    n_excluded: int = 0
    input_descriptions: Sequence[str] = ()
    """Sentences on how the files were read, and on the values that the study recoded."""
    samples: Sequence[Views] = ()
    """Additional datasets whose subjects' ids must be redacted."""
    private_names: Sequence[str] = ()
    """Further names that the report must not contain."""
    versions: Mapping[str, str] | None = None
    """The software versions of a stored run, or None for those that are installed."""
    variables_by_table: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each table that `excluded` may name, the views and the other columns read from it."""


@dataclass(frozen=True)
class Report:
    """The HTML of a report, its SVG figures by file stem, and its text for a paper."""

    html: str
    figures: dict[str, bytes]
    manuscript: Manuscript = field(default_factory=lambda: Manuscript(()))
    pdf_figures: Mapping[str, Figure] = field(default_factory=dict)
    """By file stem, the figures that an output directory also has as PDF files."""


def _list_sensitivity_rows(analysis: AnalysisSummary) -> list[dict[str, Any]]:
    """Return table rows for mode 1 and the modes that are significant in any of the analyses."""
    if not analysis.sensitivity:
        return []
    last_mode = max(
        1, *(other.n_significant for other in (analysis, *analysis.sensitivity.values()))
    )
    table = analysis.side_by_side.sort_values("mode", kind="stable")
    table["minimum_p"] = [
        analysis.sensitivity.get(name, analysis).minimum_p for name in table["analysis"]
    ]
    return table[table["mode"] <= last_mode].to_dict("records")


def _list_largest_differences(analysis: AnalysisSummary) -> list[dict[str, Any]]:
    """Return the 8 variables in which the excluded subjects differ most, if 10 have a value."""
    if analysis.exclusions is None:
        return []
    table = analysis.exclusions.dropna(subset="difference").query(
        "n_excluded >= 10 and not is_rare"
    )
    return table.sort_values("difference", key=abs, ascending=False).head(8).to_dict("records")


def _summarize_missingness(data: Views | None) -> dict[str, Any] | None:
    """Return a summary of the missing values, or None if there are none."""
    if data is None or not data.has_missing_values():
        return None
    table, rows = data.missingness(), {v: np.isnan(x).any(axis=1) for v, x in data.arrays.items()}
    rows["confounds"] = ~data.get_complete_confound_mask()
    sources = [
        (
            name,
            source_rows["share_missing"].mean(),
            (source_rows["n_missing"] > 0).sum(),
            len(source_rows),
            rows[name].sum(),
        )
        for name, source_rows in table.groupby("source", sort=False)
    ]
    top_columns = table.query("n_missing > 0").nlargest(10, "n_missing")
    complete_count = np.count_nonzero(~np.any(list(rows.values()), axis=0))
    return {
        "sources": sources,
        "top_columns": top_columns.to_dict("records"),
        "complete_count": complete_count,
    }


def _build_redactor(metadata: ReportMetadata, data: Views | None) -> Redactor:
    samples = [*([] if data is None else [data]), *metadata.samples]
    excluded_ids = chain.from_iterable((metadata.excluded or {}).values())
    return Redactor(samples, [*metadata.private_names, *excluded_ids])


def _build_manuscript(
    methods: str, results: Sequence[str], metadata: ReportMetadata, data: Views | None
) -> Manuscript:
    """Return the text between the paragraphs on the exclusions and on the software."""
    paragraphs = [*methods.split("\n\n"), describe_software(metadata.versions or get_versions())]
    if data is not None and metadata.excluded is not None:
        exclusions = metadata.excluded, metadata.n_excluded, metadata.variables_by_table
        paragraphs.insert(0, describe_exclusions(data, *exclusions))
    return Manuscript(paragraphs, results)


def render_template(
    template: str,
    figures: dict[str, bytes],
    metadata: ReportMetadata,
    data: Views | None,
    model: Any,
    methods: str,
    results: Sequence[str] = (),
    **values: Any,
) -> Report:
    """Render `template` with `values` and the variables of all reports, and redact the ids."""
    redactor = _build_redactor(metadata, data)
    manuscript = _build_manuscript(methods, results, metadata, data)
    manuscript = manuscript.redact_text(redactor.redact_text)
    figures = {name: redactor.redact_svg(svg) for name, svg in figures.items()}

    @pass_context  # otherwise Jinja redacts literals at compile time, and the cache retains that
    def redact_value(_context: object, value: Any) -> Any:
        """Figures, and the markup that macros return, were redacted already."""
        is_text = isinstance(value, str) and not (
            hasattr(value, "__html__") or value.startswith(_SVG_URI)
        )
        return redactor.redact_text(value) if is_text else value

    environment = Environment(
        finalize=redact_value,
        loader=PackageLoader("covary.report"),
        bytecode_cache=open_template_cache(),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        r=format_r,
        p=format_p,
        p_relation=format_p_relation,
        percentage=prose.format_percentage,
        measurement=prose.format_measurement,
        format_count=format_count,
        format_enumeration=format_enumeration,
        format_list=format_list,
        format_group_count=prose.format_group_count,
        format_sample_size=prose.format_sample_size,
        explain_verdict=explain_verdict,
        redact_note=redactor.redact_note,
    )
    confound_data = None if data is None else data.ensure_stratum_confound()
    html = environment.get_template(template).render(
        metadata=metadata,
        unit="subject" if data is None else data.unit_noun,
        data=data,
        model=model,
        missingness=_summarize_missingness(data),
        title=metadata.title or format_enumeration(data.names if data is not None else [""]),
        confounds={
            view: prose.describe_confounds(confound_data, view, lists_levels=True, is_public=True)
            for view in confound_data.confounds
        }
        if confound_data
        else {},
        inferred_groups=prose.describe_inferred_groups(data) if data else [],
        excluded_count=metadata.n_excluded,
        images={name: _SVG_URI + b64encode(svg).decode() for name, svg in figures.items()},
        version=__version__,
        # Markup is not redacted again, which would withhold a DOI that resembles a path.
        methods=list(map(escape, manuscript.methods)),
        references=[
            (escape(work.format_text()), escape(work.url)) for work in manuscript.references
        ],
        **values,
    )
    return Report(html, figures, manuscript)


def _add_sensitivity_samples(analysis: AnalysisSummary, metadata: ReportMetadata) -> ReportMetadata:
    samples = [other.data for other in analysis.sensitivity.values()]
    return replace(metadata, samples=[*metadata.samples, *samples])


def _format_analysis_methods(analysis: AnalysisSummary, metadata: ReportMetadata) -> str:
    return format_methods(analysis, (metadata.versions or get_versions())["covary"])


def render_manuscript(analysis: AnalysisSummary, metadata: ReportMetadata) -> Manuscript:
    """Return the `manuscript` of `render_analysis`, without drawing the figures."""
    redactor = _build_redactor(_add_sensitivity_samples(analysis, metadata), analysis.data)
    text = _format_analysis_methods(analysis, metadata), format_results(analysis)
    return _build_manuscript(*text, metadata, analysis.data).redact_text(redactor.redact_text)


def render_analysis(analysis: AnalysisSummary, metadata: ReportMetadata) -> Report:
    """Return the report of an analysis."""
    brains = draw_mode_brains(analysis)
    figures = {brain.stem: encode_format(brain.figure, "svg") for brain in brains}
    figures |= draw_figures(analysis) | draw_univariate_maps(analysis)
    report = render_template(
        "report.html",
        figures | draw_subgroup_figures(analysis),
        _add_sensitivity_samples(analysis, metadata),
        analysis.data,
        analysis.model,
        analysis=analysis,
        brains=brains,
        **summarize_subgroups(analysis),
        notes=analysis.notes,
        min_subject_count=MIN_SUBJECT_COUNT,
        method=analysis.model.get_method_name(),
        headline=format_headline(analysis),
        methods=_format_analysis_methods(analysis, metadata),
        results=format_results(analysis),
        modes=list(analysis.modes.itertuples()),
        records=analysis.modes.to_dict("records"),
        sensitivity_rows=_list_sensitivity_rows(analysis),
        exclusions=_list_largest_differences(analysis),
        is_stepwise=analysis.permutation.statistic_kind is StatisticKind.STEPWISE,
        published_label=INVALID_TEST_NOTICE,
        fold_count=min(FOLD_COUNT, len(analysis.data.get_group_strata())),
        max_plotted_modes=MAX_PLOTTED_MODE_COUNT,
        guide=analysis.model.get_guide_name(),
        seed=analysis.seed,
        added_terms=prose.describe_added_terms(analysis.model.confound_terms_),
        **summarize_feature_tests(analysis),
    )
    return replace(report, pdf_figures={brain.stem: brain.figure for brain in brains})
