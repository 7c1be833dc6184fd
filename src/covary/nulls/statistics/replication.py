"""The test of a fitted model's correlations in a new cohort."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.data.connections import ConnectionGraph
from covary.data.views import Views
from covary.fitting.loadings import compute_pair_correlations
from covary.linalg.masked import compute_unit_residuals
from covary.linalg.regression import residualize_columns
from covary.nulls.distribution import (
    sample_null_distribution,
)
from covary.nulls.null_data import NullDataGenerator, PermutedView, select_permuted_groups
from covary.nulls.prewhitening import prewhiten_scores
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import ResamplingScheme
from covary.solvers.null_statistics.flip_variance import compute_variance_floor


def compute_replication_p_values(
    data: Views,
    links: ConnectionGraph,
    resampling_scheme: ResamplingScheme,
    resample_count: int,
    n_jobs: int | None,
    missingness_factor: float,
) -> Floats:
    """Return each mode's uncorrected p. `data` holds the cohort's scores, one column per mode."""
    if resampling_scheme.is_time_series:
        tables, data = prewhiten_scores(data.arrays, data)
        data = data.with_values(tables)
    factors = np.full(data.shape[1] // len(data.names), missingness_factor, float)
    if resampling_scheme.scheme == "flip":
        squares = {view: values**2 for view, values in data.arrays.items()}
        floors = [compute_variance_floor(squares[a], squares[b]) for a, b in links.pairs]
        factors *= np.mean(floors, axis=0) ** 0.5
    if len(data.names) > 2 and links.is_separable:
        statistics = [_build_multiview_statistic(data, links, resampling_scheme)]
    else:  # Bonferroni's correction, for connections that no single null transform can test
        pairs = (data.without(set(data.names) - set(pair)) for pair in links.pairs)
        statistics = [_build_pair_statistic(pair, resampling_scheme) for pair in pairs]

    def compute_p_values(statistic: _Statistic) -> Floats:
        return sample_null_distribution(
            statistic.observed,
            lambda batch: factors * statistic.compute_batch(batch),
            statistic.resampling_scheme.select_resamples(resample_count),
            statistic.batch_size,
            n_jobs,
            "Replication test",
            resampling_scheme.log_distinct_count,
        ).compute_p_values()

    p_values = [compute_p_values(statistic) for statistic in statistics]
    return np.minimum(1, len(p_values) * np.min(p_values, axis=0))


class _Statistic(NamedTuple):
    """Each mode's correlation: observed, and under a batch of null transforms."""

    observed: Floats
    compute_batch: Callable[[range], Floats]
    batch_size: int
    resampling_scheme: ResamplingScheme


def _build_pair_statistic(data: Views, resampling_scheme: ResamplingScheme) -> _Statistic:
    """Return the correlation of two views. The confounds are removed again after each transform."""
    resampling_scheme = use_buckets(resampling_scheme)
    permuted_view = PermutedView(data, resampling_scheme, dict.fromkeys(data.names, 1))
    mode_count = data.shape[1] // 2
    permuted = residualize_columns(data.arrays[permuted_view.name], permuted_view.basis)
    fixed = compute_unit_residuals(data.arrays[permuted_view.fixed_view_name], permuted_view.basis)
    null_rows = permuted_view.adjust_residuals(permuted)
    products = permuted_view.build_cross_products(
        np.hstack([fixed, permuted_view.basis]), null_rows
    )
    null_squares = np.vecdot(null_rows.T, null_rows.T)
    observed_squares = np.vecdot(permuted.T, permuted.T)

    def compute_batch(batch: range) -> Floats:
        cross_products = products(permuted_view.resampling_scheme.draw_transforms(batch))
        residual_squares = null_squares - np.sum(cross_products[..., mode_count:] ** 2, axis=-1)
        return np.linalg.diagonal(cross_products[..., :mode_count]) * compute_inverse_sqrt(
            residual_squares, residual_squares > 1e-12 * null_squares
        )

    product_bytes = 8 * mode_count * (mode_count + permuted_view.basis.shape[1])
    return _Statistic(
        np.vecdot(permuted.T, fixed.T)
        * compute_inverse_sqrt(observed_squares, observed_squares > 0),
        compute_batch,
        resampling_scheme.choose_batch_size(product_bytes, 8 * len(data)),
        resampling_scheme,
    )


def _build_multiview_statistic(
    data: Views, links: ConnectionGraph, resampling_scheme: ResamplingScheme
) -> _Statistic:
    """Return the mean correlation over the connected pairs of three or more views."""
    null_data = NullDataGenerator(
        data, resampling_scheme, view_groups=select_permuted_groups(data, resampling_scheme, links)
    )
    bases = ConfoundBases(data).compute_bases()

    def compute_mean(sample: Views) -> Floats:
        unit_scores = {
            view: compute_unit_residuals(x, bases[view]) for view, x in sample.arrays.items()
        }
        return compute_pair_correlations(unit_scores, links).mean(axis=0)

    def compute_batch(batch: range) -> Floats:
        return np.array([compute_mean(sample) for sample in null_data.iterate_null_data(batch)])

    return _Statistic(compute_mean(data), compute_batch, 100, resampling_scheme)
