"""The report's figures, as SVG."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from covary import plot
from covary.data.spatial.spaces import Space
from covary.nulls.distribution import ALPHA
from covary.plot.features import DEFAULT_TOP_COUNT
from covary.plot.histograms import MIN_PLOTTED_COUNT
from covary.plot.maps import get_map_figure_size
from covary.plot.modes import select_cell_rows
from covary.plot.style import format_label
from covary.plot.views import get_pairs_figure_size
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT
from covary.summary.cells import CORRELATION, MEAN
from covary.summary.results import AnalysisSummary

MAX_PLOTTED_MODE_COUNT = 8
"""The maximum number of modes that have figures. The tables include all modes."""

OVERVIEW_FIGURE_STEM = "correlations"
"""The figure that every analysis has."""

SCORES_FIGURE_SIZE = (3, 2.9)

_MIN_STABLE_RATIO = 3
_STYLE = {
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titley": 1.0,  # the automatic position measures every tick label again
    "svg.fonttype": "none",  # text stays text, and the reader's fonts supply any script
    "svg.hashsalt": "covary",
}


def list_manuscript_modes(analysis: AnalysisSummary) -> list[int]:
    """Return the modes that get journal figures: the significant ones, or else mode 1."""
    p_values = analysis.permutation.p_values[:MAX_PLOTTED_MODE_COUNT]
    return [mode for mode, p_value in enumerate(p_values, 1) if p_value < ALPHA] or [1]


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the reports' Matplotlib style in place of the user's settings."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_svg(draw: Callable[..., object], width: float, height: float) -> bytes:
    """Call `draw(ax=...)` on a new figure of this size in inches, and return its SVG."""
    figure, output = Figure(figsize=(width, height), dpi=200, layout="constrained"), BytesIO()
    canvas: Any = FigureCanvasSVG(figure)
    draw(ax=figure.subplots())
    # `savefig` would draw the figure twice: once for its layout, and once for the output.
    canvas.print_svg(output, metadata={"Date": None, "Creator": None})
    return output.getvalue()


def _draw_maps(
    analysis: AnalysisSummary, view: str, mode: int, stem: str, space: Space
) -> dict[str, bytes]:
    """Return maps of the loadings, and thresholded maps of the bootstrap and the feature test."""
    values = analysis.map_values(view, mode)
    maps = {"loading": (values["loading"], "loadings")}
    if analysis.model.get_tags().is_nonlinear:
        maps["curved"] = (values["nonlinear_loading"], "nonlinear loadings")
    if analysis.model.get_tags().is_sparse:
        maps["weight"] = (values["weight"].where(values["weight"] != 0), "weights")
    if "selected" in values:
        title = "bootstrap selection frequency, where above 0.5"
        maps["selected"] = (values["selected"].where(values["selected"] > 0.5), title)
    elif (ratios := values.get("weight_ratio")) is not None:
        title = f"bootstrap ratios of the weights, where beyond ±{_MIN_STABLE_RATIO}"
        maps["ratio"] = (ratios.where(ratios.abs() > _MIN_STABLE_RATIO), title)
    if analysis.get_tied_modes(mode)[:1] == (mode,):
        title = "loadings on the tied modes together, where the interval excludes 0"
        is_positive = values["subspace_loading_low"] > 0
        maps["subspace"] = (values["subspace_loading"].where(is_positive), title)
    if "p" in values:
        title = "cross-loadings that passed the feature test"
        maps["tested"] = (values["cross_loading"].where(values["p"] < ALPHA), title)
    view_name = format_label(analysis.data.variables.get_name(view), 24)
    return {
        f"{stem}_{name}": render_svg(
            partial(plot.feature_map, map_values, space, title=f"{view_name}: {title}"),
            *get_map_figure_size(space),
        )
        for name, (map_values, title) in maps.items()
        if map_values.notna().any()
    }


def _draw_view_figures(analysis: AnalysisSummary) -> dict[str, bytes]:
    """Draw the pairs of views up to the first non-significant mode, and mode 1's axis weights."""
    figures, p, views = {}, analysis.permutation.p_values, analysis.data.names
    mode_count = len(p) if np.isnan(p).any() and p[0] < ALPHA else analysis.n_significant + 1
    for mode in (
        range(1, min(mode_count, len(p), MAX_PLOTTED_MODE_COUNT) + 1) if len(views) > 2 else ()
    ):
        draw = partial(plot.pairs, analysis, mode)
        figures[f"pairs_{mode}"] = render_svg(draw, *get_pairs_figure_size(len(views)))
    for view, axes in getattr(analysis.model, "axis_weights_", {}).items() if p[0] < ALPHA else ():
        for axis in range(1, len(axes) + 1):
            draw = partial(plot.axis_weights, analysis, view, axis)
            figures[f"axis_{axis}_view_{views.index(view) + 1}"] = render_svg(draw, 4.7, 2.4)
    return figures


