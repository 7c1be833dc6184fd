"""The cells of a design, which a model with the tag `has_cells` returns from `build_design`."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.views import Views
from covary.samples.levels import Codes


@dataclass(frozen=True)
class CellDesign:
    """The cell of each row, and the blocks of the matrix that a model decomposes.

    The matrix has a column for each feature of the first view. Its rows are the centred means of
    the cells, followed by each cell's correlations with each feature of the second view.
    """

    names: pd.Index
    codes: Codes
    has_means: bool
    has_correlations: bool
    contrasts: Floats | None = None
    """(cells, modes), with columns of unit norm. They replace the decomposition."""

    @cached_property
    def row_order(self) -> NDArray[np.intp]:
        """The row indices, sorted by cell."""
        return np.argsort(self.codes, kind="stable")

    @cached_property
    def sizes(self) -> NDArray[np.intp]:
        """The number of rows in each cell."""
        return np.bincount(self.codes, minlength=len(self.names))

    @cached_property
    def slices(self) -> list[slice]:
        """The rows of each cell, after sorting by `row_order`."""
        return [slice(*ends) for ends in pairwise([0, *np.cumsum(self.sizes).tolist()])]

    @cached_property
    def indicators(self) -> Floats:
        """(rows, cells), in the order of the data."""
        return np.eye(len(self.names))[self.codes]

    def count_subjects(self, subjects: Codes) -> NDArray[np.intp]:
        """Return the number of distinct `subjects`, which label the rows, in each cell."""
        pairs = np.unique(subjects * len(self.names) + self.codes)
        return np.bincount(pairs % len(self.names), minlength=len(self.names))

    @property
    def mean_row_count(self) -> int:
        """The number of rows of the matrix that hold means."""
        return len(self.names) * self.has_means


class CellFeatures(NamedTuple):
    """The preprocessed views, which keep the effects of the cells."""

    data: Views
    """The fitted rows, with any derived confound columns."""
    design: CellDesign
    values: dict[str, Floats]
    """By view, except a view of cell indicators. A missing value is NaN."""
