"""Identify the features that a fit did not analyse, because they were filtered out or constant."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.fitting.mode_arrays import QUANTITIES, ModeArrays
from covary.fitting.protocol import BatchModel

DROPPED = "dropped"


def find_dropped_features(model: BatchModel, view: str) -> NDArray[np.bool_]:
    """Return a mask of the features of `view` that the fitted `model` did not analyse."""
    arrays = {(name, view): getattr(model, f"{name}s_")[view].to_numpy() for name in QUANTITIES}
    return find_empty_rows(arrays, view)


def find_empty_rows(arrays: ModeArrays, view: str) -> NDArray[np.bool_]:
    """Return a mask of the features whose weights and loadings are exactly 0 in every mode.

    Preprocessing multiplies a dropped feature by 0, whereas a feature that a sparse model does
    not select still has a loading. No feature counts as dropped in a view that is entirely 0.
    """
    is_empty = ~np.any([np.any(arrays[name, view], axis=-1) for name in QUANTITIES], axis=0)
    return is_empty & ~is_empty.all()


def mask_rows(table: pd.DataFrame, is_dropped: NDArray[np.bool_]) -> pd.DataFrame:
    """Return `table` with NaN in the rows of dropped features."""
    return table.mask(np.broadcast_to(is_dropped[:, None], table.shape))
