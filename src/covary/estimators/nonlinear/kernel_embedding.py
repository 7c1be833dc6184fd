"""Represent one view for the kernel solver: by features of its kernel, or in dual form."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular

from covary.backend.arrays import Floats
from covary.core.diagnostics import get_batch_cache
from covary.core.memory import check_memory
from covary.data.views import Views
from covary.estimators.nonlinear.kernel_functions import (
    CHUNK_VALUE_COUNT,
    LINEAR,
    PRECOMPUTED,
    PSD_KERNELS,
    Landmarks,
    compute_default_gamma,
    compute_feature_map,
)
from covary.linalg.column_chunks import split_columns
from covary.samples.rows import RowSample
from covary.solvers.kernel.factors import factorize_kernel
from covary.solvers.kernel.products import multiply_triangle
from covary.solvers.kernel.views import DualView, FeatureView, KernelView, MappedFeatureView
from covary.solvers.shrinkage import estimate_shrinkage

AUTO_RIDGE_FACTOR = 0.05
"""The automatic ridge is this factor times the kernel's variance, over √subjects."""
_MIN_UNROTATED_SHRINKAGE = 1e-4
_MIN_DUAL_ROW_COUNT = 600
"""With fewer rows, a Cholesky factor is as fast as the dual form."""
_MIN_DUAL_SHRINKAGE_FACTOR, _MIN_DUAL_VARIANCE = 0.005, 1e-4
"""The dual form requires a shrinkage of this factor over √rows, and a kernel of this variance."""
_MIN_ROWS_PER_LANDMARK = 3
"""With this many, it is faster to map the moments of a kernel to features than its rows."""
_MAX_MAPPING_ERROR = 0.03
"""The limit on the estimated rounding error of mapped moments, relative to the shrinkage. The
actual error can be ten times the estimate, and makes the metric singular if it reaches 1."""
_PRECONDITIONER_RANK_FACTOR = 6
"""A rank of this factor times √rows bounds the condition number under the automatic ridge."""
_MIN_LANDMARK_PIVOT, _MIN_FLOAT32_PIVOT = 1e-7, 1e-3
"""The smallest Cholesky pivots of the landmarks' kernel, whose values are at most 1, with which its
rank is unambiguous, and with which float32 suffices."""


class KernelEmbedding(NamedTuple):
    """A view in its kernel's space."""

    kernel_view: KernelView
    landmarks: Landmarks | None
    to_duals: Any
    """Maps the solver's weights to those of the landmarks, or of a linear view's inputs."""


class Optimizations(NamedTuple):
    """The faster forms that an embedding may take. With any of them, a fit may not converge."""

    dual_form: bool = False
    float32: bool = False
    mapped_moments: bool = False


class EmbeddingOptions(NamedTuple):
    """One view's parameters, and the forms that its embedding may take."""

    kernel: Any
    gamma: float | None
    kernel_params: Mapping[str, Any]
    shrinkage: Any
    optimizations: Optimizations


def embed_view(
    view: str,
    table: Floats,
    basis: Floats,
    landmark_rows: NDArray[np.intp],
    data: Views,
    options: EmbeddingOptions,
) -> KernelEmbedding:
    """Return the embedding of `table`, which the caller must not modify, on the confound `basis`.

    A batch of null transforms embeds its fixed view once: an embedding is reused if the
    previous resample of the batch had the same inputs.
    """
    cache, kernel = get_batch_cache(), options.kernel
    if cache is None or callable(kernel) or kernel == PRECOMPUTED:
        return _build_embedding(view, table, basis, landmark_rows, data, options)
    key, arrays = (embed_view, view), (landmark_rows, basis, table)
    cached_options, cached_arrays, embedding = cache.pop(key, (None, (), None))
    if cached_options != options or not all(map(np.array_equal, cached_arrays, arrays)):
        del embedding, cached_arrays  # to free their memory first
        embedding = _build_embedding(view, table, basis, landmark_rows, data, options)
    cache[key] = options, arrays, embedding
    return cast(KernelEmbedding, embedding)


