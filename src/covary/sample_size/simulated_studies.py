"""Simulated Gaussian studies of any size, at a cost that does not grow with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
from scipy.special import fdtrc, gammaincc

from covary.backend.arrays import Floats
from covary.data.connections import ConnectionGraph
from covary.execution import choose_batch_size, run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.engine import Output
from covary.fitting.linear_outputs import compute_sample_arrays
from covary.fitting.loadings import add_variates
from covary.fitting.mode_arrays import CORRELATION
from covary.fitting.spectral import decompose_views
from covary.inference.parametric import compute_rao_ratio
from covary.nulls.distribution import ALPHA
from covary.preprocessing.pipeline import ViewSteps, fit_pipeline
from covary.samples.moments import MomentSample
from covary.simulation import draw_population
from covary.solvers.mode_matching import compute_congruence

PopulationBatch = tuple[Floats, Floats]
"""For each study's population: a square root of the covariance, and the planted weights."""

ERROR_NAMES = ("correlation", "weights", "scores", "loadings")

_POPULATION_BYTES = 2**28
_VIEW_NAMES = ("X", "Y")


@dataclass(frozen=True)
class StudySimulator:
    """One planted mode, in populations with random weights as `simulate` draws them.

    A Gaussian sample enters a fit only through its covariance, which is drawn directly.
    """

    correlation: float
    features: tuple[int, int]
    method: Literal["cca", "pls"]
    decay: tuple[float, float]
    n_confounds: int
    seed: int

    def count_populations(self, study_count: int) -> int:
        """Return the number of distinct populations: one per study, unless memory limits it."""
        return min(study_count, max(8, _POPULATION_BYTES // (8 * sum(self.features) ** 2)))

    @cached_property
    def _population_sampler(self) -> Callable[[int], tuple[Floats, Floats]]:
        """A function from an index to a square root of the covariance and the planted weights."""
        settings, seed = (self.features, self.correlation, self.method, self.decay), self.seed
        return cache(
            lambda index: draw_population(*settings, np.random.default_rng([1, index, seed]))
        )

    @property
    def _column_slices(self) -> dict[str, slice]:
        return dict(
            zip(_VIEW_NAMES, (slice(self.features[0]), slice(self.features[0], None)), strict=True)
        )

    @property
    def min_size(self) -> int:
        """The smallest size that is simulated. CCA can be fitted to fewer, but not tested."""
        return self.n_confounds + (5 * sum(self.features) // 4 + 2 if self.method == "cca" else 6)

    def _simulate_studies(
        self,
        task: Callable[[Floats, PopulationBatch, int], Floats],
        size: int,
        study_count: int,
        n_jobs: int | None,
    ) -> Floats:
        residual_dof, width = size - 1 - self.n_confounds, sum(self.features)
        draw_population = self._population_sampler
        population_count = self.count_populations(study_count)

        def simulate_batch(batch: range) -> Floats:
            # Bartlett's factor. Every size reuses the normal draws, so that curves are smooth.
            rng, rank = np.random.default_rng([2, batch.start, self.seed]), min(width, residual_dof)
            factor = np.tril(rng.standard_normal((len(batch), width, width)))[..., :rank]
            diagonal = np.sqrt(rng.chisquare(residual_dof - np.arange(rank), (len(batch), rank)))
            factor[:, np.arange(rank), np.arange(rank)] = diagonal
            roots, weights = map(
                np.stack, zip(*(draw_population(i % population_count) for i in batch), strict=True)
            )
            rows = roots @ factor
            return task(rows @ rows.mT / residual_dof, (roots, weights), residual_dof)

        studies_per_batch = choose_batch_size(32 * width**2, 100)
        return run_resamples(
            simulate_batch,
            Concatenation(),
            study_count,
            studies_per_batch,
            n_jobs,
            "Simulated studies",
        )

    def estimate_power(self, size: int, study_count: int, n_jobs: int | None) -> float:
        """Return the fraction of studies in which the permutation test would detect mode 1."""
        (x, y), (p, q) = self._column_slices.values(), self.features

        def compute_p_values(covariance: Floats, _: PopulationBatch, residual_dof: int) -> Floats:
            if self.method == "pls":
                standard_deviations = np.sqrt(np.linalg.diagonal(covariance))
                r = covariance / standard_deviations[..., None] / standard_deviations[..., None, :]
                return _approximate_p_values(r[:, x, x], r[:, y, y], r[:, x, y], residual_dof)
            blocks = (covariance, covariance[:, x, x], covariance[:, y, y])
            joint_log_det, x_log_det, y_log_det = (np.linalg.slogdet(block)[1] for block in blocks)
            ratio, df2 = compute_rao_ratio(
                joint_log_det - x_log_det - y_log_det, p, q, residual_dof - (p + q + 1) / 2
            )
            return fdtrc(p * q, df2, ratio * df2 / (p * q))

        return float(
            np.mean(self._simulate_studies(compute_p_values, size, study_count, n_jobs) < ALPHA)
        )

    def summarize_fits(self, size: int, study_count: int, n_jobs: int | None) -> dict[str, float]:
        """Return the means of `ERROR_NAMES`, of the in-sample r, and of the r in new subjects."""
        means = self._simulate_studies(self._measure_errors, size, study_count, n_jobs).mean(axis=0)
        return dict(zip((*ERROR_NAMES, "r_train", "r_test"), means.tolist(), strict=True))

    def _measure_errors(
        self, covariance: Floats, populations: PopulationBatch, residual_dof: int
    ) -> Floats:
        slices, (roots, planted_weights) = self._column_slices, populations
        sample = MomentSample(
            np.full(len(covariance), residual_dof + 1.0),
            {},
            {view: np.ones(size) for view, size in zip(_VIEW_NAMES, self.features, strict=True)},
            {(a, b): covariance[:, slices[a], slices[b]] for a in slices for b in slices},
        )
        plan, is_pls = dict.fromkeys(_VIEW_NAMES, ViewSteps(None, True, None)), self.method == "pls"
        prepared = fit_pipeline(
            sample, plan, _VIEW_NAMES if is_pls else (), () if is_pls else _VIEW_NAMES
        )
        decomposition = decompose_views(prepared, dict.fromkeys(_VIEW_NAMES, float(is_pls)))
        coefficients = decomposition.get_leading_coefficients(1)
        weights = {
            view: prepared.views[view].axes.map_to_features(coefficients[view])
            for view in _VIEW_NAMES
        }
        outputs = Output.LOADINGS | Output.CORRELATIONS
        arrays = compute_sample_arrays(
            add_variates(prepared.features, weights),
            ConnectionGraph.from_connections(_VIEW_NAMES),
            outputs,
            {},
        )
        errors, unit_weights, true_covariance = [], [], roots @ roots.mT
        for view, columns in slices.items():
            view_covariance = true_covariance[:, columns, columns]
            true_weights = planted_weights[:, columns]
            raw_weights = weights[view] * prepared.views[view].scale_factors[..., None]
            unit_weights.append(
                raw_weights / np.sqrt(raw_weights.mT @ view_covariance @ raw_weights)
            )
            loadings = np.stack([arrays["loading", view], view_covariance @ true_weights])
            if (
                view_covariance.shape[-1] > 2
            ):  # then their pattern counts, and not what all features share
                loadings = loadings - loadings.mean(axis=-2, keepdims=True)
            scores = (
                unit_weights[-1].mT
                @ view_covariance
                @ true_weights
                / np.sqrt(true_weights.mT @ view_covariance @ true_weights)
            )[:, 0]
            errors.append(
                1
                - np.abs(
                    [
                        compute_congruence(weights[view], true_weights),
                        scores,
                        compute_congruence(*loadings),
                    ]
                )
            )
        r, (x, y) = arrays[CORRELATION], slices.values()
        r_test = (unit_weights[0].mT @ true_covariance[:, x, y] @ unit_weights[1])[:, 0]
        return np.hstack([r / self.correlation - 1, *np.maximum(*errors), r, r_test])


def _approximate_p_values(a: Floats, b: Floats, cross: Floats, residual_dof: int) -> Floats:
    """Return the p of a sum of squared correlations, from three moments over random rotations."""
    m, view_moments = residual_dof, []
    for matrix in (a, b):
        trace, square_trace = np.linalg.trace(matrix), np.sum(matrix * matrix, axis=(1, 2))
        cube_trace = np.sum(matrix @ matrix * matrix, axis=(1, 2))
        view_moments.append(
            (
                trace,
                square_trace - trace**2 / m,
                cube_trace - 3 * trace * square_trace / m + 2 * trace**3 / m**2,
            )
        )
    mean, second, third = np.prod(view_moments, axis=0)
    variance = 2 * second / ((m - 1) * (m + 2))
    skew = 8 * m * third / ((m - 1) * (m - 2) * (m + 2) * (m + 4)) / variance**1.5
    shape = 4 / np.maximum(skew, 0.01) ** 2
    z = (np.sum(cross * cross, axis=(1, 2)) - mean / m) / np.sqrt(variance)
    return gammaincc(shape, np.maximum(0, shape + z * np.sqrt(shape)))
