"""The multiset statistic, for multiset and kernel CCA, pairs of views and held-out scores."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn.base import clone

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning, resample_context, skip_in_resample
from covary.core.errors import InputError
from covary.core.scheme_names import Scheme
from covary.core.tags import StatisticKind
from covary.data.connections import ConnectionGraph, Pair
from covary.data.views import Views
from covary.fitting.protocol import BatchModel, TrainingBatch
from covary.fitting.sources.shared_source import get_or_fit_model
from covary.linalg.column_chunks import Float32Array
from covary.nulls.distribution import ALPHA, FLOAT32_TIE_TOLERANCE
from covary.nulls.missing_values import compute_missingness_factor
from covary.nulls.null_data import select_permuted_groups
from covary.nulls.prewhitening import prewhiten_scores
from covary.nulls.scheme_selection import select_resampling_scheme
from covary.nulls.statistics.cross_products import MultisetCrossProducts
from covary.nulls.statistics.protocol import NullStatistic
from covary.nulls.statistics.refit import RefitStatistic
from covary.nulls.statistics.stepwise import is_saturated
from covary.preprocessing.confounds.absorption import count_absorbed_dof
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import ResamplingScheme, SuppliedScheme
from covary.resampling.splits import SplitSampler
from covary.samples.rows import RowSample
from covary.solvers.mode_matching import normalize_columns
from covary.solvers.multiview.deflation import compute_whitening_basis
from covary.solvers.multiview.eigen import compute_largest_eigenvalues
from covary.solvers.multiview.fixed_point import build_block_slices
from covary.solvers.null_statistics.flip_variance import (
    compute_trailing_squares,
    compute_variance_floor,
    count_trailing_pairs,
)

_TEST_FRACTION, _MIN_RESIDUAL_DOF = 1 / 3, 10
_MAX_KERNEL_DOF_FRACTION = 0.25
"""The fraction of the residual degrees of freedom that a kernel may use in the test."""
_COSTLY_MULTIPLICATION_COUNT = 5e7
"""With more multiplications than this per resample, there are fewer resamples by default."""


class ViewScores(NamedTuple):
    """Each view's scores, whose products are whitened covariances."""

    tables: dict[str, Floats]
    data: Views
    links: ConnectionGraph
    is_whitened: bool
    """Whether each view's scores are orthonormal."""
    as_pls: bool = False
    has_missing_values: bool = False


