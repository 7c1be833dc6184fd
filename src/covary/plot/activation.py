"""Maps of task activation, and their null distribution."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from covary.nulls.distribution import ALPHA
from covary.plot.maps import feature_map
from covary.plot.style import BLUE, ORANGE, add_legend_above, prepare_axes

if TYPE_CHECKING:  # slow to import
    from covary.fmri.result import ActivationResult


def activation(
    result: ActivationResult, *, glm: bool = False, all_voxels: bool = False, ax: Axes | None = None
) -> Axes:
    """Map the signed square root of F, which is comparable to t, where the corrected p < 0.05.

    The CCA map and the GLM map use the same slices and colour scale.
    """

    def compute_signed_root_f(glm: bool) -> pd.Series:
        test_map = result.glm if glm else result.cca
        values = np.sign(test_map.statistic) * np.sqrt(np.abs(test_map.statistic))
        return pd.Series(values * (all_voxels | (test_map.p_fwe < ALPHA)), result.space.features)

    scale_guide = np.maximum(compute_signed_root_f(False).abs(), compute_signed_root_f(True).abs())
    if all_voxels and np.isfinite(threshold := result.cca.compute_threshold()):  # keeps noise pale
        scale_guide *= max(1, 1.5 * np.sqrt(threshold) / (scale_guide.max() or 1))
    selection_label = "all voxels" if all_voxels else f"corrected p < {ALPHA}"
    title = f"{'Single-voxel GLM' if glm else 'CCA'}: signed √F, {selection_label}"
    return feature_map(
        compute_signed_root_f(glm), result.space, title=title, guide=scale_guide, ax=ax
    )


def null_maxima(result: ActivationResult, *, ax: Axes | None = None) -> Axes:
    """Plot the distribution of each surrogate map's maximum F, and the resulting thresholds."""
    ax, handles, labels = prepare_axes(ax, (8.4, 2.4)), [], []
    edges = np.histogram_bin_edges([result.cca.null_maxima, result.glm.null_maxima], 50)
    for name, test_map, color in (("CCA", result.cca, BLUE), ("GLM", result.glm, ORANGE)):
        counts = np.histogram(test_map.null_maxima, edges)[0]
        threshold = test_map.compute_threshold()
        handles.append(ax.stairs(counts, edges, fill=True, color=color, alpha=0.5))
        labels.append(f"{name}: threshold {threshold:.1f}" if np.isfinite(threshold) else name)
        if np.isfinite(threshold):
            ax.axvline(threshold, color=color, linestyle="--", linewidth=1)
    ax.set(xlabel="Largest F in a map of surrogate data", ylabel="Surrogates")
    add_legend_above(ax, handles, labels)
    return ax
