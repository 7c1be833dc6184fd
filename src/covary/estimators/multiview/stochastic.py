"""CCA of data whose rows and covariance matrices do not fit in memory."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from covary.backend.arrays import Array, Floats
from covary.core.diagnostics import skip_in_resample
from covary.core.errors import InputError
from covary.core.seeds import RandomState, resolve_seed
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_count
from covary.data.chunks import split_memory_mapped
from covary.data.views import Views
from covary.estimators.chunked import ChunkedModel
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.problem import MultiviewProblem
from covary.preprocessing.fitted import FittedView
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.streaming import StreamingMoments
from covary.samples.moments import MomentSample
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.fixed_point import build_block_slices
from covary.solvers.multiview.stochastic import (
    ChunkSource,
    MinibatchDescent,
    compute_score_covariances,
    solve_stochastic_modes,
)

_TOLERANCE, _CHUNK_ROW_COUNT = 3e-4, 2_048
_SD_RANGE = 0.3, 300
_RECENCY_EXPONENT = 4
"""In running summaries, a row's weight grows as this power of its position in the stream."""


@dataclass
class _StreamState:
    """The state that `partial_fit` keeps between chunks."""

    settings: str
    moments: StreamingMoments
    descent: MinibatchDescent


class StochasticCCA(JointModel, ChunkedModel):
    """CCA of two or more views, with memory in proportion to the features, and not their square.

    `fit` takes minibatch steps on the Eckart-Young loss, and then full passes until the modes
    converge. `partial_fit` takes only minibatch steps, and reads each row once.

    Parameters
    ----------
    n_components : int
    shrinkage : float in [0, 1], or a dict by view
    batch_size : int
        The rows of one step.
    max_passes : int
    connections, random_state, prepare
        As for `MultisetCCA`. Chunks and memory-mapped arrays take confounds and scaling only.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(20_000, (40, 30), [0.7], random_state=0).data
    >>> model = StochasticCCA()
    >>> for start in range(0, 20_000, 2_000):
    ...     model = model.partial_fit(data[start : start + 2_000])
    >>> round(model.score(data), 1)
    0.7
    """

    uses_principal_axes = stores_covariance = False
    convergence_hint = "Raise max_passes; or, if features are nearly collinear, set some shrinkage."
    method_name = "stochastic canonical correlation analysis"
    method_references = ("chapman2024",)
    citation_prefix = "based on"

    def __init__(
        self,
        n_components: int = 1,
        *,
        shrinkage: Any = 0.0,
        batch_size: int = 256,
        max_passes: int = 100,
        connections: Any = None,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.batch_size = batch_size
        self.max_passes = max_passes
        self.connections = connections
        self.random_state = random_state
        self.prepare = prepare

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(),
            max_refit_count=100,
            null_statistic=StatisticKind.HELD_OUT,
            cross_product_statistic=StatisticKind.MULTISET,
            max_cross_product_features=2_000,
        )

    def _list_unit_free_views(self, views: list[str]) -> list[str]:
        return self._list_unregularized_views(views)

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        validate_count("batch_size", self.batch_size, minimum=2)
        validate_count("max_passes", self.max_passes, minimum=0)

    def _build_descent(self, shrinkages: list[float], views: Iterable[str]) -> MinibatchDescent:
        seed, pairs = resolve_seed(self.random_state), self.get_connections(views).index_pairs
        return MinibatchDescent(shrinkages, pairs, self.n_components, self.batch_size, seed)

    def _solve_chunks(
        self, chunks: ChunkSource, shrinkages: list[float], views: list[str]
    ) -> MultiviewSolution:
        descent = self._build_descent(shrinkages, views)
        pairs = self.get_connections(views).index_pairs
        return solve_stochastic_modes(
            chunks, descent, shrinkages, pairs, self.n_components, _TOLERANCE, self.max_passes
        )

    @skip_in_resample
    def _check_feature_scales(self, variances: Mapping[str, Floats]) -> None:
        """Check the SDs, because with shrinkage the steps use float32 and the features' units."""
        for view, shrinkage in self.get_shrinkages(list(variances)).items():
            max_sd = float(np.sqrt(variances[view].max()))
            if shrinkage and max_sd and not _SD_RANGE[0] < max_sd < _SD_RANGE[1]:
                raise InputError(
                    f"The largest SD in view {view!r} is {max_sd:.2g}. With shrinkage, it must be "
                    f"between {_SD_RANGE[0]} and {_SD_RANGE[1]}. Standardise or rescale it."
                )

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        self._check_feature_scales(dict(zip(problem.views, problem.variances, strict=True)))
        tables = [table.astype(np.float32) for table in problem.tables]
        starts = range(0, len(tables[0]), _CHUNK_ROW_COUNT)
        parts = [[table[start : start + _CHUNK_ROW_COUNT] for table in tables] for start in starts]
        return self._solve_chunks(lambda: parts, problem.shrinkages, list(problem.views))

    def _find_streaming_conflict(self, first_chunk: Views) -> str | None:
        if any(
            view.pca
            for view in self.get_preprocessing().resolve_view_parameters(first_chunk.names).values()
        ):
            return "PCA"
        return super()._find_streaming_conflict(first_chunk)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to a `Views`, or to two tables. Memory-mapped ones are read a chunk at a time."""
        self.__dict__.pop("_stream", None)
        if (chunks := split_memory_mapped(X, y)) and not self._find_streaming_conflict(
            chunks.first_row
        ):
            return self.fit_chunks(chunks)
        return super().fit(X, y)

    def fit_chunks(self, chunks: Iterable[Any]) -> Self:
        """Fit to `chunks`, which must support repeated iteration. Each is a `Views` or a pair."""
        self.__dict__.pop("_stream", None)
        if isinstance(chunks, Iterator):
            raise InputError(
                "fit_chunks needs several passes, and a generator gives one. Give a list, or an "
                "object with __iter__; or call partial_fit on each chunk."
            )
        moments, y = self._run_first_pass(chunks)
        fitted_views, variances = moments.fit_views()
        ranks = {view: int(np.count_nonzero(x)) for view, x in variances.items()}
        if (
            sum(sorted(ranks[v] for v in self._list_unregularized_views(list(ranks)))[-2:])
            >= moments.row_count
        ):
            raise InputError(
                f"With {moments.row_count:,} rows, so many features reach a correlation of 1 "
                "whatever the data. Set some shrinkage."
            )

        if self.n_components > (max_count := min(ranks.values())):
            raise InputError(
                f"n_components is {self.n_components}, but the maximum is {max_count}."
            )
        self._check_feature_scales(variances)

        def iterate_tables() -> Iterator[list[Array]]:
            row_count = 0
            for chunk, _ in self._iterate_chunks(chunks):
                row_count += len(chunk)
                yield _preprocess_chunk(fitted_views, chunk)
            if row_count != moments.row_count:
                raise InputError(
                    f"The chunks had {moments.row_count:,} rows at first, and later {row_count:,}."
                )

        modes = self._solve_chunks(
            iterate_tables,
            list(self.get_shrinkages(list(fitted_views)).values()),
            list(fitted_views),
        )
        products = list(compute_score_covariances(iterate_tables(), modes.weights))
        variate_covariances = np.vstack(
            [w.T @ x for w, x in zip(modes.weights, products, strict=True)]
        )
        return self._record_streamed_fit(
            fitted_views, variances, moments, modes, products, y, variate_covariances
        )

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Update the fit with one chunk of rows. Chunks should be random samples of all rows.

        The summaries are running estimates. After `fit`, `load` or `set_params` it restarts.
        """
        data, stream = self._validate_training_data(X, y), self.__dict__.get("_stream")
        if not len(data):
            return self
        if stream is None or stream.settings != repr(self):
            moments = self._create_accumulator(data)
            shrinkages = list(self.get_shrinkages(data.names).values())
            stream = _StreamState(repr(self), moments, self._build_descent(shrinkages, data.names))
        stream.moments.add_chunk(data)
        self._stream, (fitted_views, variances) = stream, stream.moments.fit_views()
        if stream.moments.row_count > self.batch_size:
            self._check_feature_scales(variances)
        stream.descent.run_steps(tables := _preprocess_chunk(fitted_views, data))
        chunk_weight = 1 - (1 - len(data) / stream.moments.row_count) ** _RECENCY_EXPONENT
        modes, products, variate_covariances = stream.descent.summarize_modes(tables, chunk_weight)
        y = None if X is data else y
        return self._record_streamed_fit(
            fitted_views, variances, stream.moments, modes, products, y, variate_covariances
        )

    def _record_streamed_fit(
        self,
        fitted_views: dict[str, FittedView],
        variances: Mapping[str, Floats],
        moments: StreamingMoments,
        modes: MultiviewSolution,
        products: list[Floats],
        y: Any,
        variate_covariances: Floats,
    ) -> Self:
        """Set the fitted attributes. `products` are the features' covariances with all variates."""
        views, pairs = list(fitted_views), dict[Any, Any]()
        self.rank_ = {view: int(np.count_nonzero(x)) for view, x in variances.items()}
        weights = {
            v: x * (variances[v] > 0)[:, None]
            for v, x in self._record_objectives(modes, views).items()
        }
        slices = dict(zip(views, build_block_slices([self.n_components] * len(views)), strict=True))
        for view, product in zip(views, products, strict=True):
            # Only the diagonal is read.
            pairs[view, view] = np.broadcast_to(variances[view], (len(product),) * 2)
            for other, mode_slice in slices.items():
                pairs[view, (other, "variates")] = product[:, mode_slice]
                pairs[(view, "variates"), (other, "variates")] = variate_covariances[
                    slices[view], mode_slice
                ]
        sample = MomentSample(np.asarray(moments.row_count), {}, {}, pairs)
        scale_factors = {v: fitted_views[v].scale_factors for v in views}
        self._record_sample(fitted_views, sample, weights, scale_factors, {}, y)
        self._record_covariances()
        self._row_digests = moments.row_digests
        self.shrinkage_, self.is_degenerate_ = self.get_shrinkages(views), False
        return self


def _preprocess_chunk(fitted_views: Mapping[str, FittedView], data: Views) -> list[Array]:
    return [view.transform_features(data).astype(np.float32) for view in fitted_views.values()]