class MultisetStatistic(NullStatistic):
    """MAXVAR's largest eigenvalue after the earlier modes' variates are removed, for each mode.

    With three or more views, `compute_batch` has a further column for each connected pair: the
    8-norm of its singular values, which is cheaper than the largest and nearly as sensitive to one
    mode. It depends neither on the fit nor on the other views.
    """

    kind, name = StatisticKind.MULTISET, "largest joint eigenvalue"

    def __init__(
        self,
        scores: ViewScores,
        resampling_scheme: ResamplingScheme,
        mode_counts: tuple[int, int],
        build_noise_statistic: Callable[[], NullStatistic],
    ) -> None:
        """`mode_counts` holds the number of modes of the model, and the number that are tested."""
        data, self._links, self.as_pls = scores.data, scores.links, scores.as_pls
        (self._mode_count, self._tested_mode_count) = mode_counts
        self._build_noise_statistic = build_noise_statistic
        self.resampling_scheme = resampling_scheme = use_buckets(resampling_scheme)
        view_groups = select_permuted_groups(data, resampling_scheme, self._links)
        self._cross_products = MultisetCrossProducts(
            scores.tables, scores.is_whitened, data, resampling_scheme, self._links, view_groups
        )
        corrects_missingness = scores.has_missing_values and resampling_scheme.scheme == "flip"
        self._null_scale: Any = (
            compute_missingness_factor(data, self._cross_products.confound_rank) ** 0.5
            if corrects_missingness
            else 1.0
        )
        if resampling_scheme.scheme == "flip":
            self._null_scale *= self._compute_floors(scores.tables) ** 0.5
        widths = self._cross_products.widths
        cost = len(data) * sum(widths[a] * widths[b] for a, b in self._links.pairs)
        self.batch_size = self._cross_products.batch_size
        self.default_resample_count = (
            1_000 if cost > _COSTLY_MULTIPLICATION_COUNT else NullStatistic.default_resample_count
        )
        (self._observed,) = self._compute_statistics(self._cross_products.compute_observed())
        self.observed = self._observed[: self._mode_count]

    def _compute_floors(self, tables: Mapping[str, Floats]) -> Floats:
        """Return `compute_variance_floor` for each column of `compute_batch`."""
        squares = {
            view: compute_trailing_squares(table[:, ::-1], max(1, self._mode_count))
            for view, table in tables.items()
        }
        step_count, widths = max(1, self._mode_count), self._cross_products.widths
        floors = np.array(
            [
                compute_variance_floor(
                    squares[a], squares[b], count_trailing_pairs(widths[a], widths[b], step_count)
                )
                for a, b in self._links.pairs
            ]
        )
        pair_floors = floors[:, 0] if len(self._links.views) > 2 else np.empty(0)
        return np.append(floors.mean(axis=0)[: self._mode_count], pair_floors)

    def _compute_statistics(self, products: Mapping[Pair, Float32Array]) -> Floats:
        pairs = list(products.items()) if len(self._links.views) > 2 else []
        values = np.full(
            (len(next(iter(products.values()))), self._mode_count + len(pairs)), np.nan
        )
        for column, ((a, b), product) in enumerate(pairs, self._mode_count):
            # The scaling prevents underflow in float32.
            scaled = (
                product
                / self._cross_products.get_max_norm(a)
                / self._cross_products.get_max_norm(b)
            )
            gram = scaled.mT @ scaled if scaled.shape[1] > scaled.shape[2] else scaled @ scaled.mT
            values[:, column] = np.square(gram @ gram, dtype=float).sum(axis=(1, 2)) ** (1 / 8)
        for step in range(self._tested_mode_count):
            widths = {view: width - step for view, width in self._cross_products.widths.items()}
            slices = dict(zip(widths, build_block_slices(list(widths.values())), strict=True))
            matrices = np.zeros((len(values), *[sum(widths.values())] * 2), np.float32)
            for (a, b), product in products.items():
                matrices[:, slices[a], slices[b]] = block = product[:, : widths[a], : widths[b]]
                matrices[:, slices[b], slices[a]] = block.mT
            values[:, step] = compute_largest_eigenvalues(matrices)
        return values

    def compute_batch(self, batch: range) -> Floats:
        parts = map(self._compute_statistics, self._cross_products.iterate_products(batch))
        values = np.concatenate(list(parts)) * self._null_scale
        observed = self._observed
        return np.where(
            np.abs(values - observed) <= FLOAT32_TIE_TOLERANCE * observed, observed, values
        )

    def get_observed_statistics(self) -> Floats:
        return self._observed

    def get_noise_statistic(self) -> NullStatistic:
        return self._build_noise_statistic()


def _build_refit_statistic(
    model: BatchModel, data: Views, resampling_scheme: ResamplingScheme
) -> NullStatistic:
    statistic = RefitStatistic(
        model,
        data,
        resampling_scheme,
        select_permuted_groups(data, resampling_scheme, model.get_connections(data.names)),
    )
    statistic.noise_resample_count = min(
        statistic.noise_resample_count,
        (model.get_tags().max_refit_count or 2 * statistic.noise_resample_count) // 2,
    )
    return statistic


