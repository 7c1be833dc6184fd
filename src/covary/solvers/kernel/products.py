"""Products with a large kernel or feature matrix, in its precision.

They use NumPy's BLAS, because SciPy's holds the GIL and so cannot serve parallel resamples.
"""

import numpy as np

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import split_columns

_CACHED_VALUE_COUNT = 2**17
_TRIANGLE_BLOCK_WIDTH, _TRIANGLE_CHUNK_VALUE_COUNT = 128, 2**22


def multiply_vectors(matrix: Floats, vectors: Floats) -> Floats:
    """Return `matrix @ vectors` in float64, for a few `vectors` and a row-major `matrix`."""
    vectors = vectors.astype(matrix.dtype, copy=False)
    chunks = split_columns(matrix.shape[1], len(matrix), _CACHED_VALUE_COUNT)
    return np.vstack([matrix[rows] @ vectors for rows in chunks], dtype=float)


def multiply_transposed(matrix: Floats, vectors: Floats) -> Floats:
    """Return `matrix.T @ vectors` in float64."""
    return np.asarray((vectors.T.astype(matrix.dtype, copy=False) @ matrix).T, float)


def multiply_triangle(matrix: Floats, triangle: Floats) -> Floats:
    """Overwrite `matrix` with its product with an upper `triangle`, and return it."""
    for rows in split_columns(matrix.shape[1], len(matrix), _TRIANGLE_CHUNK_VALUE_COUNT):
        for start in range(0, len(triangle), _TRIANGLE_BLOCK_WIDTH)[::-1]:
            stop = start + _TRIANGLE_BLOCK_WIDTH
            matrix[rows, start:stop] = matrix[rows, :stop] @ triangle[:stop, start:stop]
    return matrix
