"""Hash all that determines a run's results, with the same digest in every process."""

import pickle
from hashlib import sha256
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

DigestCache = dict[int, tuple[Any, bytes]]
"""Each array and its digest, by the array's id. The reference prevents reuse of that id."""
FINGERPRINT_ERRORS = (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError)
"""What `compute_fingerprint` raises for a value that cannot be pickled."""


class _Hasher(pickle.Pickler):
    def __init__(self, digests: DigestCache) -> None:
        self.digest, self._digests = sha256(), digests
        super().__init__(SimpleNamespace(write=self.digest.update), protocol=5)
        self.fast = True  # no memo, so that equal and identical objects have the same digest

    def _hash_array(self, array: Any) -> bytes:
        if id(array) not in self._digests:
            digest = sha256(f"{array.dtype.str}{array.shape}".encode())
            rows = np.atleast_1d(array.T if array.flags.f_contiguous and array.ndim > 1 else array)
            digest.update(bytes([array.flags.f_contiguous]))
            step = max(1, 2**22 // max(1, rows[:1].size))
            for start in range(0, len(rows), step):
                digest.update(np.ascontiguousarray(rows[start : start + step]).view(np.uint8).data)
            self._digests[id(array)] = array, digest.digest()
        return self._digests[id(array)][1]

    def persistent_id(self, value: Any) -> Any:
        """Return a substitute for a value whose pickle has irrelevant or too little content."""
        if isinstance(value, np.ndarray):
            return (
                ["objects", value.tolist()] if value.dtype.kind in "OT" else self._hash_array(value)
            )
        if isinstance(value, pd.Index):
            return [str(value.dtype), value.tolist()]
        if isinstance(value, pd.Series):
            return [
                str(value.dtype),
                getattr(value.dtype, "categories", None),
                value.index,
                value.to_numpy(),
            ]
        if isinstance(value, pd.DataFrame):
            if value.shape[1] > 100 and set(value.dtypes) == {np.dtype(float)}:
                return [value.index, value.columns, value.to_numpy()]
            return [
                value.index,
                value.columns,
                [column.reset_index(drop=True) for _, column in value.items()],
            ]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, FunctionType) or (
            isinstance(value, type) and value.__module__ == "__main__"
        ):
            # User-defined code may have changed although its name has not.
            return [
                cloudpickle.dumps(value),
                getattr(getattr(value, "__code__", None), "co_code", b""),
            ]
        if hasattr(value, "get_params") and not isinstance(value, type):
            return [type(value), value.get_params(deep=False) | {"n_jobs": None}]
        return None


def compute_fingerprint(value: Any, digests: DigestCache) -> str:
    """Return a hexadecimal digest of `value`. An estimator is hashed by its parameters only."""
    (hasher := _Hasher(digests)).dump(value)
    return hasher.digest.hexdigest()[:32]