def build_multiset_statistic(
    model: BatchModel, data: Views, resampling_scheme: ResamplingScheme, tests_modes: bool
) -> MultisetStatistic:
    """Return the statistic of the view pairs and, if `tests_modes`, of multiset or kernel CCA."""
    untuned_model: Any = model.get_untuned_model()
    full_fit = get_or_fit_model(model, data) if tests_modes else None
    # The scores must not depend on the labels or on another view.
    unsupervised_model = clone(untuned_model).set_params(prepare__lasso=None)
    with resample_context():
        scores = (
            _compute_kernel_scores(unsupervised_model, data, resampling_scheme.is_time_series)
            if untuned_model.get_tags().uses_kernels
            else _compute_linear_scores(unsupervised_model, data, tests_modes)
        )
    mode_count = full_fit.n_components_ if full_fit else 0
    # Later steps are not calibrated with shrinkage, or with connections that are not separable, or
    # if a mode may omit a view, in which its source would then be detected again.
    is_stepwise = (
        scores.is_whitened
        and scores.links.is_separable
        and mode_count > 1
        and untuned_model.supports_stepwise_multiset_test(data.names)
    )
    if is_stepwise:
        variates = cast(BatchModel, full_fit).variates(data)
        for view, table in scores.tables.items():
            scores.tables[view] = _rotate_variates_last(table, variates[view].to_numpy())
    build_noise_statistic = partial(_build_refit_statistic, model, data, resampling_scheme)
    statistic = MultisetStatistic(
        scores,
        resampling_scheme,
        (mode_count, mode_count if is_stepwise else min(1, mode_count)),
        build_noise_statistic,
    )
    statistic.default_resample_count = (
        min(statistic.default_resample_count, 1_000)
        if model.get_tags().is_nonlinear
        else statistic.default_resample_count
    )
    if untuned_model.get_tags().is_time_series:
        lag_count = len(untuned_model.get_lags())
        if (min_p := lag_count * np.exp(-resampling_scheme.log_distinct_count)) > ALPHA:
            emit_warning(
                f"{min(1, min_p):.0%} of all shifts keep a real association within the {lag_count} "
                "lags, so p cannot be small. Use fewer lags, or more rows or runs."
            )
    return statistic


def build_held_out_statistic(
    model: BatchModel, data: Views, resampling_scheme: ResamplingScheme, scheme: Scheme, seed: int
) -> MultisetStatistic:
    """Fit `model` to two thirds of `data`, and return mode 1's statistic in the other third."""
    if isinstance(resampling_scheme, SuppliedScheme):
        raise InputError(
            f"permutations cannot be used with {type(model).__name__}, which is tested in "
            "held-out subjects."
        )
    _validate_full_data(model, data)
    if resampling_scheme.is_time_series:  # one block, so that no adjacent row is in training
        test_mask = np.arange(len(data)) >= (1 - _TEST_FRACTION) * len(data)
    else:
        (test_mask,) = SplitSampler(data, _TEST_FRACTION, seed).draw_batch(range(1))
    if (residual_dof := _count_residual_dof(test_data := data[test_mask])) < _MIN_RESIDUAL_DOF:
        raise InputError(
            f"permutation_test of {type(model).__name__} requires at least {_MIN_RESIDUAL_DOF} "
            f"residual degrees of freedom in the held-out third, but got {residual_dof} "
            f"({len(test_data)} subjects). Add subjects or remove confounds."
        )
    with resample_context():
        fitted = clone(model).fit(data[~test_mask])
        variates = fitted.transform_held_out(test_data)[0]
    first_variates = {view: table[:, :1] - table[:, :1].mean() for view, table in variates.items()}
    if resampling_scheme.is_time_series:
        first_variates, test_data = prewhiten_scores(first_variates, test_data)
    tables = {view: normalize_columns(table) for view, table in first_variates.items()}
    scores = ViewScores(
        tables,
        test_data,
        model.get_connections(data.names),
        True,
        has_missing_values=test_data.has_missing_values(),
    )
    test_scheme = select_resampling_scheme(model, test_data, scheme, None, seed)
    build_noise_statistic = partial(_build_refit_statistic, model, data, resampling_scheme)
    test_scheme.description += f", in a held-out {_TEST_FRACTION:.0%}"
    statistic = MultisetStatistic(
        scores, test_scheme, (fitted.n_components_, 1), build_noise_statistic
    )
    statistic.kind = StatisticKind.HELD_OUT
    statistic.name = "held-out correlation" if len(tables) == 2 else "held-out joint eigenvalue"
    return statistic


