"""Kernel CCA between time series, with one view embedded at several lags."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.core.diagnostics import emit_warning, skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_count
from covary.core.memory import check_memory
from covary.core.results import build_mode_index
from covary.core.seeds import RandomState
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_choice, validate_count
from covary.data.connections import ConnectionGraph
from covary.data.time_series import as_series, find_lagged_rows
from covary.data.views import Views
from covary.estimators.multiview.problem import MultiviewProblem
from covary.estimators.nonlinear.kernel import KernelCCA
from covary.estimators.nonlinear.kernel_functions import LINEAR
from covary.fitting.mode_arrays import ModeArrays
from covary.linalg.nonlinear_correlation import compute_nonlinear_correlations
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample
from covary.samples.protocol import SampleBatch
from covary.samples.rows import RowSample
from covary.solvers.mode_matching import normalize_columns
from covary.solvers.multiview.deflation import MultiviewSolution

_MAX_LAG_COUNT = 2_000


class TemporalKernelCCA(KernelCCA):
    """Relates one view, at several lags together, to the others at each time point.

    Rows are evenly spaced time points in order, and the data's `groups` are runs. The fit uses the
    rows that have every lag within their run. In scores, a lag that is absent counts as the mean.
    Resampling uses contiguous blocks, and the null distribution uses circular shifts.

    Parameters
    ----------
    lags : int or a list of int
        A number gives all from its negative up to it. At a positive lag the lagged view leads:
        its row t - lag goes with the others' row t.
    lagged : str or None
        The view that is lagged; by default the first.
    kernel, and the others
        As for `KernelCCA`, but linear by default.

    Attributes
    ----------
    filters_ : data frame, (lag, feature) x modes
        The weights of the lagged features. Only for a linear kernel in that view.
    correlogram_ : data frame, lags x modes
        The correlation of each lag's term with the other views' variates. Linear kernel only.
    peak_lags_ : series, by mode
        The lag with the largest term, or with the largest nonlinear loading for other kernels. The
        lagged view's weights and loadings are those at this lag.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 500, 4))
    >>> y[3:, 0] += x[:-3, 2]
    >>> int(TemporalKernelCCA(lags=5).fit(x, y).correlogram_[1].idxmax())
    3
    """

    method_name = "temporal kernel canonical correlation analysis"
    method_references = ("biessmann2009",)
    citation_prefix = "based on"

    def __init__(
        self,
        n_components: int = 1,
        *,
        lags: int | Sequence[int] = 5,
        lagged: str | None = None,
        kernel: Any = LINEAR,
        gamma: Any = None,
        kernel_params: Mapping[str, Any] | None = None,
        shrinkage: Any = "auto",
        n_landmarks: int | None = None,
        connections: Any = None,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        super().__init__(
            n_components,
            kernel=kernel,
            gamma=gamma,
            kernel_params=kernel_params,
            shrinkage=shrinkage,
            n_landmarks=n_landmarks,
            connections=connections,
            random_state=random_state,
            prepare=prepare,
        )
        self.lags = lags
        self.lagged = lagged

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(), null_statistic=StatisticKind.HELD_OUT, is_time_series=True
        )

    def get_lags(self) -> list[int]:
        """Return the validated lags in ascending order."""
        if not isinstance(self.lags, list | tuple | range | np.ndarray):
            max_lag = validate_count("lags", self.lags, 0, _MAX_LAG_COUNT // 2)
            return list(range(-max_lag, max_lag + 1))
        validate_count("The number of lags", len(self.lags), maximum=_MAX_LAG_COUNT)
        return sorted({validate_count("Each lag", lag, -(10**9), 10**9) for lag in self.lags})

    def get_lagged_view(self, views: list[str]) -> str:
        """Return the name of the lagged view."""
        validate_choice("lagged", self.lagged, [None, *views])
        return self.lagged or views[0]

    def arrange_rows(self, data: Views) -> Views:
        if (span := int(np.ptp([0, *self.get_lags()]))) > len(data) / 10 and data.runs is None:
            emit_warning(
                f"The lags span {span} of {len(data)} rows, so few held-out rows have them all."
            )
        return as_series(data, 2 * span)

    def select_scorable_rows(self, data: Views) -> Any:
        return np.all([find_lagged_rows(data, lag) >= 0 for lag in self.get_lags()], axis=0)

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        self.get_lags()
        self.get_lagged_view(views)
        if self.list_precomputed_views(views):
            raise InputError("TemporalKernelCCA takes features, and no precomputed kernel.")

    def _compute_residual_dof(self, data: Views, prepared: PreprocessedSample) -> Any:
        return super()._compute_residual_dof(data, prepared) - len(data) + len(self._fitted_rows)

    def _count_free_weights(self, data: Views, ranks: dict[str, Any]) -> Mapping[str, Any]:
        view = self.get_lagged_view(data.names)
        return ranks | {view: ranks[view] * len(self.get_lags())}

    def _get_max_mode_count(self, ranks: Mapping[str, int]) -> int:
        view = self.get_lagged_view(list(ranks))
        return super()._get_max_mode_count({**ranks, view: ranks[view] * len(self.get_lags())})

    def _stack_lags(self, table: Floats, data: Views, rows: Any = slice(None)) -> Floats:
        """Return a new array (`rows`, lags, columns), with zeros where a lagged row is absent."""
        lags = self.get_lags()
        check_memory(32 * table.size * len(lags), f"{len(lags):,} lags", "Use fewer, or pca.")
        indices = np.column_stack([find_lagged_rows(data, lag)[rows] for lag in lags])
        return np.vstack([table, np.zeros(table.shape[1])]).take(indices, axis=0)

    def _expand_lags(self, is_lagged: bool, table: Floats, data: Views, rows: Any) -> Floats:
        """Return a copy of `rows` of `table`, with all lags side by side if `is_lagged`."""
        if not is_lagged:
            return table[rows].copy()
        stack = self._stack_lags(table, data, rows)
        return stack.reshape(len(stack), stack.shape[1] * stack.shape[2])

    def _build_kernel_inputs(
        self, problem: MultiviewProblem, data: Views
    ) -> tuple[list[Floats], Any]:
        """Stack the lags, then centre and scale every view again on the fitted rows."""
        if len(rows := np.flatnonzero(self.select_scorable_rows(data))) < 3:
            _raise_too_few_rows(len(rows))
            rows = np.arange(len(data))
        self._fitted_rows, self._scaling, inputs = rows, {}, []
        for view, table in zip(data.names, problem.tables, strict=True):
            deviations = self._expand_lags(
                view == self.get_lagged_view(data.names), table, data, rows
            )
            deviations -= (means := deviations.mean(axis=0))
            factors = np.ones(len(means))
            if (
                self.get_standardized_views(data.names)[view]
                and not problem.views[view].axes.factors
            ):
                variances = np.einsum("ij,ij->j", deviations, deviations) / (len(rows) - 1)
                deviations *= (factors := compute_inverse_sqrt(variances, variances > 1e-12))
            self._scaling[view] = means, factors
            inputs.append(deviations)
        return inputs, rows

    def _build_scoring_inputs(self, view: str, table: Floats, data: Views) -> Floats:
        means, factors = self._scaling[view]
        is_lagged = view == self.get_lagged_view(list(self._scaling))
        inputs = self._expand_lags(is_lagged, table, data, slice(None))
        inputs -= means
        return np.multiply(inputs, factors, out=inputs)

    def _fit_modes(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        modes, data = super()._fit_modes(problem, layout, prepared), layout.data
        view, rows = self.get_lagged_view(data.names), self._fitted_rows
        lags, names = pd.Index(self.get_lags(), name="lag"), build_mode_index(problem.mode_count)
        units = {v: normalize_columns(x) for v, x in self._training_variates.items()}
        assert isinstance(prepared.features, RowSample)
        stack = self._stack_lags(prepared.features.blocks[view], data, rows)
        stack -= stack.mean(axis=0)
        stack = stack.swapaxes(0, 1)
        for name in ("filters_", "correlogram_"):
            self.__dict__.pop(name, None)
        if self._landmarks[view] is None:
            duals = self._dual_coefficients[view].reshape(len(lags), -1, problem.mode_count)
            factors = self._scaling[view][1].reshape(len(lags), -1, 1)
            expand = problem.views[view].axes.map_to_features
            features = [lags, data.columns[view].to_flat_index()]
            index = pd.MultiIndex.from_product(features, names=["lag", "feature"])
            self.filters_ = pd.DataFrame(
                expand(duals).reshape(-1, problem.mode_count), index, names
            )
            other_scores = problem.graph.average_neighbor_scores(units, view)
            parts = stack @ expand(duals * factors)
            correlations = np.einsum("lij,ij->lj", normalize_columns(parts), other_scores)
            self.correlogram_ = pd.DataFrame(correlations, lags, names)
            # In a periodic signal, a lag with little weight can correlate as well as the true one.
            lag_scores = np.einsum("lij,ij->lj", parts, other_scores)
            modes.weights[data.names.index(view)] = duals[lag_scores.argmax(axis=0), :, names - 1].T
        else:
            lag_scores = np.array(
                [compute_nonlinear_correlations(x, units[view]).max(axis=0) for x in stack]
            )
        self.peak_lags_ = pd.Series(lags[peaks := lag_scores.argmax(axis=0)], names)
        self._peak_features = stack[peaks]
        return modes

    def _add_variates(self, features: SampleBatch, weights: Mapping[str, Floats]) -> SampleBatch:
        """Add the variates to the features of the fitted rows."""
        assert isinstance(features, RowSample)
        rows = self._fitted_rows
        fitted = RowSample.from_blocks({view: features.blocks[view][rows] for view in weights})
        self._peak_variates = dict(self._training_variates)
        return super()._add_variates(fitted, weights)

    def _compute_mode_arrays(
        self, sample: SampleBatch, missing_masks: Mapping[str, Any], graph: ConnectionGraph
    ) -> ModeArrays:
        arrays = super()._compute_mode_arrays(sample, {}, graph)
        view = self.get_lagged_view(list(graph.views))
        del self._fitted_rows
        at_peaks, variates = self._peak_features, self._peak_variates
        del self._peak_features, self._peak_variates
        units = {name: normalize_columns(x) for name, x in variates.items()}
        for quantity, scores in (
            ("loading", units[view]),
            ("cross_loading", graph.average_neighbor_scores(units, view)),
        ):
            arrays[quantity, view] = np.einsum("kij,ik->jk", normalize_columns(at_peaks), scores)
        if self.nonlinear_loadings_:
            loadings = map(compute_nonlinear_correlations, at_peaks, units[view].T[..., None])
            self.nonlinear_loadings_[view] = np.hstack(list(loadings))
        return arrays

    def _apply_signs(self, signs: Floats) -> None:
        super()._apply_signs(signs)
        if hasattr(self, "filters_"):
            self.filters_ *= signs

    def predict(self, X: Any, view: str | None = None) -> Floats:
        """Predict a view that is not lagged, in original units, from the other views' variates."""
        if self._resolve_target_view(view) == self.get_lagged_view(list(self.fitted_views_)):
            raise InputError("The lagged view cannot be predicted. Lag another one instead.")
        return super().predict(X, view)

    def _describe_kernels(self, data: Views) -> Iterator[str]:
        lags, view = self.get_lags(), self.get_lagged_view(data.names)
        yield (
            f"Rows were time points, and {data.variables.get_name(view)} was included at "
            f"{format_count(len(lags), 'lag')} from {lags[0]} to {lags[-1]} rows, within each run. "
            "Rows that lack a lag were not fitted."
        )
        yield from super()._describe_kernels(data)


@skip_in_resample
def _raise_too_few_rows(row_count: int) -> None:
    raise InputError(
        f"Only {row_count} rows have all lags within their run. Use shorter lags. The "
        "rows of a run must follow each other, and groups must be runs."
    )
