"""Validate a view of cell indicators, as `covary.cells` builds it."""

from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.alignment.features import align_features
from covary.data.columns.categories import cells
from covary.data.views import Views


def encode_design(X: Any, y: Any) -> Any:
    """Return the cell indicators of the factors `y` in `fit(X, y)`."""
    if y is None or isinstance(X, Views):
        return y
    design = cells(y)
    needs_index = not isinstance(y, pd.Series | pd.DataFrame) and isinstance(X, pd.DataFrame)
    return design.set_axis(X.index) if needs_index and len(X) == len(design) else design


@skip_in_resample
def check_cell_membership(data: Views, view: str, names: pd.Index) -> None:
    """Raise InputError for new rows that have none of the indicators `names`."""
    indicators = align_features(data, view, names, None)
    check_known_cells(data.index[~indicators.any(axis=1)], names)


def check_known_cells(unassigned_rows: pd.Index, names: pd.Index) -> None:
    """Raise InputError if there are `unassigned_rows`, which are in none of the cells `names`."""
    if len(unassigned_rows):
        raise InputError(
            f"The rows {format_list(unassigned_rows, 3)} are in none of the model's cells, which "
            f"are {format_list(names)}. Rename their levels, or exclude them."
        )


@skip_in_resample
def check_indicators(indicators: Floats, view: str, names: pd.Index) -> None:
    """Raise InputError unless each row is in one cell, and no cell has only one row."""
    if not (np.isin(indicators, [0, 1]).all() and np.all(indicators.sum(axis=1) == 1)):
        raise InputError(
            f"The second view, {view!r}, must put every row in exactly one cell of the design. "
            "Make it with covary.cells(people[['group', 'condition']]). For scores, use PLS."
        )
    if len(singleton_cells := names[indicators.sum(axis=0) == 1]):
        raise InputError(
            f"These cells of the design have only one row: {format_list(singleton_cells)}."
        )
