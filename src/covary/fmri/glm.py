"""The general linear model of each run, fitted to prewhitened series in the cosine basis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.execution import iterate_batches
from covary.linalg.column_chunks import Float32Array
from covary.linalg.filters import compute_dct, invert_dct
from covary.linalg.regression import residualize_columns
from covary.resampling.surrogates import SURROGATE_SCHEMES

_MAX_SAMPLED_VOXELS, _KNOT_COUNT, _WHITENING_ITERATIONS, _CHUNK_SIZE = 2_000, 7, 6, 1_024
_MIN_RESIDUAL_DOF, _POWER_MATCHING_ITERATIONS = 10, 3


def _orthonormalize_design(design: Floats) -> tuple[Floats, Floats]:
    """Return an orthonormal basis of `design`, and `transform`: `design @ transform = basis`."""
    norms = np.linalg.norm(design, axis=0) + 1e-300
    basis, singular_values, right_vectors = np.linalg.svd(design / norms, full_matrices=False)
    is_retained = singular_values > 1e-7 * singular_values[0]
    return basis[:, is_retained], right_vectors[is_retained].T / singular_values[
        is_retained
    ] / np.maximum(norms, 1e-150)[:, None]


def _estimate_whitening_filter(sample: Floats, design: Floats) -> Floats:
    """Return a smooth scale factor per frequency that whitens the pooled residuals of `sample`.

    The factors are estimated by restricted maximum likelihood. A regression removes its leverage
    from each frequency, mostly from the low ones. Counting only the residual degrees of freedom of
    each frequency avoids underestimating the noise there.
    """
    knot_coordinates = np.sqrt(np.arange(len(design)) / len(design)) * (_KNOT_COUNT - 1)
    spline_basis = np.maximum(0, 1 - np.abs(knot_coordinates[:, None] - np.arange(_KNOT_COUNT)))
    scale_factors = np.ones(len(design))
    differences = np.diff(np.eye(_KNOT_COUNT), axis=0)
    for _ in range(_WHITENING_ITERATIONS):
        basis = _orthonormalize_design(design * scale_factors[:, None])[0]
        residuals = sample * scale_factors[:, None]
        residualize_columns(residuals, basis, in_place=True)
        residuals **= 2
        residual_dofs = np.maximum(1 - np.vecdot(basis, basis), 0)
        power = np.mean(residuals / (residuals.sum(axis=0) + 1e-300), axis=1) * residual_dofs.sum()
        step = np.linalg.solve(
            spline_basis.T * residual_dofs @ spline_basis + 0.1 * differences.T @ differences,
            spline_basis.T @ (power - residual_dofs),
        )
        scale_factors = scale_factors * np.exp(
            -spline_basis @ np.log(np.maximum(1 + step, 0.1)) / 2
        )
    return scale_factors


@dataclass(frozen=True)
class RunFit:
    """The prewhitened design of one run, and each voxel's coefficients on its basis."""

    columns: pd.Index
    design: Floats
    basis: Floats
    """(cosines, rank): an orthonormal basis of the prewhitened design."""
    design_to_basis: Floats
    """(columns, rank): `design @ design_to_basis` is `basis`."""
    coefficients: Float32Array
    """(voxels, rank): the coefficients on `basis`."""

    def compute_contrast_coordinates(self, contrast: pd.Series) -> Floats | None:
        """Return the coordinates in `basis` of the estimator of `contrast`, times its precision.

        The result is None if the run lacks a column of `contrast`.
        """
        if not contrast.index.isin(self.columns).all():
            return None
        weights = contrast.reindex(self.columns, fill_value=0.0).to_numpy()
        coordinates = weights @ self.design_to_basis
        errors = np.abs(self.basis @ coordinates @ self.design - weights)
        error_scales = np.linalg.norm(self.design, axis=0) * np.linalg.norm(coordinates)
        if not coordinates.any() or np.any(errors > 1e-5 * error_scales):
            raise InputError(
                f"The effect of {format_list(contrast.index)} cannot be estimated: in the design, "
                "it is zero or a sum of other columns."
            )
        return coordinates / (coordinates @ coordinates)


