"""Whitened cross-products of several views, for a batch of null transforms."""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import chain
from operator import mul
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.data.connections import ConnectionGraph, Pair
from covary.data.views import Views
from covary.execution import choose_batch_size
from covary.linalg.column_chunks import Float32Array
from covary.linalg.regression import residualize_columns
from covary.nulls.null_data import PermutedView, draw_group_transforms
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.resampling.bucket_flips import BucketFlipScheme
from covary.resampling.permutations import ResamplingScheme, apply_transforms
from covary.samples.basis import build_orthonormal_basis
from covary.samples.buckets import BucketFlips

_CHUNK_ROW_COUNT = 256
"""A chunk of this many rows fits in the CPU cache, and BLAS multiplies it without packing."""
_RIDGE = 1e-6
"""It suppresses a column that the confounds explain, as they can after a null transform."""
type _RawProducts = tuple[dict[Pair, Any], dict[str, Any]]
"""The transformed views' products with each other, and with the basis of all confounds."""


class _ViewResiduals:
    """A view's residuals in float32, with the arrays that remove its confounds again."""

    def __init__(
        self,
        scores: Floats,
        is_whitened: bool,
        view_basis: Floats,
        joint_basis: Floats,
        permuted_view: PermutedView | None,
    ) -> None:
        residuals, self.is_whitened = residualize_columns(scores, view_basis), is_whitened
        if is_whitened:
            factor = np.linalg.cholesky(
                residuals.T @ residuals + _RIDGE * np.eye(residuals.shape[1])
            )
            residuals = solve_triangular(factor, residuals.T, lower=True, check_finite=False).T
        rows = permuted_view.adjust_residuals(residuals) if permuted_view else residuals
        self.residuals, self.rows = (np.ascontiguousarray(v, np.float32) for v in (residuals, rows))
        self.squared_norms = np.vecdot(residuals.T, residuals.T)
        self.gram = rows.T @ rows if is_whitened else np.vecdot(rows.T, rows.T)
        self.confound_projection = (
            joint_basis.T @ view_basis @ (view_basis.T @ joint_basis)
        ).astype(np.float32)
        """The projection on the view's confounds, in the basis of all views' confounds."""

    def compute_rescaling(self, projections: Float32Array) -> Float32Array:
        """Return matrices that whiten the residuals again, or factors that restore their norms.

        The matrices are triangular, so they also whiten any leading columns.
        """
        if not self.is_whitened:
            residual_gram = self.gram - np.einsum("bij,bij->bj", projections, projections)
            scale_factors = np.sqrt(self.squared_norms) * compute_inverse_sqrt(
                residual_gram, residual_gram > _RIDGE * self.gram
            )
            return scale_factors[..., None].astype(np.float32)
        residual_gram = (
            self.gram - projections.mT @ projections + 10 * _RIDGE * np.eye(len(self.gram))
        )
        return np.linalg.inv(np.linalg.cholesky(residual_gram)).astype(np.float32)


