"""Numba kernels for the steps that are fitted again on the rows of each resample.

Import this module only where resamples are computed, because Numba is slow to import. Index arrays
are unsigned, so that the kernels do not test for negative indices.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.solvers.compilation import compile_kernel

type Indices = NDArray[np.unsignedinteger[Any]]
type Words = NDArray[np.uint64]
type Table = NDArray[np.floating[Any]]


@compile_kernel
def sum_level_bounds(
    order: Indices, sorted_levels: Indices, levels: Indices, counts: Words, out: Indices
) -> None:
    """Set `out` (resamples, columns, rows) to the count below each value plus that up to it.

    The index arrays are (columns, rows). Each word of `counts` has a bit field for each resample,
    as wide as an item of `out`, so that one addition serves all resamples.
    """
    column_count, row_count = order.shape
    lower, sums = np.zeros(row_count + 1, np.uint64), np.empty(row_count, np.uint64)
    upper = lower[1:]
    for column in range(column_count):
        rows, column_levels, total = order[column], sorted_levels[column], np.uint64(0)
        for position in range(row_count):
            total += counts[rows[position]]
            upper[column_levels[position]] = total
        column_levels = levels[column]
        for row in range(row_count):
            sums[row] = lower[column_levels[row]] + upper[column_levels[row]]
        for resample in range(len(out)):
            target, shift = out[resample, column], np.uint64(8 * out.itemsize * resample)
            for row in range(row_count):
                target[row] = sums[row] >> shift


@compile_kernel
def predict_cells(
    basis: Table, coefficients: Table, starts: Indices, columns: Indices, out: Table
) -> None:
    """Set `out` to the predictions of the cells that `starts` and `columns` list in CSR format.

    `basis` is (rows, predictors), and `coefficients` are (table columns, predictors).
    """
    for row in range(len(basis)):
        for cell in range(starts[row], starts[row + 1]):
            column, prediction = columns[cell], 0.0
            for index in range(basis.shape[1]):
                prediction += basis[row, index] * coefficients[column, index]
            out[cell] = prediction


@compile_kernel
def multiply_cell_updates(
    table: Table, counts: Table, starts: Indices, columns: Indices, updates: Table, out: Table
) -> None:
    """Add S′W(T + S / 2) to `out`: T is `table`, W has the `counts`, and S the sparse `updates`.

    That matrix plus its transpose is the change in T′WT when S is added to T.
    """
    width = table.shape[1]
    midpoint = np.empty(width)
    for row in range(len(table)):
        start, stop, count = starts[row], starts[row + 1], counts[row]
        if count == 0 or start == stop:
            continue
        for index in range(width):
            midpoint[index] = table[row, index]
        for cell in range(start, stop):
            midpoint[columns[cell]] += 0.5 * updates[cell]
        for cell in range(start, stop):
            column, factor = columns[cell], count * updates[cell]
            for index in range(width):
                out[column, index] += factor * midpoint[index]


@compile_kernel
def select_sorted_rows(
    values: Table, rows: Indices, bounds: Indices, out_values: Table, out_rows: Indices
) -> None:
    """Copy the sorted `values` and their `rows`, both (columns, rows), for a resample.

    Row i becomes the rows from `bounds[i]` to `bounds[i + 1]`. The outputs have one extra entry in
    each column, so that a row can be written before it is known to be absent.
    """
    one = np.uint64(1)
    for column in range(len(values)):
        target_values, target_rows, position = out_values[column], out_rows[column], np.uint64(0)
        for index in range(values.shape[1]):
            value, row = values[column, index], np.uint64(rows[column, index])
            start, count = bounds[row], bounds[row + one] - bounds[row]
            target_values[position], target_rows[position] = value, start
            if count > one:
                for offset in range(one, count):
                    target_values[position + offset] = value
                    target_rows[position + offset] = start + offset
            position += count


@compile_kernel
def sum_site_squares(residuals: Table, sites: NDArray[np.intp], weights: Table, out: Table) -> None:
    """Add each row's squared `residuals` times its weight to its site's row of `out`."""
    for row in range(len(residuals)):
        source, target, weight = residuals[row], out[sites[row]], weights[row]
        for index in range(len(source)):
            target[index] += weight * source[index] * source[index]


@compile_kernel
def scale_by_site(
    residuals: Table, sites: NDArray[np.intp], factors: Table, out: Table, start: int
) -> None:
    """Set the columns of `out` from `start` on to `residuals` times their site's `factors`."""
    for row in range(len(residuals)):
        source, site_factors, target = residuals[row], factors[sites[row]], out[row, start:]
        for index in range(len(source)):
            target[index] = source[index] * site_factors[index]
