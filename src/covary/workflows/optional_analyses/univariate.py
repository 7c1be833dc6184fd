"""The univariate test that accompanies an analysis, and its tables and maps."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from covary.core.errors import InputError
from covary.data.views import Views
from covary.estimators.base import LinearModel
from covary.inference.univariate import UnivariateResult, univariate_test
from covary.io.images.writing import build_unique_stems, serialize_maps

_MAX_DEFAULT_COST, _MAX_COSTED_ROW_COUNT = 10**8, 1_024
"""The limit on pairs times rows. Further rows cost little, since their flips use buckets."""
_MAX_LISTED_PAIR_COUNT = 100_000
_MIN_MAP_COUNT, _MAX_MAP_COUNT = 5, 50


def run_univariate_test(
    model: LinearModel, data: Views, is_requested: bool | None, options: dict[str, Any]
) -> UnivariateResult | None:
    """Return the test with `model`'s preprocessing. If `is_requested` is None, it runs where it
    applies and is quick.
    """
    options = {"prepare": model.get_preprocessing(), **options}
    has_kernels = bool(model.list_precomputed_views(data.names))
    if is_requested and has_kernels:
        raise InputError("univariate=True requires features, but a view is a precomputed kernel.")
    if is_requested is not None:
        return univariate_test(data, **options) if is_requested else None
    tags, widths = model.get_tags(), [len(columns) for columns in data.columns.values()]
    cost = widths[0] * widths[1] * min(len(data), _MAX_COSTED_ROW_COUNT)
    is_applicable = not (
        has_kernels
        or tags.has_design
        or tags.has_cells
        or tags.is_time_series
        or data.is_time_series
    )
    if len(widths) == 2 and is_applicable and cost <= _MAX_DEFAULT_COST:
        with suppress(InputError):  # it must not stop an analysis that did not request it
            return univariate_test(data, **options)
    return None


def build_pair_table(result: UnivariateResult) -> pd.DataFrame:
    """Return the rows of univariate.csv: the strongest pairs first."""
    return result.find_strongest_pairs(_MAX_LISTED_PAIR_COUNT)


def encode_univariate_maps(
    result: UnivariateResult, view_stems: dict[str, str]
) -> dict[str, bytes]:
    """Return the map files of the variables with a significant feature, and of a few others."""
    files = dict[str, bytes]()
    for view, space in result.spaces.items():
        counts = result.count_significant(view)
        map_count = min(_MAX_MAP_COUNT, max(_MIN_MAP_COUNT, int((counts > 0).sum())))
        indices = sorted(np.argsort(-counts.to_numpy(), kind="stable")[:map_count].tolist())
        statistics, p_values = result.get_maps(view)
        tables = {"t": statistics, "t_thresholded": result.threshold_maps(view), "p": p_values}
        for index, stem in zip(indices, build_unique_stems(counts.index[indices]), strict=True):
            maps = {name: table.iloc[:, index] for name, table in tables.items()}
            files |= serialize_maps(f"{view_stems[view]}_univariate_{stem}", maps, space)
    return files
