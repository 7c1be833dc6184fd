"""Autoregressive forecasts of regions, with and without the past of a source region."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg.lapack import dgeqrt

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.data.views import Views
from covary.linalg.regression import residualize_columns
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import SignFlipScheme
from covary.samples.basis import build_indicators, build_orthonormal_basis
from covary.samples.rows import compute_principal_components
from covary.signals.causality.evoked import has_evoked_response, remove_evoked_response
from covary.signals.causality.geweke import GewekeStatistic, compute_geweke_measure
from covary.signals.embedding import center_segment
from covary.signals.line_noise import LineNoise, detect_line_noise
from covary.signals.recordings import Recording, align_segments, convert_to_recording
from covary.solvers.granger import maximize_granger_causality

_MAX_AUTO_ORDER, _MIN_SAMPLES_PER_PREDICTOR = 12, 6
_QR_BLOCK_SIZE = 32


class RegionSeries:
    """The whitened principal components of each region, with all trials concatenated."""

    def __init__(
        self, regions: Mapping[str, Any], pca: int | float | None, remove_line_noise: bool
    ) -> None:
        if not isinstance(regions, Mapping) or len(regions) < 2:
            raise InputError(
                "regions must map the names of two or more regions to their data, as in "
                "{'V1': X, 'MT': Y}."
            )
        recordings: dict[str, Recording] = {
            n: convert_to_recording(data, f"Region {n!r}") for n, data in regions.items()
        }
        template_name, template = max(recordings.items(), key=lambda item: len(item[1].segments))
        self.components, self.channel_weights, trials = {}, {}, {}
        for region, region_recording in recordings.items():
            if sum(region_recording.lengths) != sum(template.lengths):
                raise InputError(
                    f"Region {region!r} has {sum(region_recording.lengths):,} samples, but "
                    f"{template_name!r} has {sum(template.lengths):,}."
                )
            trials[region] = align_segments(
                region_recording, template, (f"Region {region!r}", repr(template_name))
            )
        sfreq = next((region.sfreq for region in recordings.values() if region.sfreq), None)
        self.line_noise = LineNoise([], sfreq)
        if remove_line_noise:
            self.line_noise = detect_line_noise(list(trials.values()), sfreq)
            self.line_noise.check_removable(template.segments)
        trials = {region: self.line_noise.subtract_from(trials[region]) for region in recordings}
        self.is_evoked_removed = any(map(has_evoked_response, trials.values()))
        if self.is_evoked_removed:
            trials = {region: remove_evoked_response(trials[region]) for region in recordings}
        self._trial_lengths = np.array([len(trial) for trial in trials[template_name]])
        # Centring a short trial correlates its past with its present, and that bias accumulates
        # over many trials.
        self._removes_trial_means = np.median(self._trial_lengths) >= 4 * len(self._trial_lengths)
        for region, region_recording in recordings.items():
            region_trials = trials[region]
            table = center_segment(
                np.vstack(
                    list(map(center_segment, region_trials))
                    if self._removes_trial_means
                    else region_trials
                )
            )
            if not table.any():
                raise InputError(
                    f"Region {region!r} does not vary: all of its channels are constant."
                )
            standardized = table / (table.std(axis=0) + 1e-300)
            scores, axes = compute_principal_components(standardized, pca, is_regularized=True)
            scaling = np.diag(axes.variances**-0.5)
            self.components[region] = scores @ scaling
            self.channel_weights[region] = pd.DataFrame(
                axes.map_to_features(scaling), region_recording.channels
            )
        self.component_count = sum(components.shape[1] for components in self.components.values())

    def get_valid_rows(self, order: int) -> Any:
        """Return the indices of the samples that have `order` predecessors in their trial."""
        ends = np.cumsum(self._trial_lengths)
        return np.concatenate(
            [np.arange(a + order, b) for a, b in zip(ends - self._trial_lengths, ends, strict=True)]
        )

    def build_lagged_predictors(self, region: str, rows: Any, order: int) -> Floats:
        return np.hstack([self.components[region][rows - lag] for lag in range(1, order + 1)])

    def build_trial_indicators(self, rows: Any) -> list[Floats]:
        trials = np.searchsorted(np.cumsum(self._trial_lengths), rows, "right")
        return [build_indicators(trials)] if self._removes_trial_means and trials.any() else []

    def select_order(self) -> int:
        """Return the order of the vector autoregression of all regions that minimises the AICc."""
        feasible_orders = [
            k
            for k in range(1, _MAX_AUTO_ORDER + 1)
            if len(self.get_valid_rows(k)) >= _MIN_SAMPLES_PER_PREDICTOR * k * self.component_count
            and len(self.get_valid_rows(k)) > self._trial_lengths.sum() / 2
        ]
        if (max_order := max(feasible_orders, default=1)) == 1:
            return 1
        rows, table = self.get_valid_rows(max_order), np.hstack(list(self.components.values()))
        lagged = np.hstack([table[rows - lag] for lag in (*range(1, max_order + 1), 0)])
        basis = build_orthonormal_basis(self.build_trial_indicators(rows), len(rows))
        triangular_factor = _compute_triangular_factor(
            residualize_columns(lagged, basis, in_place=True)
        )
        n, d, aic_values = len(rows), self.component_count, []
        for k in range(1, max_order + 1):
            residual_factor = triangular_factor[k * d :, -d:]
            log_determinant = np.linalg.slogdet(
                residual_factor.T @ residual_factor / n + 1e-12 * np.eye(d)
            )[1]
            aic_values.append(log_determinant + d * (n + k * d) / (n - k * d - d - 1))
        return 1 + int(np.argmin(aic_values))


def _compute_triangular_factor(table: Floats) -> Floats:
    """Return the R of a QR decomposition of a tall `table`, by LAPACK's recursive algorithm."""
    width = table.shape[1]
    return np.triu(dgeqrt(min(_QR_BLOCK_SIZE, width), table)[0][:width])


