"""The Schäfer-Strimmer intensity for shrinking a correlation matrix towards the identity.

It is Σ Var(r_ij) / Σ r_ij² over pairs of different columns, clipped to [0, 1]. Both sums come from
a Gram matrix and from row sums, never from the pairs.
"""

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.linalg.column_chunks import split_columns


def estimate_shrinkage(centered: Array) -> float:
    """Return the intensity for one sample, using the smaller of its two Gram matrices."""
    xp, (n, p) = get_namespace(centered), centered.shape
    if p > n:
        return _estimate_wide_shrinkage(centered)
    squared_norms = xp.sum(centered * centered, axis=0)
    normalized = centered * compute_inverse_sqrt(squared_norms, squared_norms > 0)
    return float(
        _compute_weighted_intensity(
            normalized,
            xp.ones_like(normalized[:, 0]),
            normalized.mT @ normalized,
            squared_norms > 0,
        )
    )


def _estimate_wide_shrinkage(centered: Array) -> float:
    xp, (n, p) = get_namespace(centered), centered.shape
    gram, fourth_power_sum = xp.zeros((n, n), dtype=centered.dtype, device=centered.device), 0.0
    for column_slice in split_columns(n, p):
        squared_norms = xp.sum(centered[:, column_slice] ** 2, axis=0)
        normalized = centered[:, column_slice] * compute_inverse_sqrt(
            squared_norms, squared_norms > 0
        )
        gram += normalized @ normalized.mT
        fourth_power_sum += float(xp.sum((normalized * normalized) ** 2))
    diagonal = xp.linalg.diagonal(gram)
    return float(
        compute_shrinkage_intensity(
            n,
            xp.sum(diagonal * diagonal) - fourth_power_sum,
            xp.sum(gram * gram) - xp.sum(diagonal),
        )
    )


def estimate_batch_shrinkage(centered: Array, counts: Array, covariance: Array) -> Array:
    """Return the intensity for resamples that contain each row `counts` times.

    `centered` is overwritten. `covariance`, in any units, replaces the Gram matrix and identifies
    the constant columns.
    """
    variances = get_namespace(centered).linalg.diagonal(covariance)
    scales = compute_inverse_sqrt(variances, variances > 0)
    return _compute_weighted_intensity(
        centered, counts, scales[..., None] * covariance * scales[..., None, :], variances > 0
    )


def _compute_weighted_intensity(
    rows: Array, counts: Array, gram: Array, is_nonconstant: Array
) -> Array:
    xp, n = get_namespace(rows), get_namespace(rows).sum(counts, axis=-1)
    squared_correlations = xp.sum(gram * gram, axis=(-2, -1)) - xp.linalg.trace(gram)
    rows *= rows
    inverse_squares = (
        compute_inverse_sqrt((counts[..., None, :] @ rows)[..., 0, :], is_nonconstant)[..., None]
        ** 2
    )
    all_pairs = (rows @ inverse_squares)[..., 0] ** 2
    rows *= rows
    squared_products = xp.vecdot(counts, all_pairs - (rows @ inverse_squares**2)[..., 0])
    return compute_shrinkage_intensity(n, squared_products, squared_correlations)


def compute_shrinkage_intensity(n: Array, product_sum: Array, correlation_sum: Array) -> Array:
    """Return the intensity from two sums over the pairs of unit-norm columns.

    `product_sum` adds the squared products of their entries, and `correlation_sum` adds r².
    """
    xp = get_namespace(correlation_sum)
    is_correlated = correlation_sum > 1e-12  # otherwise the matrix equals the target
    ratio = (n * product_sum - correlation_sum) * compute_inverse_sqrt(
        (n - 1) * correlation_sum, is_correlated
    ) ** 2
    return xp.where(is_correlated, xp.clip(ratio, 0.0, 1.0), xp.ones_like(ratio))