class MultisetCrossProducts:
    """Transform each group of views, remove the confounds again, and multiply the views.

    `scores` are by view, and their products are whitened covariances. If `is_whitened`, each view's
    scores are orthonormal.
    """

    def __init__(
        self,
        scores: Mapping[str, Floats],
        is_whitened: bool,
        data: Views,
        resampling_scheme: ResamplingScheme,
        links: ConnectionGraph,
        view_groups: list[list[str]],
    ) -> None:
        bases = ConfoundBases(data).compute_bases()
        distinct_bases = {id(basis): basis[:, 1:] for basis in bases.values() if basis.shape[1] > 1}
        joint_basis = build_orthonormal_basis(list(distinct_bases.values()), len(data))
        self.widths = {view: table.shape[1] for view, table in scores.items()}
        permuted_views = {
            v: PermutedView(data, resampling_scheme, self.widths, view=v)
            for group in view_groups
            for v in group
        }
        to_coefficients = resampling_scheme.to_coefficients
        joint_basis = resampling_scheme.to_coefficients(joint_basis)
        self._views = {
            view: _ViewResiduals(
                to_coefficients(table),
                is_whitened,
                to_coefficients(bases[view]),
                joint_basis,
                permuted_views.get(view),
            )
            for view, table in scores.items()
        }
        self._is_exchangeable = resampling_scheme.scheme != "flip" and joint_basis.shape[1] == 1
        self._has_equal_confounds = all(
            basis.shape == joint_basis.shape for basis in bases.values()
        )
        self._joint_basis = joint_basis.astype(np.float32)
        self._links = links
        self._view_groups = view_groups
        self._resampling_scheme = permuted_views[view_groups[0][0]].resampling_scheme
        self.confound_rank = joint_basis.shape[1]
        total_width = sum(self.widths.values())
        self.batch_size = choose_batch_size(
            16 * (_CHUNK_ROW_COUNT * total_width + total_width**2)
            + 8 * len(data) * len(view_groups),
            256,
        )
        self._slice_size = self.batch_size
        if isinstance(resampling_scheme, BucketFlipScheme):
            gather_rows = resampling_scheme.layout.gather_rows
            self._joint_basis = gather_rows(self._joint_basis)
            for residuals in self._views.values():
                residuals.rows = gather_rows(residuals.rows)
            entry_count = sum(self.widths[a] * self.widths[b] for a, b in links.pairs)
            entry_count += total_width * self.confound_rank
            self.batch_size = resampling_scheme.choose_batch_size(4 * entry_count)

    def get_max_norm(self, view: str) -> float:
        """Return the largest column norm of `view`, or 1 if all of its columns are zero."""
        return float(self._views[view].squared_norms.max()) ** 0.5 or 1.0

    def compute_observed(self) -> dict[Pair, Float32Array]:
        """Return the cross-products of the untransformed data, as a batch of one."""
        return {
            (a, b): (self._views[a].residuals.T @ self._views[b].residuals)[None]
            for a, b in self._links.pairs
        }

    def iterate_products(self, batch: range) -> Iterator[dict[Pair, Float32Array]]:
        """Yield slices of `batch` by connected pair: (slice, first's columns, second's columns)."""
        scheme = self._resampling_scheme
        products, projections = (
            self._multiply_buckets(scheme, batch)
            if isinstance(scheme, BucketFlipScheme)
            else self._multiply_rows(batch)
        )
        if self._is_exchangeable:
            yield products
            return
        for start in range(0, len(batch), self._slice_size):
            part = slice(start, start + self._slice_size)
            # An array without a batch axis belongs to views that are not transformed.
            yield self._remove_confounds(
                {
                    pair: values[part] if values.ndim > 2 else values
                    for pair, values in products.items()
                },
                {
                    v: values[part] if values.ndim > 2 else values
                    for v, values in projections.items()
                },
            )

    def _multiply_buckets(self, scheme: BucketFlipScheme, batch: range) -> _RawProducts:
        flips_by_view: dict[str, BucketFlips] = {}
        for index, group in enumerate(self._view_groups):
            flips_by_view |= dict.fromkeys(group, scheme.draw_transforms(batch, index))

        def multiply(first: Float32Array, second: Float32Array, *views: str) -> Float32Array:
            if flips := [flips_by_view[view] for view in views if view in flips_by_view]:
                return reduce(mul, flips).compute_products(first, second)
            return first[scheme.layout.is_row].T @ second[scheme.layout.is_row]

        rows = {view: residuals.rows for view, residuals in self._views.items()}
        products = {(a, b): multiply(rows[a], rows[b], a, b) for a, b in self._links.pairs}
        return products, {view: multiply(self._joint_basis, rows[view], view) for view in rows}

    def _multiply_rows(self, batch: range) -> _RawProducts:
        transforms = draw_group_transforms(self._resampling_scheme, batch, len(self._view_groups))
        transforms_by_view = {
            view: transforms[:, index]
            for index, group in enumerate(self._view_groups)
            for view in group
        }
        products: dict[Pair, Any] = dict.fromkeys(self._links.pairs, 0)
        joint_projections: dict[str, Any] = (
            {} if self._is_exchangeable else dict.fromkeys(self._views, 0)
        )
        for start in range(0, transforms.shape[-1], _CHUNK_ROW_COUNT):
            rows = slice(start, start + _CHUNK_ROW_COUNT)
            tables = {
                view: apply_transforms(residuals.rows, transforms_by_view[view], rows)
                if view in transforms_by_view
                else residuals.rows[rows]
                for view, residuals in self._views.items()
            }
            for a, b in products:
                products[a, b] += tables[a].mT @ tables[b]
            for view in joint_projections:
                joint_projections[view] += self._joint_basis[rows].T @ tables[view]
        return products, joint_projections

    def _remove_confounds(
        self, products: dict[Pair, Any], joint_projections: dict[str, Any]
    ) -> dict[Pair, Float32Array]:
        view_projections = {
            view: self._views[view].confound_projection @ projection
            for view, projection in joint_projections.items()
        }
        rescalings = {
            view: self._views[view].compute_rescaling(view_projections[view])
            for view in chain(*self._view_groups)
        }
        for (a, b), product in products.items():
            product -= joint_projections[a].mT @ joint_projections[b]
            if not self._has_equal_confounds:
                product += (joint_projections[a] - view_projections[a]).mT @ (
                    joint_projections[b] - view_projections[b]
                )
            products[a, b] = self._rescale_product(
                rescalings, a, self._rescale_product(rescalings, b, product.mT).mT
            )
        return products

    def _rescale_product(
        self, rescalings: Mapping[str, Float32Array], view: str, product: Float32Array
    ) -> Float32Array:
        if view not in rescalings:
            return product
        return (
            rescalings[view] @ product
            if self._views[view].is_whitened
            else rescalings[view] * product
        )
