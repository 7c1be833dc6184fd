"""One view's kernel: its validation, its default gamma, its values and its feature map."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.validation import validate_choice, validate_count
from covary.data.alignment.features import find_kernel_columns
from covary.data.views import Views
from covary.linalg.column_chunks import split_columns

LINEAR, PRECOMPUTED = "linear", "precomputed"
PSD_KERNELS = ("rbf", "laplacian", "cosine", "chi2")
"""The kernels that are positive semi-definite for all parameter values."""
_INDEFINITE_KERNELS = ("poly", "polynomial", "sigmoid", "additive_chi2")
_KERNELS_WITH_GAMMA = ("rbf", "laplacian", "chi2", "poly", "polynomial", "sigmoid")
_KERNEL_PARAMETERS = {
    "poly": ("degree", "coef0"),
    "polynomial": ("degree", "coef0"),
    "sigmoid": ("coef0",),
}
_EIGENVALUE_TOLERANCE, CHUNK_VALUE_COUNT = 1e-11, 2**20


def check_kernel(kernel: Any) -> None:
    """Raise InputError unless `kernel` is a callable or the name of a kernel."""
    if not callable(kernel):
        validate_choice("kernel", kernel, [*PSD_KERNELS, LINEAR, *_INDEFINITE_KERNELS, PRECOMPUTED])


def check_kernel_parameters(params: Any, kernels: Collection[Any]) -> None:
    """Raise InputError for a parameter that none of `kernels` has. A callable accepts any."""
    if not isinstance(params, Mapping | None):
        raise InputError(f"kernel_params must be a dict, not {params!r}.")
    valid_names = {
        name for k in kernels if not callable(k) for name in _KERNEL_PARAMETERS.get(k, ())
    }
    for name, value in () if any(map(callable, kernels)) else (params or {}).items():
        if name not in valid_names:
            raise InputError(
                f"These kernels have no parameter {name!r}. 'poly' has degree and coef0, and "
                "'sigmoid' coef0."
            )
        (validate_count if name == "degree" else _check_number)(name, value)


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, Real):
        raise InputError(f"{name} must be a number, not {value!r}.")


def compute_default_gamma(kernel: Any, table: Floats) -> float | None:
    """Return about 1 over the mean distance between subjects, in the metric of `kernel`."""
    if callable(kernel) or kernel not in _KERNELS_WITH_GAMMA:
        return None
    sds = table.std(axis=0, ddof=min(1, len(table) - 1))
    distances = {"rbf": 2 * sds @ sds, "laplacian": 2 * sds.sum() / np.sqrt(np.pi)}
    distances["chi2"] = sds.sum() / 2
    return float(1 / (distances.get(kernel, sds @ sds) or 1.0))


@dataclass(frozen=True)
class Landmarks:
    """The subjects that a kernel compares all others with."""

    view: str
    rows: NDArray[Any]
    """Their preprocessed values; or, for a precomputed kernel, their column indices."""
    settings: Mapping[str, Any]
    feature_minima: Floats | None = None
    """The offsets that are subtracted first, for kernels that require non-negative features."""

    @classmethod
    def from_table(
        cls,
        view: str,
        kernel: Any,
        settings: Mapping[str, Any],
        table: Floats,
        rows: Any,
        data: Views,
    ) -> Self:
        """Return the landmarks at `rows` of the training `table`."""
        if kernel == PRECOMPUTED:
            return cls(view, find_kernel_columns(data, view)[rows], settings)
        minima = table.min(axis=0) if kernel in ("chi2", "additive_chi2") else None
        return cls(view, table[rows].copy(), settings, minima)

    def select_rows(self, indices: Any) -> Self:
        """Return the landmarks at `indices`."""
        return replace(self, rows=self.rows[indices])

    def list_disclosures(self) -> list[str]:
        """Describe the subject-level data that a saved kernel model must contain."""
        content = "the prepared values of" if self.rows.ndim == 2 else "a weight for each of"
        return [f"{content} {len(self.rows):,} training subjects in {self.view!r}"]

    @property
    def _rbf_factor(self) -> Floats:
        """Its product with `_append_squared_norms` of a table is -gamma times squared distances."""
        gamma, squared_norms = self.settings["gamma"], np.vecdot(self.rows, self.rows)
        return -gamma * np.column_stack([-2 * self.rows, np.ones(len(self.rows)), squared_norms])

    def compute_kernel(self, kernel: Any, table: Floats, dtype: type = float) -> Floats:
        """Return the kernel matrix, with shape (subjects, landmarks), and `dtype` if it is RBF."""
        if kernel == PRECOMPUTED:
            return table[:, self.rows]
        max_value = float(np.finfo(dtype).max)
        if kernel == "rbf" and (np.abs(factor := _append_squared_norms(table)) < max_value).all():
            exponents = np.matmul(factor, self._rbf_factor.T, dtype=dtype)
            min_exponent = np.log(np.finfo(dtype).tiny) / 3  # subnormal products are slow
            return np.exp(exponents.clip(min_exponent, 0, out=exponents), out=exponents)
        from sklearn.metrics.pairwise import pairwise_kernels  # it is slow to import

        a, b = (
            x if self.feature_minima is None else np.maximum(x - self.feature_minima, 0)
            for x in (table, self.rows)
        )
        if not len(a):
            return np.empty((0, len(b)))
        try:
            if callable(kernel) and _takes_tables(kernel, b, self.settings):
                matrix = np.array(kernel(a, b, **self.settings), dtype=float)
            else:
                matrix = pairwise_kernels(a, b, metric=kernel, filter_params=True, **self.settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"The kernel of {self.view!r} fails: {error}") from error
        if not np.isfinite(matrix).all():
            raise InputError(f"The kernel of {self.view!r} gives values that are not finite.")
        return matrix

    def compute_symmetric_kernel(self, kernel: Any, dtype: type = float) -> Floats:
        """Return the landmarks' matrix of a named, symmetric `kernel`, from its lower triangle."""
        matrix: Floats = np.empty((len(self.rows), len(self.rows)), dtype)
        for rows in split_columns(len(matrix), len(matrix)):
            earlier_landmarks = self.select_rows(slice(rows.stop))
            strip = earlier_landmarks.compute_kernel(kernel, self.rows[rows], dtype)
            matrix[rows, : rows.stop], matrix[: rows.stop, rows] = strip, strip.T
        return matrix

    def multiply_kernel(self, kernel: Any, table: Floats, weights: Floats) -> Floats:
        """Return the kernel matrix times `weights`, in chunks and in the precision of `weights`."""
        product = np.empty((len(table), weights.shape[1]))
        for rows in split_columns(len(self.rows), len(table), CHUNK_VALUE_COUNT):
            product[rows] = self.compute_kernel(kernel, table[rows], weights.dtype.type) @ weights
        return product

    def compute_centered_kernel(self, kernel: Any, landmark_rows: Floats) -> Floats:
        """Return the landmarks' kernel matrix, centred in its rows and columns.

        `landmark_rows` are the landmarks' rows of the table.
        """
        values = self.compute_kernel(kernel, landmark_rows)
        if kernel not in PSD_KERNELS and (
            np.abs(values - values.T).max() > 1e-4 * np.abs(values).max()
        ):
            raise InputError(
                f"The kernel of {self.view!r} is not symmetric. A precomputed one needs each "
                "subject's column under that subject's id."
            )
        values = values - values.mean(axis=0)
        return values - values.mean(axis=1, keepdims=True)


def compute_feature_map(centered_kernel: Floats) -> Floats:
    """Return the (landmarks, features) map that factorises the positive part of the kernel."""
    eigenvalues, vectors = np.linalg.eigh(centered_kernel)
    is_positive = eigenvalues > max(_EIGENVALUE_TOLERANCE * abs(eigenvalues).max(), 0)
    if not is_positive.any():
        return np.zeros((len(centered_kernel), 1))
    vectors = vectors[:, is_positive]
    return (vectors - vectors.mean(axis=0)) / np.sqrt(eigenvalues[is_positive])


def _append_squared_norms(table: Floats) -> Floats:
    """Return `table` with two more columns: each row's squared norm, and ones."""
    return np.column_stack([table, np.vecdot(table, table), np.ones(len(table))])


def _takes_tables(kernel: Any, rows: Any, settings: Mapping[str, Any]) -> bool:
    """Return whether `kernel` takes two tables, as in SVC, instead of two single subjects."""
    test_rows = rows[np.arange(rows.shape[1] % 2 + 2) % len(rows)]
    try:
        return np.shape(kernel(test_rows[:1], test_rows, **settings)) == (1, len(test_rows))
    except InputError:
        raise
    except (ValueError, TypeError, IndexError):
        return False
