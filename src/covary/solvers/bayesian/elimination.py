"""Compiled Gaussian elimination of small matrices that need no pivoting.

That includes positive definite and diagonally dominant matrices. At 20 rows, a LAPACK call takes
several times as long.
"""

import numpy as np

from covary.backend.arrays import Floats
from covary.solvers.compilation import compile_kernel


@compile_kernel
def eliminate_rows(matrix: Floats) -> tuple[Floats, float]:
    """Return the inverse of L in `matrix` = LU, and the log determinant, which must be real.

    L has a unit diagonal. The upper triangle of `matrix` is overwritten with U.
    """
    size = len(matrix)
    lower_inverse, log_det = np.zeros((size, size)), 0.0
    for pivot in range(size):
        lower_inverse[pivot, pivot] = 1.0
        log_det += np.log(matrix[pivot, pivot])
        for row in range(pivot + 1, size):
            multiplier = matrix[row, pivot] / matrix[pivot, pivot]
            for column in range(size):
                matrix[row, column] -= multiplier * matrix[pivot, column]
                lower_inverse[row, column] -= multiplier * lower_inverse[pivot, column]
    return lower_inverse, log_det


@compile_kernel
def invert_matrix(matrix: Floats) -> tuple[Floats, float]:
    """Return the inverse and the log determinant of `matrix`, which is overwritten."""
    inverse, log_det = eliminate_rows(matrix)
    size = len(matrix)
    for row in range(size - 1, -1, -1):
        for later_row in range(row + 1, size):
            multiplier = matrix[row, later_row]
            for column in range(size):
                inverse[row, column] -= multiplier * inverse[later_row, column]
        for column in range(size):
            inverse[row, column] /= matrix[row, row]
    return inverse, log_det
