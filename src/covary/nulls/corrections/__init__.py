"""Corrections for multiple testing, over the modes of a model or over maps of features.

A test of maps has three steps::

    correction = select_correction("tfce", data)  # validates the name and builds the adjacency
    null_maps = FlipMaps(UnitFlips(unit_count, seed, flip_count), iterate_terms)
    p_values = correction.correct_maps(observed, null_maps, n_jobs, "Feature test").p_values

`observed` and `p_values` are dicts by view of (features, maps) arrays, where a map is a mode or a
feature of the other view. The statistics are signed, on the scale of z. NaN marks one that is not
tested: its null values are ignored, and its p is NaN. A view may be omitted from `observed`.

`null_maps` is any `NullMaps`, which yields the null maps of a batch of resamples in tiles.
`FlipMaps` is the source for statistics that are sums of one term per independent unit.
"""

from covary.nulls.corrections.correction import Correction, select_correction
from covary.nulls.corrections.flip_maps import FlipMaps, UnitFlips
from covary.nulls.corrections.null_maps import CorrectedMaps, MapTile, NullMaps
from covary.nulls.corrections.ordered_modes import (
    apply_fallback_procedure,
    compute_step_down_p_values,
    find_last_significant,
    select_largest_p_values,
)

__all__ = [
    "CorrectedMaps",
    "Correction",
    "FlipMaps",
    "MapTile",
    "NullMaps",
    "UnitFlips",
    "apply_fallback_procedure",
    "compute_step_down_p_values",
    "find_last_significant",
    "select_correction",
    "select_largest_p_values",
]
