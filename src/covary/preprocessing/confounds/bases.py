"""Orthonormal bases of each view's confounds."""

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.views import Views
from covary.preprocessing.layout import code_confounds
from covary.samples.basis import build_orthonormal_basis


class ConfoundBases:
    """The coded confounds of each view, from which bases are computed for any subset of rows."""

    def __init__(self, data: Views) -> None:
        confound_blocks, _, blocks = code_confounds(data)
        self._row_count = len(data)
        self._blocks_by_view = {v: confound_blocks.get(v) for v in data.names}
        self._coded_blocks = {
            block: [] if block is None else [blocks[block]]
            for block in self._blocks_by_view.values()
        }

    def compute_bases(self, rows: NDArray[np.intp] | None = None) -> dict[str, Floats]:
        """Return, by view, the `build_orthonormal_basis` of its confounds in `rows` (default: all
        rows).
        """
        selection, row_count = (slice(None), self._row_count) if rows is None else (rows, len(rows))
        bases = {
            block: build_orthonormal_basis([part[selection] for part in parts], row_count)
            for block, parts in self._coded_blocks.items()
        }
        return {view: bases[block] for view, block in self._blocks_by_view.items()}
