"""The base class of estimators with an iterative solver."""

from dataclasses import replace

import numpy as np

from covary.backend.arrays import Array, Floats
from covary.backend.devices import copy_to_host
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.tags import ModelTags
from covary.estimators.base import LinearModel
from covary.fitting.loadings import add_variates, compute_correlations
from covary.fitting.mode_arrays import CORRELATION
from covary.fitting.protocol import Fit, Solution, TrainingBatch

MAX_START_COUNT = 1_000


class IterativeModel(LinearModel):
    """An estimator whose solver iterates, on one sample or on a batch of resamples.

    Attributes
    ----------
    singular_values_ : array, (modes,)
        The covariance of the variates, as a mean over the connected pairs of views.
    rank_ : dict by view
        The number of non-constant features, or of components.
    """

    n_components: int
    degeneracy_hint = "Use more shrinkage, a tighter bound, or fewer features."
    empty_mode_message = "No feasible weights give a positive covariance in mode {}."

    def get_tags(self) -> ModelTags:
        # A solver may read more of the data than its blocks, so each subclass opts in.
        return replace(super().get_tags(), supports_batch_fit=False)

    def _solve_sample(self, train: TrainingBatch) -> dict[str, Floats]:
        """Return by view the axes x modes coefficients of one sample."""
        raise NotImplementedError

    def _solve_resamples(self, train: TrainingBatch) -> dict[str, Array]:
        """Return by view the (batch, axes, modes) coefficients, if `requires_rows` is False."""
        raise NotImplementedError

    def _is_degenerate(self, train: TrainingBatch, coefficients: dict[str, Array]) -> Array:
        """Return whether the first correlation of each sample is 1 by construction."""
        views, sample = train.view_names, train.prepared.components
        if not (free_views := self._list_unregularized_views(views)):
            return False
        rank = sum(copy_to_host(train.prepared.views[view].axes.rank) for view in free_views)
        if not np.any(spans_sample := rank >= copy_to_host(sample.subject_count) - 1):
            return False
        arrays = compute_correlations(
            add_variates(sample, coefficients), self.get_connections(views)
        )
        return spans_sample & (copy_to_host(arrays[CORRELATION])[..., 0] > 1 - 1e-4)

    def solve_batch(self, train: TrainingBatch) -> Solution:
        if train.prepared.components.subject_count.ndim:
            coefficients = self._solve_resamples(train)
        else:
            self.rank_ = train.ranks
            coefficients = self._solve_sample(train)
        return Solution(coefficients, self._is_degenerate(train, coefficients))

    def _check_solution(self, fit: Fit) -> None:
        if fit.solution.is_degenerate:
            raise InputError(
                f"With {len(fit.train.layout)} subjects, so many features reach a correlation of 1 "
                f"whatever the data. {self.degeneracy_hint}"
            )
        nonzero_counts = np.sum([x.any(axis=0) for x in fit.compute_weights().values()], axis=0)
        if len(empty_modes := np.flatnonzero(nonzero_counts < 2)):
            emit_warning(self.empty_mode_message.format(empty_modes[0] + 1))
