"""The statistics of a published protocol, for comparison with papers. They are not valid tests."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Array, Floats
from covary.core.errors import InputError
from covary.core.results import Result, build_mode_index
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_count
from covary.data.spatial.region_rows import check_subject_rows
from covary.data.views import Views
from covary.execution import choose_batch_size, resampling_job, run_as_job, run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.wrappers import get_tags
from covary.inference.holdout import HoldoutResult, holdout
from covary.inference.stability.split_half import SplitHalfResult, split_half
from covary.nulls.distribution import DEFAULT_PERMUTATION_COUNT, NullDistribution
from covary.nulls.statistics.stepwise import compute_complete_scores
from covary.resampling.permutations import PermutationScheme
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.samples.cross_products import CrossProductBatch

INVALID_TEST_NOTICE = (
    "For comparison with published work only; these are not valid tests. The sum-of-squares test "
    "finds later modes that do not exist, and unrelated data can give a Z above 1.96."
)


@dataclass(frozen=True, repr=False, eq=False)
class PublishedResult(Result):
    """The outcome of `published_figures`."""

    table: pd.DataFrame
    seed: int
    n_permutations: int

    def to_frame(self) -> pd.DataFrame:
        """Return a table by mode. Each column name ends in `_not_valid`, as a warning."""
        return self.table.add_suffix("_not_valid").reset_index()

    def _format_title(self) -> str:
        return INVALID_TEST_NOTICE


@resampling_job()
def published_figures(
    model: Any,
    data: Views,
    *,
    n_resamples: int | None = None,
    n_permutations: int | None = None,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> PublishedResult:
    """Compute the statistics of Nakua et al.'s study of CCA and PLS. They are not valid tests.

    `p_sum_of_squares` compares the sum of the squared singular values from each mode on with that
    of permuted residuals, with no earlier mode removed. The Z scores are the mean over the SD of
    absolute values: of the halves' weight correlations, and of the predicted singular values. For
    that protocol's ranks, use `Prepare(distribution="rank_residuals")`.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(200, (6, 4), random_state=0).data
    >>> published_figures(covary.PLS(), data, n_resamples=50).to_frame().columns[1]
    'p_sum_of_squares_not_valid'
    """
    if not get_tags(model).is_spectral:
        raise InputError(f"published_figures takes a CCA, PLS or RidgeCCA, not {model!r}.")
    seed = resolve_seed(random_state)
    holdout_result = holdout(model, data, n_resamples=n_resamples, random_state=seed, n_jobs=n_jobs)
    split_half_result = split_half(
        model, data, n_resamples=n_resamples, n_permutations=0, random_state=seed, n_jobs=n_jobs
    )
    return compute_published_figures(
        model, data, holdout_result, split_half_result, n_permutations, n_jobs
    )


def compute_published_figures(
    model: Any,
    data: Views,
    holdout_result: HoldoutResult,
    split_half_result: SplitHalfResult,
    n_permutations: int | None,
    n_jobs: int | None,
) -> PublishedResult:
    """Return the result of `published_figures` from existing `holdout` and `split_half` results."""
    check_subject_rows(data, "published_figures")
    permutation_count = DEFAULT_PERMUTATION_COUNT if n_permutations is None else n_permutations
    validate_count("n_permutations", permutation_count, maximum=MAX_RESAMPLE_COUNT)
    fit = model.solve_complete(data)
    resampling_scheme = PermutationScheme(data := fit.train.layout.data, holdout_result.seed)
    permuted, fixed = sorted(
        compute_complete_scores(fit.decomposition).values(), key=lambda scores: scores.shape[1]
    )
    products = CrossProductBatch(fixed, permuted, np.float64)

    def compute_tail_sums(orders: Array) -> Floats:
        cross_products = products(orders)
        return np.linalg.eigvalsh(cross_products @ cross_products.mT).cumsum(axis=1)[:, ::-1][
            :, : fit.train.mode_count
        ]

    resamples_per_batch = choose_batch_size(
        max(32 * len(data), 16 * permuted.shape[1] * fixed.shape[1]), 256
    )
    with run_as_job(("published", model, data, holdout_result.seed), permutation_count, n_jobs):
        null_values = run_resamples(
            lambda batch: compute_tail_sums(resampling_scheme.draw_batch(batch)),
            Concatenation(),
            permutation_count,
            resamples_per_batch,
            n_jobs,
            "Published test",
        )
    observed = compute_tail_sums(np.arange(len(data))[None])
    # The protocol does not count the observed value as a resample, so its p can be 0.
    columns = {
        "p_sum_of_squares": NullDistribution(observed, null_values).count_exceedances()
        / permutation_count
    }
    columns |= {
        f"z_split_half_{view}": _compute_z_scores(v)
        for view, v in split_half_result.weight_correlation.items()
    }
    # The protocol whitens the test set separately, which makes CCA's values correlations.
    is_shrunk = any(fit.decomposition.shrinkage.values())
    predicted = holdout_result.singular_values if is_shrunk else holdout_result.correlations
    columns["z_train_test"] = _compute_z_scores(np.abs(predicted[:, : fit.train.mode_count]))
    return PublishedResult(
        pd.DataFrame(columns, build_mode_index(fit.train.mode_count)),
        holdout_result.seed,
        permutation_count,
    )


def _compute_z_scores(values: Floats) -> Floats:
    frame = pd.DataFrame(values)
    return (frame.mean() / frame.std().where(frame.std() > 1e-9)).to_numpy()
