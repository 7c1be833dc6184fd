"""The interface between the engine and an estimator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeGuard

import numpy as np
import pandas as pd

from covary.backend.arrays import Array, Floats, get_namespace
from covary.core.diagnostics import is_inside_resample
from covary.core.tags import ModelTags
from covary.data.connections import ConnectionGraph
from covary.data.digests import RowDigests
from covary.data.per_view import broadcast_to_views
from covary.data.views import Views
from covary.fitting.mode_arrays import ModeArrays
from covary.fitting.moments.shrinkage_search import InnerFolds, select_sample_shrinkages
from covary.fitting.regression.components import iterate_row_folds
from covary.fitting.spectral import Decomposition
from covary.preprocessing.fitted import FittedView
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample
from covary.preprocessing.preprocessed_view import PreprocessedView
from covary.samples.draws import Counts
from covary.samples.moments import MomentSample
from covary.samples.protocol import SampleBatch
from covary.samples.rows import RowSample
from covary.solvers.regression.kernel_pls import RegressionComponents
from covary.solvers.shrinkage import estimate_shrinkage

type Sweep = Callable[[Sequence[Mapping[str, PreprocessedView]]], dict[str, Array]]
"""From preprocessed samples to the first mode's weights by view: (samples, candidates, axes)."""
type BatchSweep = Callable[["TrainingBatch"], dict[str, Array]]
"""A `Sweep` of the resamples of one batch."""