def _build_embedding(
    view: str,
    table: Floats,
    basis: Floats,
    rows: NDArray[np.intp],
    data: Views,
    options: EmbeddingOptions,
) -> KernelEmbedding:
    n, kernel, shrinkage = len(table), options.kernel, options.shrinkage
    if kernel == LINEAR:
        shrinkage = estimate_shrinkage(table) if shrinkage == "auto" else shrinkage
        return embed_linear_view(table, basis, shrinkage)
    description = f"A kernel of {n:,} subjects and {len(rows):,} landmarks"
    byte_count = 8 * len(rows) * (len(data.names) * (n + len(rows)) + 3 * len(rows))
    check_memory(byte_count, description, "Set a smaller n_landmarks.")
    settings, gamma = dict(options.kernel_params), compute_default_gamma(kernel, table)
    settings |= {} if gamma is None else {"gamma": float(options.gamma or gamma)}
    landmarks = Landmarks.from_table(view, kernel, settings, table, rows, data)
    if len(rows) < n or kernel not in PSD_KERNELS:
        embedding = embed_with_landmarks(landmarks, rows, table, basis, options)
    elif options.optimizations.dual_form and (
        dual_embedding := embed_in_dual_form(landmarks, table, basis, options)
    ):
        embedding = dual_embedding
    else:
        embedding = embed_by_cholesky(kernel, landmarks, basis)
    kernel_view = embedding.kernel_view
    kernel_view.shrinkage = _resolve_shrinkage(shrinkage, kernel_view.variance, n)
    return embedding


def _resolve_shrinkage(shrinkage: Any, variance: float, row_count: int) -> float:
    ridge = AUTO_RIDGE_FACTOR * max(variance, 1e-100) / row_count**0.5
    return float(ridge / (1 + ridge) if shrinkage == "auto" else shrinkage)


def embed_linear_view(table: Floats, basis: Floats, shrinkage: float) -> KernelEmbedding:
    """Return the columns of `table`, or its principal components if its metric may be singular."""
    to_duals: Any
    if shrinkage >= _MIN_UNROTATED_SHRINKAGE and table.shape[1] < len(table):
        features, to_duals = table - table.mean(axis=0), np.asarray
    else:
        sample, axes = RowSample.from_blocks({"": table}).rotate_block("")
        features, to_duals = sample.blocks[""], axes.map_to_features
    kernel_view = FeatureView(features, basis)
    kernel_view.shrinkage = shrinkage
    return KernelEmbedding(kernel_view, None, to_duals)


def embed_with_landmarks(
    landmarks: Landmarks,
    rows: NDArray[np.intp],
    table: Floats,
    basis: Floats,
    options: EmbeddingOptions,
) -> KernelEmbedding:
    """Return the Nyström features for the `landmarks`, which are `rows` of `table`.

    They are float32 only if the landmarks' kernel is well-conditioned.
    """
    kernel, optimizations = options.kernel, options.optimizations
    centered_kernel = landmarks.compute_centered_kernel(kernel, table[rows])
    if kernel in PSD_KERNELS and len(rows) > 1:
        # Centring makes the last landmark a linear combination of the others.
        factor, pivots = factorize_kernel(centered_kernel[:-1, :-1].copy())
        triangle = factor[pivots]
        min_pivot = triangle.diagonal().min() ** 2
        if 2 * len(pivots) > len(rows) and min_pivot > _MIN_LANDMARK_PIVOT:
            dtype = (
                np.float32 if optimizations.float32 and min_pivot > _MIN_FLOAT32_PIVOT else float
            )
            mapping = lapack.dtrtri(triangle.T, overwrite_c=True)[0].astype(dtype, order="C")
            maps_moments = optimizations.mapped_moments and _can_map_moments(
                centered_kernel, mapping, len(table), options.shrinkage
            )
            return _embed_with_triangular_map(
                kernel, landmarks, table, basis, mapping, pivots, maps_moments
            )
    mapping = compute_feature_map(centered_kernel)
    features = landmarks.multiply_kernel(kernel, table, mapping)
    return KernelEmbedding(FeatureView(features, basis), landmarks, mapping.dot)


