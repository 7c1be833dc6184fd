"""Figures of a recording before and after cleaning."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from covary.plot.style import BLUE, ORANGE, add_legend_above, format_label, prepare_axes

if TYPE_CHECKING:  # slow to import
    from covary.signals.cleaning.changes import Changes

_DURATION_SECONDS, _MAX_CHANNEL_COUNT, _MAX_SAMPLE_COUNT = 8, 8, 4_000


def before_after(changes: Changes, *, ax: Axes | None = None) -> Axes:
    """Plot the time interval and channels that changed most, each channel scaled separately."""
    ax, removed = prepare_axes(ax, (8.4, 4.6)), changes.removed
    sample_count = min(
        len(removed), max(200, min(_MAX_SAMPLE_COUNT, round(_DURATION_SECONDS * changes.sfreq)))
    )
    cumulative_rms = np.concatenate([[0], np.sqrt(removed.mean(axis=1)).cumsum()])
    start = int(np.argmax(cumulative_rms[sample_count:] - cumulative_rms[:-sample_count]))
    rows = slice(start, start + sample_count)
    channels = np.sort(np.argsort(-removed[rows].sum(axis=0), kind="stable")[:_MAX_CHANNEL_COUNT])
    excerpts = [
        np.vstack([segment[:, channels] for segment in segments])[rows]
        for segments in (changes.before, changes.after)
    ]
    scale_factors = 0.45 / (
        np.quantile(np.abs(excerpts[0] - excerpts[0].mean(axis=0)), 0.99, axis=0) + 1e-300
    )
    times, handles = np.arange(start, start + sample_count) / changes.sfreq, []
    for excerpt, color in zip(excerpts, (ORANGE, BLUE), strict=True):
        traces = (excerpt - excerpts[0].mean(axis=0)) * scale_factors - np.arange(len(channels))
        handles.append(ax.plot(times, traces, color=color, linewidth=0.5, rasterized=True)[0])
    ax.set_yticks(
        -np.arange(len(channels)), [format_label(name, 18) for name in changes.channels[channels]]
    )
    ax.set(xlabel="Time, s", xlim=(times[0], times[-1]), ylim=(0.2 - len(channels), 0.8))
    add_legend_above(ax, handles, ["Before", "After"])
    return ax


def cleaned_spectra(changes: Changes, *, ax: Axes | None = None) -> Axes:
    """Plot the mean spectrum over channels. Line noise is unchanged, and its bands are omitted."""
    ax, table = prepare_axes(ax, (4.2, 2.8)), changes.spectra().loc[:150]
    table = table.loc[1:] if changes.sfreq > 20 else table
    handles = [
        ax.semilogy(table[column], color=color)[0]
        for column, color in (("before", ORANGE), ("after", BLUE))
    ]
    ax.set(xlabel="Frequency, Hz", ylabel="Fraction of total power")
    add_legend_above(ax, handles, ["Before", "After"])
    return ax


def removed_over_time(changes: Changes, *, ax: Axes | None = None) -> Axes:
    """Plot the RMS of the removed signal over time, in robust SDs of the original signal."""
    ax, power = prepare_axes(ax, (4.2, 2.8)), changes.removed.mean(axis=1)
    edges = np.unique(np.linspace(0, len(power), 300).astype(int))
    rms = np.sqrt(np.add.reduceat(power, edges[:-1]) / np.diff(edges))
    ax.stairs(rms, edges / changes.sfreq, fill=True, color=ORANGE)
    ax.set(xlabel="Time, s", ylabel="Removed, in SDs")
    return ax