@dataclass(frozen=True)
class TrainingBatch:
    """The preprocessed training subjects of one sample, or of a batch of resamples."""

    layout: Layout
    prepared: PreprocessedSample
    mode_count: int
    shrinkage_settings: Mapping[str, Any]
    """By view, a number, "auto" or "cv"."""
    estimate_shrinkage: Callable[[str], Array] | None = None
    """For moments, which lack the fourth moments that "auto" requires: a view's (batch, 1)."""
    search_shrinkages: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """For a resample of the rows of `layout.data`: it resolves each "cv" in the given settings."""
    compute_inner_folds: Callable[[], Iterator[MomentSample]] | None = None
    """For a resample of the rows of `layout.data`: it implements `iterate_inner_folds`."""
    is_resample: bool = field(default_factory=is_inside_resample)
    """Whether covary started this fit. A solver may then be less precise, and should not raise."""

    @property
    def view_names(self) -> list[str]:
        """The names of the views, in order."""
        return list(self.prepared.views)

    @property
    def ranks(self) -> dict[str, int]:
        """For one sample, the number of axes of each view that have a non-zero variance."""
        return {name: int(view.axes.rank) for name, view in self.prepared.views.items()}

    @cached_property
    def shrinkages(self) -> dict[str, Any]:
        """`shrinkage_settings`, with a number for each "auto" and each "cv"."""
        estimate = self.estimate_shrinkage or self._estimate_from_rows
        settings = {view: self.shrinkage_settings[view] for view in self.view_names}
        names = {view: s for view, s in settings.items() if isinstance(s, str)}
        settings |= {view: estimate(view) for view, name in names.items() if name == "auto"}
        if "cv" in names.values():
            settings |= (self.search_shrinkages or self._search_all_rows)(settings)
        return settings

    def _search_all_rows(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return select_sample_shrinkages(self.prepared, self.layout, self._split_rows(), settings)

    def _split_rows(self) -> Counts:
        counts = np.ones((1, len(self.layout)), bool)
        return InnerFolds.from_data(self.layout.data).split_counts(counts)

    def iterate_inner_folds(self) -> Iterator[MomentSample]:
        """Yield for consecutive resamples the moments (training or test set, folds, resamples).

        Both sets are centred on the training set. This requires the tag `has_inner_folds`.
        """
        if self.compute_inner_folds is not None:
            return self.compute_inner_folds()
        return iterate_row_folds(self.prepared, self.layout, self._split_rows())

    def _estimate_from_rows(self, view: str) -> float:
        assert isinstance(self.prepared.features, RowSample)
        return estimate_shrinkage(self.prepared.features.blocks[view])

    def compute_covariance(self, first: str, second: str) -> Array:
        """Return (..., axes of `first`, axes of `second`). Without PCA, axes may be features."""
        return self.prepared.components.compute_covariance(first, second)

    def iterate_samples(self) -> Iterator[Self]:
        """Yield each resample of a batch without its batch axis, for a solver that takes one."""
        for index in range(len(self.prepared.components.subject_count)):
            shrinkages = {
                view: float(values[index, 0]) if np.ndim(values) else values
                for view, values in self.shrinkages.items()
            }
            prepared = self.prepared.select_resample(index)
            yield replace(self, prepared=prepared, shrinkage_settings=shrinkages)


@dataclass(frozen=True)
class Solution:
    """What a solver returns for a `TrainingBatch`. Arrays have the batch's leading axes."""

    coefficients: dict[str, Array]
    """By view, (..., axes, modes). Modes that a resample lacks are zero."""
    is_degenerate: Array = False
    """Whether a correlation is 1 by construction."""
    decomposition: Decomposition | None = None
    """For a spectral model, all of its modes."""
    regression: RegressionComponents | None = None
    """For a model that predicts targets, the components of its prediction, on the views' axes."""


@dataclass(frozen=True)
class Fit:
    """A training batch with its solution."""

    train: TrainingBatch
    solution: Solution

    @property
    def decomposition(self) -> Decomposition:
        """The solution of a spectral model."""
        assert self.solution.decomposition is not None
        return self.solution.decomposition

    def compute_weights(self) -> dict[str, Array]:
        """Return by view (..., features, modes): the weights on the preprocessed features."""
        weights = {}
        for name, view in self.train.prepared.views.items():
            is_nonconstant = get_namespace(view.scale_factors).astype(
                view.scale_factors > 0, view.scale_factors.dtype
            )
            weights[name] = view.axes.map_to_features(self.solution.coefficients[name])
            weights[name] = weights[name] * is_nonconstant[..., None]
        return weights


class BatchModel:
    """What the engine requires of an estimator. `covary.LinearModel` implements it."""

    fitted_views_: dict[str, FittedView]
    n_components_: int
    n_subjects_: int
    correlations_: Floats
    weights_: dict[str, pd.DataFrame]
    loadings_: dict[str, pd.DataFrame]
    cross_loadings_: dict[str, pd.DataFrame]
    _variances: dict[str, Floats]
    _row_digests: RowDigests | None

    swept_parameters: tuple[str, ...] = ()
    """The parameters whose values `build_sweep` solves together. Without any, a search refits."""

    def get_tags(self) -> ModelTags:
        """Return its capabilities under its current parameters."""
        raise NotImplementedError

    def get_untuned_model(self) -> "BatchModel":
        """Return the model whose parameters this one searches, or else this model."""
        return self

    def supports_stepwise_multiset_test(self, views: list[str]) -> bool:
        """Return whether the multiset statistic is calibrated for the modes after the first."""
        return False

    def build_first_mode_model(self) -> "BatchModel":
        """Return a spectral model of one mode, its first, if it has the tag `predicts_targets`."""
        raise NotImplementedError

    def fix_mode_count(self, data: Views) -> Self:
        """Return the model with the `n_components` that it would choose for `data`."""
        return self

    def score_predictions(self, data: Views, mode_count: int) -> ModeArrays:
        """Return Q² in `data` as `score_batch` does, if it has the tag `predicts_targets`."""
        raise NotImplementedError

    def get_preprocessing(self) -> Prepare:
        """Return its preprocessing parameters."""
        raise NotImplementedError

    def get_shrinkages(self, views: list[str]) -> dict[str, Any]:
        """Return by view the s of its metric (1 - s)Σ + sI, or "auto" or "cv"."""
        return dict.fromkeys(views, 1.0)

    def list_cross_validated_views(self, views: list[str]) -> list[str]:
        """Return the views whose shrinkage each fit chooses by cross-validation."""
        return [view for view, setting in self.get_shrinkages(views).items() if setting == "cv"]

    def get_standardized_views(self, views: list[str]) -> dict[str, bool]:
        """Return by view whether `weights_` are for standardised features, not original units."""
        return broadcast_to_views("scale", self.get_preprocessing().scale, views, default=True)

    def get_connections(self, views: Iterable[str]) -> ConnectionGraph:
        """Return the pairs of views that it relates."""
        return ConnectionGraph.from_connections(views, getattr(self, "connections", None))

    def list_precomputed_views(self, views: list[str]) -> list[str]:
        """Return the views that are kernels, with a column for each subject."""
        return []

    def arrange_rows(self, data: Views) -> Views:
        """Return `data` with the groups that resampling this model requires."""
        return data

    def select_scorable_rows(self, data: Views) -> Any:
        """Return the rows whose variates count in a correlation."""
        return slice(None)

    def build_guide(self, data: Views) -> dict[str, Floats] | None:
        """Return by view orthonormal columns of any labels or reference that guide the fit."""
        return None

    def build_layout(self, data: Views, stores_state: bool = False) -> Layout:
        """Validate the parameters and `data`, and convert `data` to numeric blocks.

        With `stores_state`, the fitted steps can also transform new subjects with missing values.
        """
        raise NotImplementedError

    def preprocess_batch(
        self, sample: SampleBatch, layout: Layout, shrinkages: Mapping[str, Any]
    ) -> PreprocessedSample:
        """Fit and apply the preprocessing steps of `layout` to one resample or a batch."""
        raise NotImplementedError

    def solve_batch(self, train: TrainingBatch) -> Solution:
        """Compute the weights. The engine calls this on a copy, so it may set attributes.

        Unless the tag `requires_rows` is False, `train` holds the rows of one sample.
        """
        raise NotImplementedError

    def solve_full_sample(self, data: Views, layout: Layout | None = None) -> Fit:
        """Preprocess and solve all subjects. Raise InputError if the fit has no meaning."""
        raise NotImplementedError

    def variates(self, X: Any, y: Any = None) -> dict[str, pd.DataFrame]:
        """Return the scores of a fitted model by view."""
        raise NotImplementedError

    def apply_weights(self, features: Mapping[str, Floats], data: Views) -> dict[str, Floats]:
        """Return the variates of features that `fitted_views_` has preprocessed."""
        raise NotImplementedError

    def transform_held_out(self, data: Views) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return by view the variates, and the confound columns still to be removed from them."""
        raise NotImplementedError

    def transform_scorable_rows(self, data: Views) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return `transform_held_out` for the `select_scorable_rows` rows."""
        rows, (variates, confounds) = self.select_scorable_rows(data), self.transform_held_out(data)
        return {v: x[rows] for v, x in variates.items()}, {v: z[rows] for v, z in confounds.items()}

    def preprocess_view(
        self, view_data: Views, views: list[str], test_data: Views | None, can_rotate: bool
    ) -> PreprocessedView:
        """Preprocess one of `views` alone. Without `can_rotate`, omit any principal axes."""
        raise NotImplementedError

    def build_batch_sweep(self, variants: Sequence[Self], data: Views) -> BatchSweep:
        """Return `build_sweep`'s solver for a batch of rows, if it `supports_row_batches`."""
        raise NotImplementedError

    def build_sweep(self, variants: Sequence[Self], data: Views) -> Sweep:
        """Return a solver of mode 1 for models that differ only in `swept_parameters`."""
        raise NotImplementedError


def is_batch_model(model: object) -> TypeGuard[BatchModel]:
    """Return whether `model` is a covary estimator, and not a pipeline, search or marker."""
    return isinstance(model, BatchModel)
