"""Short digests of the training rows, with which `replicate` recognises subjects it has seen.

A digest has 40 bits, and a row gets one only if its values carry at least 64 bits, so that the
digest does not determine the row. Digests are sorted and keyed per model, and ids are not used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import shake_256
from typing import Self

import numpy as np
from numpy.typing import NDArray

_DIGEST_BITS, _MIN_ROW_BITS, _MIN_COLUMN_BITS = 40, 64, 3
"""Columns with fewer bits, such as questionnaire items, tend to correlate, and count half."""
_MAX_SAMPLED_ROW_COUNT = 500
_MIN_COVERAGE = 0.99


@dataclass(frozen=True)
class RowDigests:
    """The digests of one training sample."""

    columns: dict[str, NDArray[np.intp]]
    """By view, the indices of the digested features."""
    key: str
    digests: NDArray[np.uint64]
    row_count: int
    """The number of training rows that have a digest."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[np.float64]]) -> Self:
        """Digest a few columns of the widest view, or more if those carry too few bits."""
        views = sorted(arrays, key=lambda view: -arrays[view].shape[1])
        for view_count, column_count in ((1, 16), (1, 64), (len(views), 64)):
            columns = {
                view: np.arange(0, width := arrays[view].shape[1], -(-width // column_count))
                for view in views[:view_count]
            }
            rows = _gather_rows(arrays, columns)
            if (is_digestible := _find_digestible_rows(rows)).mean() >= _MIN_COVERAGE:
                break
        # A key from the data's checksum is reproducible, and differs between training samples.
        key = shake_256(rows.view(np.uint32).sum(axis=0, dtype=np.uint64).tobytes()).hexdigest(16)
        digests = np.sort(_hash_rows(rows, key)[is_digestible])
        return cls(columns, key, digests, int(is_digestible.sum()))

    def add_rows(self, arrays: Mapping[str, NDArray[np.float64]]) -> Self:
        """Return the digests with those of a further chunk of training rows."""
        rows = _gather_rows(arrays, self.columns)
        digests = _hash_rows(rows, self.key)[_find_digestible_rows(rows)]
        merged = np.concatenate([self.digests, digests])
        merged.sort(kind="stable")
        return replace(self, digests=merged, row_count=self.row_count + len(digests))

    def find_rows(
        self, arrays: Mapping[str, NDArray[np.float64]], groups: NDArray[np.intp]
    ) -> NDArray[np.bool_]:
        """Return which rows were in training, or share one of `groups` with a row that was.

        `arrays` have the training columns.
        """
        is_match = np.isin(_hash_rows(_gather_rows(arrays, self.columns), self.key), self.digests)
        return np.isin(groups, groups[is_match])


def _gather_rows(
    arrays: Mapping[str, NDArray[np.float64]], columns: Mapping[str, NDArray[np.intp]]
) -> NDArray[np.float32]:
    """Return the columns in single precision, with one bit pattern for NaN and one for zero."""
    with np.errstate(over="ignore"):
        rows = np.hstack([arrays[v][:, c] for v, c in columns.items()], dtype=np.float32)
    rows += np.float32(0)
    return np.fmin(rows, np.float32(np.inf), out=rows)


def _find_digestible_rows(rows: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Add up each column's collision entropy over the cells that are not its commonest value."""
    sample = np.sort(rows[:: -(-len(rows) // _MAX_SAMPLED_ROW_COUNT)].T, axis=1)
    is_start = np.ones(sample.shape, bool)
    is_start[:, 1:] = sample[:, 1:] != sample[:, :-1]
    starts = np.flatnonzero(is_start)
    counts, columns = np.diff(starts, append=sample.size), starts // sample.shape[1]
    counts[np.isinf(sample.ravel()[starts])] = 0
    order = np.lexsort((counts, columns))
    modes = order[np.cumsum(is_start.sum(axis=1)) - 1]
    mode_values = np.where(counts[modes] > 1, sample.ravel()[starts[modes]], np.inf)
    counts[modes] = 0
    totals = np.bincount(columns, counts)
    bits = np.log2((1 + totals * (totals - 1)) / (2 + np.bincount(columns, counts * (counts - 1))))
    bits = np.maximum(0, np.where(bits < _MIN_COLUMN_BITS, bits / 2, bits))
    is_informative = (rows != mode_values.astype(np.float32)) & (rows != np.inf)
    return is_informative.astype(np.float32) @ bits.astype(np.float32) >= _MIN_ROW_BITS


def _hash_rows(rows: NDArray[np.float32], key: str) -> NDArray[np.uint64]:
    """Return the leading bits of a multilinear hash of each row's words, modulo 2⁶⁴."""
    multipliers = np.frombuffer(shake_256(key.encode()).digest(8 * rows.shape[1]), "<u8")
    return np.einsum("ij,j->i", rows.view(np.uint32), multipliers) >> np.uint64(64 - _DIGEST_BITS)
