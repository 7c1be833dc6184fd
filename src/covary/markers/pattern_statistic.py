"""Test whether the leading components of the scans are associated with a label."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.execution import choose_batch_size
from covary.linalg.projection import Projection
from covary.markers.subjects import SubjectInfo
from covary.nulls.distribution import sample_null_distribution
from covary.resampling.streams import RandomStream, draw_random_orders, draw_random_signs
from covary.solvers.pattern import ComponentRegression, compute_adaptive_statistic

_NullStatistic = tuple[Floats, Callable[[range], Floats]]
"""The observed statistic, and a function from resample indices to their null statistics."""


def compute_pattern_p_value(
    derivation: ComponentRegression,
    subjects: SubjectInfo,
    resample_count: int,
    seed: int,
    n_jobs: int | None,
) -> float:
    """Return the p-value. The components do not depend on the labels, so they are fitted once."""
    (labels, scores) = derivation.get_leading_components()
    is_exchangeable = not (subjects.has_relatives or subjects.confound_rank)
    observed, compute_null = (
        _build_permutation_null(labels, scores, seed)
        if is_exchangeable
        else _build_sign_flip_null(labels, scores, subjects, seed)
    )
    # The statistic can be near 0, so its ties need an absolute tolerance.
    threshold = observed - 1e-9 * len(labels)
    resamples_per_batch = choose_batch_size(8 * len(labels), 10_000)
    distribution = sample_null_distribution(
        threshold, compute_null, resample_count, resamples_per_batch, n_jobs, "Marker test"
    )
    return float(distribution.compute_p_values())


def _build_permutation_null(labels: Floats, scores: Floats, seed: int) -> _NullStatistic:
    def compute_statistic(permuted_labels: Floats) -> Floats:
        return compute_adaptive_statistic(permuted_labels @ scores, permuted_labels**2 @ scores**2)

    def compute_null(batch: range) -> Floats:
        strata = np.zeros(len(labels), np.intp)
        return compute_statistic(
            labels[draw_random_orders(seed, RandomStream.NULL_TRANSFORMS, batch, strata)]
        )

    return compute_statistic(labels), compute_null


def _build_sign_flip_null(
    labels: Floats, scores: Floats, subjects: SubjectInfo, seed: int
) -> _NullStatistic:
    """Give each group's sum of label-score products a random sign.

    The regression on the design shrinks that sum by the group's leverage along its labels, which
    the null corrects.
    """
    group_labels = csr_array((labels, (subjects.groups, np.arange(len(labels)))))
    group_products, squares = group_labels @ scores, np.bincount(subjects.groups, labels**2)
    residual_squares = squares - Projection(subjects.design).compute_fitted_squares(group_labels)
    adjusted_products = (
        group_products
        * (
            np.sqrt(squares)
            * compute_inverse_sqrt(residual_squares, residual_squares > 1e-9 * squares.max())
        )[:, None]
    )
    variances = np.sum(adjusted_products**2, axis=0)

    def compute_null(batch: range) -> Floats:
        signs = draw_random_signs(seed, RandomStream.NULL_TRANSFORMS, batch, len(group_products))
        return compute_adaptive_statistic(signs @ adjusted_products, variances)

    return compute_adaptive_statistic(group_products.sum(axis=0), variances), compute_null