def _draw_cell_figures(analysis: AnalysisSummary) -> dict[str, bytes]:
    """Draw the means and the correlations of a design's cells, for the significant modes."""
    figures, plots = {}, {MEAN: plot.cell_means, CORRELATION: plot.cell_correlations}
    significant_modes = np.flatnonzero(analysis.permutation.p_values < ALPHA) + 1
    for mode in significant_modes[:MAX_PLOTTED_MODE_COUNT].tolist():
        for quantity in () if analysis.cells is None else analysis.cells["quantity"].unique():
            if row_count := len(select_cell_rows(analysis, mode, quantity, MIN_SUBJECT_COUNT)):
                draw = partial(plots[quantity], analysis, mode, min_subject_count=MIN_SUBJECT_COUNT)
                figures[f"cells_{mode}_{quantity}"] = render_svg(draw, 4.7, 1.1 + 0.28 * row_count)
    return figures


def draw_figures(analysis: AnalysisSummary) -> dict[str, bytes]:
    """Return the SVG figures of an analysis by file stem.

    The null distributions and scores include the first non-significant mode. The loadings do not.
    """
    significant_count = analysis.n_significant
    plotted_modes = range(
        1, min(significant_count + 1, analysis.model.n_components_, MAX_PLOTTED_MODE_COUNT) + 1
    )
    precomputed_views = analysis.model.list_precomputed_views(analysis.data.names)
    with use_report_style():
        draw = partial(plot.correlations, analysis)
        figures = {OVERVIEW_FIGURE_STEM: render_svg(draw, 8.4, 3.4)}
        for mode in plotted_modes:
            if np.isnan(analysis.permutation.p_values[mode - 1]):
                continue
            if not np.isnan(analysis.permutation.observed[mode - 1]):
                draw = partial(plot.null_distribution, analysis, mode)
                figures[f"null_{mode}"] = render_svg(draw, 3, 2.3)
            if len(analysis.data) >= MIN_PLOTTED_COUNT:
                draw = partial(plot.scores, analysis, mode, binned=True)
                figures[f"scores_{mode}"] = render_svg(draw, *SCORES_FIGURE_SIZE)
        for mode in (
            candidate
            for candidate in plotted_modes
            if analysis.permutation.p_values[candidate - 1] < ALPHA
        ):
            for number, view in enumerate(analysis.data.names, 1):
                if view in precomputed_views:  # its features are subjects
                    continue
                if space := analysis.data.spaces.get(view):
                    figures |= _draw_maps(analysis, view, mode, f"map_{mode}_view_{number}", space)
                    if not (space.is_regional or space.grid.kind == "matrix"):
                        continue
                height = 0.85 + 0.19 * min(DEFAULT_TOP_COUNT, len(analysis.get_feature_names(view)))
                draw = partial(plot.loadings, analysis, view, mode)
                figures[f"loadings_{mode}_view_{number}"] = render_svg(draw, 4.7, height)
                if analysis.get_tied_modes(mode)[:1] == (mode,):
                    draw = partial(plot.subspace_loadings, analysis, view, mode)
                    figures[f"subspace_{mode}_view_{number}"] = render_svg(draw, 4.7, height)
                if analysis.model.get_tags().is_nonlinear:
                    draw = partial(plot.nonlinear_loadings, analysis, view, mode)
                    figures[f"curved_{mode}_view_{number}"] = render_svg(draw, 4.7, height)
        for number, view in enumerate(
            analysis.data.names
            if analysis.permutation.p_values[0] < ALPHA and analysis.model.get_tags().is_sparse
            else (),
            1,
        ):
            height = 0.85 + 0.19 * min(
                DEFAULT_TOP_COUNT, int(np.count_nonzero(analysis.model.weights_[view][1]))
            )
            figures[f"weights_1_view_{number}"] = render_svg(
                partial(plot.weights, analysis, view), 4.7, height
            )
        figures |= _draw_view_figures(analysis) | _draw_cell_figures(analysis)
        if significant_count and hasattr(analysis.model, "correlogram_"):
            figures["correlogram"] = render_svg(partial(plot.correlogram, analysis), 8.4, 2.9)
        if analysis.split_half:
            figures["similarity"] = render_svg(partial(plot.similarity, analysis), 8.4, 2.7)
        if analysis.comparison:
            figures["comparison"] = render_svg(partial(plot.comparison, analysis), 8.4, 2.7)
        if analysis.sensitivity:
            height = 1.0 + 0.25 * len(analysis.sensitivity)
            figures["sensitivity"] = render_svg(partial(plot.sensitivity, analysis), 8.4, height)
        if analysis.sites:
            height = min(30, 0.7 + 0.19 * analysis.sites.n_resamples)
            for mode in plotted_modes[: max(1, significant_count)]:
                draw = partial(plot.sites, analysis, mode, min_subject_count=MIN_SUBJECT_COUNT)
                figures[f"sites_{mode}"] = render_svg(draw, 4.7, height)
    return figures
