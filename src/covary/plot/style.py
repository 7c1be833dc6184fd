"""The colours and conventions that all figures share."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import StepPatch

from covary.backend.arrays import Floats
from covary.core.validation import validate_count
from covary.summary.results import AnalysisSummary

BLUE, ORANGE, INK, GREY = "#1f63a8", "#c8581c", "#22282f", "#c3c9d0"


def prepare_axes(ax: Axes | None, figure_size: tuple[float, float] = (5.0, 3.5)) -> Axes:
    """Return `ax`, or the axes of a new figure, without the top and right spines."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=figure_size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend_above(ax: Axes, handles: list[Any], labels: list[str]) -> None:
    """Add a one-row legend above `ax`, where it cannot overlap the data."""
    ax.legend(handles, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def fill_steps(ax: Axes, heights: Floats, edges: Floats, color: str) -> StepPatch:
    """Draw as `ax.stairs(fill=True)`, which takes 0.1 ms per step to find the data limits."""
    ax.add_artist(patch := StepPatch(heights, edges, fill=True, facecolor=color, linewidth=0))
    patch.sticky_edges.y.append(0)
    ax.update_datalim(patch.get_path().vertices)
    ax.autoscale_view()
    return patch


def format_label(name: object, max_length: int = 42) -> str:
    """Return `name` truncated in the middle to `max_length`, with mathtext escaped."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return text.replace("$", r"\$")


def validate_mode(analysis: AnalysisSummary, mode: int) -> int:
    """Return `mode` if it is between 1 and the number of modes, and raise InputError otherwise."""
    return validate_count("mode", mode, maximum=analysis.model.n_components_)


def format_r(r: float, minus: str = "−") -> str:
    """Format a correlation to two decimals, with a Unicode minus sign and no negative zero."""
    return "–" if r != r else f"{round(r, 2) + 0.0:.2f}".replace("-", minus)