def fit_run(
    series: Float32Array, design: pd.DataFrame, whiten: bool, n_jobs: int | None
) -> tuple[RunFit, NDArray[np.bool_]]:
    """Replace `series` (voxels, volumes) with its prewhitened residuals, in place.

    Returns the fit, and a mask of the voxels whose residuals are not zero.
    """
    columns = compute_dct(design.to_numpy(float))
    if len(design) - (rank := _orthonormalize_design(columns)[0].shape[1]) < _MIN_RESIDUAL_DOF:
        raise InputError(
            f"{len(design)} volumes are too few for a design of {rank} columns. Choose fewer "
            "confounds."
        )
    sample = compute_dct(series[:: -(-len(series) // _MAX_SAMPLED_VOXELS)].T.astype(float))
    scale_factors = _estimate_whitening_filter(sample, columns) if whiten else np.ones(len(design))
    columns *= scale_factors[:, None]
    basis, design_to_basis = _orthonormalize_design(columns)
    sample *= scale_factors[:, None]
    # Effects are in units of the run's median noise SD, so that runs may differ in scale.
    scale_factors /= np.median(np.std(residualize_columns(sample, basis), axis=0)) or 1.0

    float32_factors, float32_basis = scale_factors.astype(np.float32), basis.astype(np.float32)

    def residualize_chunk(voxels: range) -> tuple[Any, Any, NDArray[np.bool_]]:
        residuals: Any = compute_dct(series[voxels.start : voxels.stop], axis=1)
        residuals *= float32_factors
        total_squares = np.vecdot(residuals, residuals)
        chunk_coefficients = residuals @ float32_basis
        residuals -= chunk_coefficients @ float32_basis.T
        return (
            residuals,
            chunk_coefficients,
            np.vecdot(residuals, residuals) > 1e-11 * total_squares,
        )

    coefficients = np.empty((len(series), basis.shape[1]), np.float32)
    has_residuals = np.empty(len(series), bool)
    for chunk_index, chunk_results in enumerate(
        iterate_batches(residualize_chunk, len(series), _CHUNK_SIZE, n_jobs, "Whitening")
    ):
        rows = slice(chunk_index * _CHUNK_SIZE, (chunk_index + 1) * _CHUNK_SIZE)
        series[rows], coefficients[rows], has_residuals[rows] = chunk_results
    return RunFit(design.columns, columns, basis, design_to_basis, coefficients), has_residuals


def _match_octave_power(surrogates: Floats, original: Floats, basis: Floats) -> Floats:
    """Project `surrogates` off `basis`, and match their power per octave to that of `original`.

    `surrogates` is (cosines, batch, regressors), and `original` is (cosines, regressors).
    """
    octave_starts = np.unique(
        [0, *(len(surrogates) >> level for level in range(1, 12) if len(surrogates) >> level >= 8)]
    )
    octave_sizes = np.diff([*octave_starts, len(surrogates)])
    target_power = np.add.reduceat(original**2, octave_starts)[:, None]
    for iteration in range(_POWER_MATCHING_ITERATIONS + 1):
        if iteration:
            scale_factors = np.sqrt(
                target_power / (np.add.reduceat(surrogates**2, octave_starts) + 1e-30)
            )
            surrogates = surrogates * scale_factors.repeat(octave_sizes, 0)
        surrogates = surrogates - np.tensordot(basis, np.tensordot(basis.T, surrogates, 1), 1)
    return (
        surrogates
        * np.linalg.norm(original, axis=0)
        / (np.linalg.norm(surrogates, axis=0) + 1e-300)
    )


class Glm:
    """The GLM of all runs. A contrast is the precision-weighted mean of the runs that have it."""

    def __init__(self, runs: Sequence[RunFit], residuals: Float32Array) -> None:
        self.runs, self.residuals = runs, residuals
        """(voxels, cosines of all runs)."""
        self.residual_dof = sum(len(run.basis) - run.basis.shape[1] for run in runs)
        self.residual_norms = np.sqrt(np.einsum("ij,ij->i", residuals, residuals, dtype=float))

    @classmethod
    def from_run_fits(
        cls, run_fits: Sequence[tuple[RunFit, Float32Array, NDArray[np.bool_]]]
    ) -> "Glm":
        """Concatenate runs, each given as its fit, its residuals and a mask of voxels to retain."""
        runs = [
            replace(run, coefficients=run.coefficients[is_retained])
            for run, _, is_retained in run_fits
        ]
        if len(run_fits) == 1 and run_fits[0][2].all():
            return cls(runs, run_fits[0][1])
        ends = np.cumsum([len(run.basis) for run in runs])
        residuals = np.empty((len(runs[0].coefficients), ends[-1]), np.float32)
        for target, (_, run_residuals, is_retained) in zip(
            np.hsplit(residuals, ends[:-1]), run_fits, strict=True
        ):
            target[:] = run_residuals[is_retained]
        return cls(runs, residuals)

    def compute_regressors(self, contrasts: Sequence[pd.Series]) -> list[Floats]:
        """Return each run's coordinates of orthonormal regressors that span `contrasts`.

        The first regressor is that of the first contrast.
        """
        run_blocks = []
        for run in self.runs:
            coordinates = (run.compute_contrast_coordinates(contrast) for contrast in contrasts)
            run_blocks.append(
                np.column_stack(
                    [np.zeros(run.basis.shape[1]) if c is None else c for c in coordinates]
                )
            )
        stacked = np.vstack(run_blocks)
        if not stacked[:, 0].any():
            raise InputError(f"No run has all of {format_list(contrasts[0].index)}.")
        first = stacked[:, :1] / np.linalg.norm(stacked[:, 0])
        unit_columns = stacked / (np.linalg.norm(stacked, axis=0) + 1e-300)
        others, singular_values, _ = np.linalg.svd(
            residualize_columns(unit_columns, first), full_matrices=False
        )
        regressors = np.hstack([first, others[:, singular_values > 1e-7]])
        return np.split(regressors, np.cumsum([len(block) for block in run_blocks])[:-1])

    def compute_effects(self, regressors: list[Floats]) -> Float32Array:
        """Return the products of the data with `regressors`, as (voxels, 1, regressors)."""
        effects = sum(
            run.coefficients @ block for run, block in zip(self.runs, regressors, strict=True)
        )
        return np.asarray(effects, np.float32)[:, None, :]

    def generate_surrogates(
        self, regressors: list[Floats], scheme: str, seed: int, batch: range
    ) -> Floats:
        """Return orthonormal surrogates in the residual space, as (batch, cosines, regressors).

        Resampling the regressors gives the same products as applying the inverse transform to every
        voxel's residuals, at a cost that is independent of the voxel count. The residuals are
        orthogonal to the design, so each surrogate is also projected off the design and rescaled to
        its original norm. Otherwise the null distribution would be too narrow.
        """
        volume_counts = [len(run.basis) for run in self.runs]
        series = [
            invert_dct(run.basis @ block) for run, block in zip(self.runs, regressors, strict=True)
        ]
        null_scheme = SURROGATE_SCHEMES[scheme](
            np.repeat(np.arange(len(volume_counts)), volume_counts), seed
        )
        surrogates = null_scheme.transform_rows(np.vstack(series), batch).swapaxes(0, 1)
        run_blocks = []
        for run, original, run_surrogates in zip(
            self.runs, series, np.split(surrogates, np.cumsum(volume_counts)[:-1]), strict=True
        ):
            run_blocks.append(
                _match_octave_power(compute_dct(run_surrogates), compute_dct(original), run.basis)
            )
        return np.linalg.qr(np.concatenate(run_blocks).swapaxes(0, 1))[0]

    def multiply_residuals(self, series: Floats) -> Float32Array:
        """Return the products of the residuals with surrogates, as (voxels, batch, regressors)."""
        flat = series.swapaxes(0, 1).reshape(series.shape[1], -1).astype(np.float32)
        return (self.residuals @ flat).reshape(-1, len(series), series.shape[2])

    def compute_statistics(self, effects: Any, in_residual_space: bool) -> Floats:
        """Return t² with the sign of t, as (voxels, batch).

        `in_residual_space` is true if the effects are those of surrogate regressors, which are part
        of the residual sum of squares.
        """
        r = effects[..., 0] / self.residual_norms[:, None].astype(np.float32)
        return (
            (self.residual_dof - in_residual_space)
            * r
            * np.abs(r)
            / np.maximum(1 - in_residual_space * r * r, 1e-7)
        )

    def compute_autocorrelations(self) -> Floats:
        """Return the autocorrelation of each voxel's residuals at a lag of one volume."""
        weights = np.concatenate(
            [np.cos(np.pi * np.arange(len(r.basis)) / len(r.basis), dtype="f4") for r in self.runs]
        )
        return (
            np.einsum("ij,ij,j->i", self.residuals, self.residuals, weights)
            / self.residual_norms**2
        )