def get_augmented_order(order: int) -> int:
    """Return `order` plus the additional lags that the test regresses out but does not test.

    Without one additional lag, highly autocorrelated series would give far too many false
    positives, as in a spurious regression. An oscillation, whose order is at least 2, requires two.
    """
    return order + min(order, 2)


class GrangerRegression:
    """The regressions of target regions on the past of all regions, and their sign-flip test."""

    def __init__(self, data: RegionSeries, order: int, seed: int, resample_count: int) -> None:
        self._data, self._order, self._resample_count = data, order, resample_count
        self._fit_rows = data.get_valid_rows(order)
        self._test_rows = data.get_valid_rows(get_augmented_order(order))
        time_points = Views({"time": np.zeros((len(self._test_rows), 1))})
        self.sign_flips = use_buckets(SignFlipScheme(time_points, seed))

    def _build_bases(self, source: str, targets: list[str], rows: Any, extra_lag_count: int) -> Any:
        """Return the nuisance basis, and then a pair for the source's past and each target.

        The nuisance columns are the trial indicators, the targets' past and the source's additional
        lags. A pair has an orthonormal basis of the residuals on those columns, and the weights
        that map the residuals to that basis, scaled to variance 1.
        """
        data, order = self._data, self._order
        source_past = data.build_lagged_predictors(source, rows, order + extra_lag_count)
        source_width = data.components[source].shape[1]
        target_pasts = (
            data.build_lagged_predictors(target, rows, order + extra_lag_count)
            for target in targets
        )
        nuisance_basis = build_orthonormal_basis(
            [
                *data.build_trial_indicators(rows),
                source_past[:, order * source_width :],
                *target_pasts,
            ],
            len(rows),
        )
        bases = []
        for name, table in (
            (source, source_past[:, : order * source_width]),
            *((t, data.components[t][rows]) for t in targets),
        ):
            basis, singular_values, right_vectors = np.linalg.svd(
                residualize_columns(table, nuisance_basis), full_matrices=False
            )
            if singular_values[-1] < 1e-6 * len(rows) ** 0.5:
                raise InputError(
                    f"The past of the regions predicts {name!r} exactly. The regions must not "
                    "share channels, or be filtered to a narrow band."
                )
            bases.append((basis, right_vectors.T / singular_values * (len(rows) - 1) ** 0.5))
        return nuisance_basis, *bases

    def fit_partial_cca(
        self, source: str, targets: list[str]
    ) -> list[tuple[float, float, Floats, Floats]]:
        """Return the causality, r, source weights and target weights for each of `targets`.

        Every fit is conditional on the past of all `targets`.
        """
        _, (source_basis, source_transform), *target_bases = self._build_bases(
            source, targets, self._fit_rows, 0
        )
        fits = []
        for target_basis, target_transform in target_bases:
            u, correlations, vt = np.linalg.svd(source_basis.T @ target_basis, full_matrices=False)
            weights = (
                (source_transform @ u[:, 0]).reshape(self._order, -1),
                target_transform @ vt[0],
            )
            fits.append((compute_geweke_measure(correlations), float(correlations[0]), *weights))
        return fits

    def compute_test_statistics(self, source: str, targets: list[str]) -> Floats:
        """Return the observed statistics above their null values: (1 + resamples, targets)."""
        nuisance_basis, (source_basis, _), *target_bases = self._build_bases(
            source, targets, self._test_rows, get_augmented_order(self._order) - self._order
        )
        statistic = GewekeStatistic(
            nuisance_basis, source_basis, [basis for basis, _ in target_bases], self.sign_flips
        )
        distribution = statistic.sample_distribution(self._resample_count, 1, "Sign flips")
        return np.vstack([distribution.observed, distribution.values])

    def fit_weighted_sums(
        self, source: str, target: str, source_weights: Floats, target_weights: Floats
    ) -> tuple[float, Floats, Floats]:
        """Maximise the causality between two weighted sums, from the partial CCA's weights."""
        data, rows = self._data, self._fit_rows
        pasts = (
            data.build_lagged_predictors(region, rows, self._order) for region in (target, source)
        )
        table = np.hstack([data.components[target][rows], *pasts])
        table = residualize_columns(
            table, build_orthonormal_basis(data.build_trial_indicators(rows), len(rows))
        )
        return maximize_granger_causality(
            table.T @ table / len(table),
            self._order,
            (np.linalg.svd(source_weights)[2][0], target_weights),
        )