def _can_map_moments(
    centered_kernel: Floats, mapping: Floats, row_count: int, shrinkage: Any
) -> bool:
    """Return whether it is faster and precise enough to apply `mapping` to second moments."""
    if row_count < _MIN_ROWS_PER_LANDMARK * len(mapping):
        return False
    # Each moment's rounding error is relative to the kernel's values, and `mapping` amplifies it.
    kernel_scale, amplification = (np.vdot(x, x) / len(x) for x in (centered_kernel, mapping))
    error = float(np.finfo(mapping.dtype).eps * kernel_scale * amplification)
    variance = float(centered_kernel.diagonal().mean())
    return error <= _MAX_MAPPING_ERROR * _resolve_shrinkage(shrinkage, variance, row_count)


def _embed_with_triangular_map(
    kernel: Any,
    landmarks: Landmarks,
    table: Floats,
    basis: Floats,
    mapping: Floats,
    pivots: NDArray[np.intp],
    maps_moments: bool,
) -> KernelEmbedding:
    """Return a rotation of the Nyström features, in the precision of `mapping`.

    `mapping` is the inverse of the upper Cholesky factor of the centred kernel at `pivots`. It
    needs no eigendecomposition, and half the multiplications of a full map.
    """
    landmark_count, rank = len(landmarks.rows), len(pivots)
    order = np.append(pivots, np.setdiff1d(np.arange(landmark_count), pivots))
    pivoted_landmarks = landmarks.select_rows(order)
    values = np.empty((len(table), rank), mapping.dtype)
    for rows in split_columns(landmark_count, len(table), CHUNK_VALUE_COUNT):
        chunk = pivoted_landmarks.compute_kernel(kernel, table[rows], mapping.dtype.type)
        np.subtract(chunk[:, :rank], chunk.mean(axis=1, keepdims=True), out=values[rows])

    def compute_duals(weights: Floats) -> Floats:
        duals = np.zeros((landmark_count, weights.shape[1]))
        duals[pivots] = mapping @ weights
        return duals - duals.mean(axis=0)

    if maps_moments:
        return KernelEmbedding(MappedFeatureView(values, basis, mapping), landmarks, compute_duals)
    features = multiply_triangle(values, mapping)
    return KernelEmbedding(FeatureView(features, basis), landmarks, compute_duals)


def embed_by_cholesky(kernel: Any, landmarks: Landmarks, basis: Floats) -> KernelEmbedding:
    """Return the Cholesky features of a positive semi-definite kernel of all subjects."""
    features, pivots = factorize_kernel(landmarks.compute_symmetric_kernel(kernel))
    to_duals = partial(solve_triangular, features[pivots], trans=1, lower=True, check_finite=False)
    return KernelEmbedding(FeatureView(features, basis), landmarks.select_rows(pivots), to_duals)


def embed_in_dual_form(
    landmarks: Landmarks, table: Floats, basis: Floats, options: EmbeddingOptions
) -> KernelEmbedding | None:
    """Return the dual form of a positive semi-definite kernel of all subjects.

    Return None if a Cholesky factor is faster, or is needed for accuracy.
    """
    n, shrinkage = len(table), options.shrinkage
    if n < _MIN_DUAL_ROW_COUNT or (
        shrinkage != "auto" and shrinkage < _MIN_DUAL_SHRINKAGE_FACTOR / n**0.5
    ):
        return None
    rows = np.random.default_rng(0).permutation(n)[: int(_PRECONDITIONER_RANK_FACTOR * n**0.5)]
    subset = landmarks.select_rows(rows)
    row_options = options._replace(
        optimizations=options.optimizations._replace(mapped_moments=False)
    )
    approximation = embed_with_landmarks(subset, rows, table, basis, row_options).kernel_view
    assert isinstance(approximation, FeatureView)
    if approximation.table.shape[1] < len(rows) / 2 or approximation.variance < _MIN_DUAL_VARIANCE:
        return None
    matrix = landmarks.compute_symmetric_kernel(options.kernel, approximation.dtype.type)
    kernel_view = DualView(matrix, basis, approximation)
    return KernelEmbedding(kernel_view, landmarks, np.asarray)