@skip_in_resample
def _validate_full_data(model: BatchModel, data: Views) -> None:
    """Run the checks of `fit` on all subjects, because the fit to the training part skips them."""
    model.build_layout(data)


def _count_residual_dof(data: Views) -> int:
    bases = ConfoundBases(data).compute_bases()
    return len(data) - max(bases[v].shape[1] + count_absorbed_dof(data, v) for v in bases)


def _compute_kernel_scores(model: Any, data: Views, is_time_series: bool) -> ViewScores:
    tables, shrinkages, component_counts = model.build_test_embeddings(data)
    if is_time_series:
        tables, data = prewhiten_scores(tables, data)
    tables = {
        v: RowSample.from_blocks({v: table}).rotate_block(v, component_counts[v], True)[0].blocks[v]
        for v, table in tables.items()
    }
    max_dof = _MAX_KERNEL_DOF_FRACTION * max(1, _count_residual_dof(data))
    for view, table in tables.items():
        variances, shrinkage = table.var(axis=0, ddof=1), shrinkages[view]
        # Whitened views of full rank correlate perfectly, so the statistic would hardly vary.
        while (
            shrinkage < 1
            and np.sum(1 / (1 + shrinkage / ((1 - shrinkage) * variances + 1e-300))) > max_dof
        ):
            ridge = max(2 * shrinkage / (1 - shrinkage), 1e-6 * variances[0])
            shrinkage = ridge / (1 + ridge)
        tables[view] = table @ compute_whitening_basis(variances, shrinkage)
    corrects_missingness = not model.get_tags().is_nonlinear and data.has_missing_values()
    return ViewScores(
        _normalize_tables(tables),
        data,
        model.get_connections(data.names),
        False,
        has_missing_values=corrects_missingness,
    )


def _compute_linear_scores(model: Any, data: Views, tests_modes: bool) -> ViewScores:
    """Return the whitened scores of a linear model.

    If only the pairs are tested, the shrinkage is estimated, because a sparse method's own
    shrinkage is suitable only for its few non-zero weights.
    """
    shrinkages: Any = (
        model.get_shrinkages(data.names) if tests_modes else dict.fromkeys(data.names, "auto")
    )
    layout = model.get_preprocessing().build_layout(
        data, [view for view, s in shrinkages.items() if s == 0]
    )
    prepared = layout.preprocess_all_rows(as_rows=True)
    assert isinstance(prepared.components, RowSample)
    shrinkages = TrainingBatch(layout, prepared, 1, shrinkages).shrinkages
    as_pls = is_saturated(prepared.views.values(), shrinkages.values(), data)
    tables = {
        view: prepared.components.blocks[view]
        @ compute_whitening_basis(prepared_view.axes.variances, 1.0 if as_pls else shrinkages[view])
        for view, prepared_view in prepared.views.items()
    }
    is_whitened, links = not (as_pls or any(shrinkages.values())), model.get_connections(data.names)
    return ViewScores(
        _normalize_tables(tables),
        layout.data,
        links,
        is_whitened,
        as_pls,
        bool(layout.missing_masks),
    )


def _normalize_tables(tables: Mapping[str, Floats]) -> dict[str, Floats]:
    """Divide by √(n - 1), and by the tables' scale if that is too far from 1 for float32."""
    root_dof = np.sqrt(len(next(iter(tables.values()))) - 1)
    deviations = [np.linalg.norm(table[:, :1]) / root_dof for table in tables.values()]
    scale = np.sqrt(np.prod(np.sort(deviations)[-2:])) or 1.0
    return {
        view: table / root_dof / (1.0 if 1e-3 < scale < 1e3 else scale)
        for view, table in tables.items()
    }


def _rotate_variates_last(scores: Floats, variates: Floats) -> Floats:
    """Rotate orthonormal `scores` so that mode 1 is the last column, with mode 2 before it."""
    return scores @ np.linalg.qr(scores.T @ variates, "complete")[0][:, ::-1]
