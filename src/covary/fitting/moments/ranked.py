"""The row products of resamples whose views are ranked within each resample."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.caching import locked_cached_property
from covary.linalg.sorted_columns import copy_transposed
from covary.preprocessing.layout import Layout
from covary.samples.draws import Counts, DrawBatch, DrawKind
from covary.samples.moment_table import MomentTable

_CHUNK_ROW_COUNT = 2_400
"""The products of chunks of this many rows are added in double precision."""
_MAX_KERNEL_WIDTH = 160
"""Up to this many columns, a kernel multiplies the rows faster than BLAS."""
_MIN_FLOAT32_ROW_COUNT = 1_000
"""With fewer distinct rows in a resample, single precision saves no time."""
_MIN_FLOAT32_EIGENVALUE = 0.05
"""If the correlation matrix of the columns has a smaller eigenvalue, double precision is used."""


class _ResampleRanks(NamedTuple):
    """The ranks of all rows in one resample."""

    bound_sums: tuple[NDArray[Any], ...]
    """For each ranked view, as in `Ranks`."""
    subject_count: int


class RankedProducts:
    """Products with the columns of `table`, which holds all subjects of `layout`.

    In single precision the unranked columns are orthogonalised, so that correlated confounds do not
    amplify the rounding error.
    """

    def __init__(self, layout: Layout, table: MomentTable) -> None:
        self._ranks, self._width = list(layout.ranks.values()), table.rows.shape[1]
        ranked_indices = np.r_[*(table.column_slices[view] for view in layout.ranks)]
        unranked_indices = np.delete(np.arange(self._width), ranked_indices)
        self._unranked_columns = copy_transposed(table.rows[:, unranked_indices])
        # The kernels put the unranked columns first.
        positions = np.argsort(np.append(unranked_indices, ranked_indices))
        self._flat_indices = self._width * positions[:, None] + positions
        self._is_lower = np.tri(self._width, dtype=bool)

    @locked_cached_property
    def _float32_factors(self) -> tuple[NDArray[np.float32], Floats] | None:
        """Q′ and R of the unranked columns, or None if all rows require double precision."""
        orthonormal, triangular = np.linalg.qr(self._unranked_columns.T)
        scale = triangular[0, 0]  # the first column remains a column of ones
        basis = np.ascontiguousarray(orthonormal.T * scale, np.float32)
        ranks = _ResampleRanks(tuple(r.bound_sums for r in self._ranks), len(orthonormal))
        product = self._multiply_rows(ranks, basis, np.ones(len(orthonormal), bool))
        return (basis, triangular / scale) if _is_well_conditioned(product) else None

    def compute_products(self, draws: DrawBatch, has_test: bool) -> tuple[Floats, Floats | None]:
        """Return (batch, d, d) products of the training rows and, if `has_test`, the test rows."""
        parts = [np.ascontiguousarray(draws.counts)]
        if has_test and draws.test_masks is not None:
            parts.append(np.ascontiguousarray(draws.test_masks))
        products = np.empty((len(parts), len(draws), self._width, self._width))
        for index, ranks in self._iterate_ranks(parts[0], draws.kind is DrawKind.HALVES):
            part_products = self._multiply_parts(ranks, [part[index] for part in parts])
            products[:, index] = [product.take(self._flat_indices) for product in part_products]
        return products[0], products[1] if len(parts) > 1 else None

    def _iterate_ranks(
        self, counts: Counts, are_halves: bool
    ) -> Iterator[tuple[int, _ResampleRanks]]:
        """Yield the index and the ranks of each resample. Second halves follow by subtraction."""
        subject_counts = counts.sum(axis=1).tolist()
        first_counts = counts[: len(counts) // 2] if are_halves else counts
        iterators = (ranks.iterate_bound_sums(first_counts) for ranks in self._ranks)
        for index, sums in enumerate(zip(*iterators, strict=True)):
            yield index, _ResampleRanks(sums, subject_counts[index])
            if are_halves:
                second = index + len(first_counts)
                complements = [r.bound_sums - x for r, x in zip(self._ranks, sums, strict=True)]
                yield second, _ResampleRanks(tuple(complements), subject_counts[second])

    def _multiply_parts(self, ranks: _ResampleRanks, parts: list[Counts]) -> list[Floats]:
        """Return the product of each of `parts`, the first of which is the training sample."""
        min_row_count = max(_MIN_FLOAT32_ROW_COUNT, 2 * self._width)
        if np.count_nonzero(parts[0]) >= min_row_count and self._float32_factors:
            basis, triangular = self._float32_factors
            products = [self._multiply_rows(ranks, basis, counts) for counts in parts]
            if _is_well_conditioned(products[0]):
                for product in products:
                    product[: len(basis)] = triangular.T @ product[: len(basis)]
                    product[:, : len(basis)] @= triangular
                return products
        return [self._multiply_rows(ranks, self._unranked_columns, counts) for counts in parts]

    def _multiply_rows(
        self, ranks: _ResampleRanks, unranked_columns: NDArray[Any], counts: Counts
    ) -> Floats:
        """Return the product of the rows in `counts`, in the precision of `unranked_columns`."""
        from covary.backend.simd import VECTOR_WIDTH  # Numba is slow to import
        from covary.fitting.moments import ranked_kernels as kernels

        width, dtype = self._width, unranked_columns.dtype
        rows, product = np.flatnonzero(counts).view(np.uintp), np.zeros((width, width))
        factors = np.sqrt(counts[rows].astype(dtype))
        if dtype == np.float32 and width <= _MAX_KERNEL_WIDTH:
            kernels.add_row_products(unranked_columns, *ranks, rows, factors, product)
        else:
            gather = kernels.compress_rows if dtype == np.float32 else kernels.gather_rows
            chunk = np.empty((width, min(len(rows), _CHUNK_ROW_COUNT) + VECTOR_WIDTH), dtype)
            for start in range(0, len(rows), _CHUNK_ROW_COUNT):
                part = slice(start, start + _CHUNK_ROW_COUNT)
                gather(unranked_columns, *ranks, rows[part], factors[part], chunk)
                gathered = chunk[:, : len(rows[part])]
                product += gathered @ gathered.T
        product = np.where(self._is_lower, product, product.T)
        product[0, 0] = counts.sum()  # the squares of rounded square roots are not integers
        return product


def _is_well_conditioned(product: Floats) -> bool:
    """Return whether the non-zero columns of `product` permit single precision."""
    shifted, squares = product.copy(), product.diagonal()
    np.fill_diagonal(shifted, np.where(squares > 0, (1 - _MIN_FLOAT32_EIGENVALUE) * squares, 1))
    try:
        np.linalg.cholesky(shifted)  # unlike SciPy's, it releases the GIL
    except np.linalg.LinAlgError:
        return False
    return True
