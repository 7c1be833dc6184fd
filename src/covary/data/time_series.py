"""Data whose rows are time points, grouped into runs."""

from copy import copy

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.validation import validate_count
from covary.data.alignment.visits import GroupOrigin
from covary.data.views import Views, check_views

_MIN_BLOCK_COUNT, _ROWS_PER_BLOCK = 20, 20
_MAX_BLOCK_COUNT, _MAX_COSINES_PER_RUN, _MAX_COSINE_COUNT, _MAX_RUN_COUNT = 40, 12, 300, 100


def get_run_codes(data: Views) -> NDArray[np.intp]:
    """Return each row's run, numbered from 0. The groups of `data` define the runs."""
    if data.runs is not None:
        return pd.factorize(data.runs)[0]
    codes = data.group_codes()
    # Groups from the ids are runs only if they are contiguous: equal ids may be equal times.
    are_runs = data.group_origin is GroupOrigin.ARGUMENT or (
        data.group_origin is GroupOrigin.IDS and np.all(np.diff(codes) >= 0)
    )
    return codes if data.groups is not None and are_runs else np.zeros(len(data), np.intp)


def find_lagged_rows(data: Views, lag: int) -> NDArray[np.intp]:
    """Return for each row the index of the row `lag` time points earlier in its run, or -1."""
    order, runs = np.argsort(data.positions, kind="stable"), get_run_codes(data)
    indices = np.searchsorted(data.positions[order], data.positions - lag)
    lagged = order[np.minimum(indices, len(data) - 1)]
    return np.where(
        (data.positions[lagged] == data.positions - lag) & (runs[lagged] == runs), lagged, -1
    )


def split_rows_by_run(data: Views) -> list[NDArray[np.intp]]:
    """Return the row indices of each run, in ascending order."""
    runs = get_run_codes(data)
    return np.split(np.argsort(runs, kind="stable"), np.cumsum(np.bincount(runs))[:-1])


def build_drift_basis(data: Views) -> NDArray[np.float64]:
    """Return orthonormal columns: a constant and the lowest-frequency cosines of each run.

    There are no columns if the data have more than `_MAX_RUN_COUNT` runs.
    """
    runs, run_bases = split_rows_by_run(data), [np.empty((len(data), 0))]
    for rows in runs if len(runs) <= _MAX_RUN_COUNT else ():
        count = 1 + min(_MAX_COSINES_PER_RUN, len(rows) // 20, _MAX_COSINE_COUNT // len(runs))
        run_bases.append(run_basis := np.zeros((len(data), count)))
        run_basis[rows] = np.cos(
            np.outer(np.arange(len(rows)) + 0.5, range(count)) * np.pi / len(rows)
        )
    return (basis := np.hstack(run_bases)) / np.linalg.norm(basis, axis=0)


def group_adjacent_rows(data: Views) -> Views:
    """Return `data` with 20 to 40 blocks of adjacent rows, or of adjacent groups, as its groups."""
    grouped, codes = copy(data), data.group_codes()
    unit_count = int(codes.max()) + 1
    block_count = min(max(_MIN_BLOCK_COUNT, unit_count // _ROWS_PER_BLOCK), _MAX_BLOCK_COUNT)
    blocks = codes * block_count // unit_count
    grouped.groups = pd.DataFrame({"block": blocks}, data.index)
    grouped.group_origin = GroupOrigin.ROW_BLOCKS
    return grouped


def as_series(data: Views, shortest: int = 0) -> Views:
    """Declare that the rows are evenly spaced time points, and that any `groups` are runs.

    Inference functions then resample contiguous blocks, and test against surrogates. There are
    about 40 blocks, or as few as 10 if that is necessary for each to have `shortest` rows.

    Examples
    --------
    >>> import covary
    >>> series = as_series(covary.simulate(400, random_state=0).data)
    >>> covary.permutation_test(covary.CCA(), series, n_resamples=99).scheme
    'phase'
    """
    if check_views(data).is_time_series:
        return data
    if data.coordinates is not None:
        raise InputError("Rows with coordinates are regions, and cannot be a time series.")
    validate_count("shortest", shortest, minimum=0)
    series, runs = copy(data), get_run_codes(data)
    block_length = min(max(shortest, len(data) // _MAX_BLOCK_COUNT), len(data) // 10)
    run_lengths = np.bincount(runs)
    block_counts = np.maximum(1, run_lengths // max(1, block_length))
    block_in_run = (
        pd.Series(runs).groupby(runs).cumcount().to_numpy()
        * block_counts[runs]
        // run_lengths[runs]
    )
    series.runs, series.group_origin = runs, GroupOrigin.ARGUMENT
    series.groups = pd.DataFrame(
        {"block": (np.cumsum(block_counts) - block_counts)[runs] + block_in_run}, data.index
    )
    return series
