"""Figures about markers: their scores in each group, and their errors in new subjects."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from covary.backend.arrays import Floats
from covary.core.validation import validate_choice
from covary.plot.histograms import (
    MIN_PLOTTED_COUNT,
    compute_bin_edges,
    count_in_bins,
    draw_joint_histogram,
)
from covary.plot.style import BLUE, GREY, INK, ORANGE, format_label, format_r, prepare_axes
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT

if TYPE_CHECKING:  # slow to import
    from covary.markers.comparison import MarkerComparison
    from covary.markers.roc import RocResult

_MAX_VECTOR_POINTS = 1_500


def draw_scores_by_label(
    scores: pd.Series,
    labels: pd.Series | None,
    classes: list[Any] | None,
    threshold: float | None,
    title: str = "",
    ax: Axes | None = None,
    binned: bool = False,
) -> Axes:
    """Draw strip plots of the controls and patients, or scores against a continuous label.

    With `binned`, counts on a coarse grid replace the points.
    """
    ax = prepare_axes(ax, (3.6, 3.2))
    if labels is not None and classes is None:
        if binned and (is_labeled := labels.notna()).sum() >= MIN_PLOTTED_COUNT:
            draw_joint_histogram(
                ax, labels[is_labeled].to_numpy(float), scores[is_labeled].to_numpy()
            )
            ax.set_xlabel(format_label(labels.name))
        elif binned:
            _draw_strips(ax, {"Scans": scores}, compute_bin_edges(scores))
        else:
            _draw_points(ax, labels, scores, BLUE)
            ax.set_xlabel(format_label(labels.name))
    else:
        strips: Mapping[Any, pd.Series] = {"Scans": scores}
        if labels is not None and classes is not None:
            strips = {label: scores[labels == label] for label in classes}
        _draw_strips(ax, strips, compute_bin_edges(scores) if binned else None)
    if threshold is not None:  # unrounded, it can be one control's score
        ax.axhline(
            round(threshold, 2) if binned else threshold, color=INK, linewidth=0.9, linestyle="--"
        )
    ax.set_ylabel("Score")
    ax.set_title(title, loc="left")
    return ax


def _draw_points(ax: Axes, x: Any, y: pd.Series, color: str) -> None:
    is_dense = len(y) > _MAX_VECTOR_POINTS
    ax.plot(
        x, y, "o", color=color, markersize=4, markeredgewidth=0, alpha=0.65, rasterized=is_dense
    )


def _draw_strips(ax: Axes, strips: Mapping[Any, pd.Series], edges: Floats | None) -> None:
    """Draw each class as jittered points or, given `edges`, as a symmetric histogram."""
    for index, (scores, color) in enumerate(zip(strips.values(), (BLUE, ORANGE), strict=False)):
        if edges is None:
            offsets = (np.arange(len(scores)) * 0.618034 + 0.5) % 1 - 0.5
            _draw_points(ax, index + 0.55 * offsets, scores, color)
        elif len(scores) >= MIN_SUBJECT_COUNT:
            counts = count_in_bins(scores, edges)
            widths = 0.8 * counts / counts.max()
            ax.barh(
                edges[:-1],
                widths,
                np.diff(edges),
                index - widths / 2,
                align="edge",
                color=color,
                edgecolor="white",
                linewidth=0.5,
            )
    roles = ("Controls: ", "Patients: ") if len(strips) > 1 else ("",)
    tick_labels = [
        f"{role}{format_label(name, 10)}\nn = {len(scores):,}"
        for role, (name, scores) in zip(roles, strips.items(), strict=True)
    ]
    ax.set_xticks(range(len(strips)), tick_labels)
    ax.set_xlim(-0.6, len(strips) - 0.4)


def marker_scores(
    comparison: MarkerComparison,
    marker: str,
    derivation: bool = False,
    ax: Axes | None = None,
    *,
    binned: bool = False,
) -> Axes:
    """Plot one marker's scores in the first simulation's replication or derivation sample.

    The title has the AUC or the correlation of the plotted scores and labels. With `binned`,
    counts on a coarse grid replace the points, as in the report.
    """
    from covary.markers.comparison import compute_agreement

    validate_choice("marker", marker, comparison.simulations["marker"].unique().tolist())
    example = comparison.example.dropna(subset=[marker])
    rows, outcome = example[example["derivation"] == derivation], comparison.outcome
    labels = rows["label"].rename(outcome.name or "Label")
    thresholds = comparison.example_thresholds
    targets = (labels == outcome.classes[1] if outcome.classes else labels).to_numpy(float)
    value = compute_agreement(rows[marker].to_numpy()[None], targets[None], bool(outcome.classes))[
        0
    ]
    sample = "Derivation" if derivation else "Replication"
    title = f"{sample}: {'AUC' if outcome.classes else 'r'} = {format_r(value)}"
    ax = draw_scores_by_label(
        rows[marker], labels, outcome.classes, thresholds.get(marker), title, ax, binned
    )
    # Both samples get the same limits.
    limits = [
        *(compute_bin_edges(example[marker]) if binned else example[marker]),
        round(thresholds.get(marker, 0), 2),
    ]
    margin = 0.05 * np.ptp(limits)
    ax.set_ylim(min(limits) - margin, max(limits) + margin + 1e-9)
    return ax


def marker_errors(comparison: MarkerComparison, ax: Axes | None = None) -> Axes:
    """Plot each marker's mean and SD of error rates or correlations over replication samples."""
    ax, table = prepare_axes(ax, (7.0, 3.0)), comparison.simulations
    measures = {"Correlation": table.get("r")}
    if comparison.outcome.classes:
        measures = {
            "All subjects": table["error"],
            "Patients missed": 1 - table["sensitivity"],
            "Controls flagged": 1 - table["specificity"],
        }
    groups = pd.DataFrame(measures).groupby(table["marker"], sort=False)
    width = 0.7 / len(groups)
    for index, (name, marker_values) in enumerate(groups):
        positions = np.arange(len(measures)) + (index - (len(groups) - 1) / 2) * width
        color = (BLUE, GREY, ORANGE, INK)[index % 4]
        standard_deviations = marker_values.std().fillna(0)
        bars = ax.bar(
            positions,
            marker_values.mean(),
            0.92 * width,
            yerr=standard_deviations,
            color=color,
            label=format_label(name),
        )
        ax.bar_label(bars, fmt="%.3f", padding=2, fontsize=8.5)
    ax.set_xticks(range(len(measures)), list(measures))
    ax.set_ylabel("Error rate" if comparison.outcome.classes else "In the replication sample")
    ax.margins(y=0.12)
    ax.set_ylim(bottom=0 if comparison.outcome.classes else None)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
    return ax


def roc(curves: RocResult | Mapping[str, RocResult], ax: Axes | None = None) -> Axes:
    """Plot one ROC curve, or several by name, with each AUC and its 95% interval in the legend."""
    ax = prepare_axes(ax, (4.2, 4.2))
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.9)
    named_curves = curves if isinstance(curves, Mapping) else {"": curves}
    for (name, result), color in zip(named_curves.items(), cycle((BLUE, ORANGE, INK))):
        label = f"{format_label(name)}: " * bool(name) + f"AUC {format_r(result.auc)}"
        if not np.isnan(result.low):
            label += f" ({format_r(result.low)} to {format_r(result.high)})"
        curve = result.curve
        ax.plot(1 - curve["specificity"], curve["sensitivity"], color=color, label=label)
    ax.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.02, 1), ylim=(0, 1.02))
    ax.set_aspect("equal")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax
