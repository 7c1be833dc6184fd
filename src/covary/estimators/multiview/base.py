"""The base class of multiview estimators without penalties on single features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from covary.backend.arrays import Floats, stack_padded
from covary.core.diagnostics import emit_warning
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_count
from covary.data.views import Views
from covary.estimators.iterative import MAX_START_COUNT, IterativeModel
from covary.estimators.multiview.problem import MultiviewProblem
from covary.estimators.spectral.linear import describe_shrinkage, validate_shrinkages
from covary.fitting.protocol import TrainingBatch
from covary.linalg.principal_axes import PrincipalAxes
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample, ViewTransform
from covary.preprocessing.preprocessed_view import NullSample
from covary.samples.protocol import Block
from covary.samples.row_batches import RowBatch
from covary.samples.rows import RowSample
from covary.solvers.mode_matching import normalize_columns
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.fixed_point import (
    COARSE_TOLERANCE,
    FINE_TOLERANCE,
)

_RESAMPLE_TOLERANCE = 1e-6


class FirstModes(NamedTuple):
    """The first mode of each null sample."""

    statistics: Floats
    variates: Floats
    """(samples, views, subjects), with unit norm."""


class _NullInputs(NamedTuple):
    """The fields of a `MultiviewProblem` that differ between null samples."""

    sample: RowSample | RowBatch
    transforms: dict[str, ViewTransform]
    shrinkages: list[Any]


class JointModel(IterativeModel):
    """An estimator whose solver a permutation test can call without fitting a model.

    Attributes
    ----------
    objective_ : array, (modes,)
        Each mode's value of the method's criterion.
    shrinkage_ : dict by view
    """

    connections: Any
    uses_principal_axes = True
    statistic_name = "correlation of the first mode"
    statistic_score: tuple[str, str] | None = None
    degeneracy_hint = "Set shrinkage, such as 'auto', or reduce the views with pca."
    convergence_hint = "More shrinkage, or fewer modes, may help."

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        raise NotImplementedError

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(),
            null_statistic=StatisticKind.OBJECTIVE,
            has_cross_covariance_modes=False,
        )

    def build_structures(self, data: Views) -> Any:
        """Return the solver's inputs other than the views' values. Null transforms keep them
        fixed.
        """
        return None

    def get_shrinkages(self, views: list[str]) -> dict[str, Any]:
        return validate_shrinkages(getattr(self, "shrinkage", 1.0), views, default=0.0)

    def _list_unit_free_views(self, views: list[str]) -> list[str]:
        return self._list_unregularized_views(views) if self.uses_principal_axes else []

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        self.get_shrinkages(views)
        validate_count("starts", getattr(self, "starts", 1), maximum=MAX_START_COUNT)

    def build_layout(self, data: Views, stores_state: bool = False) -> Layout:
        layout = super().build_layout(data, stores_state)
        if not stores_state:  # `fit` validates the structures when it solves
            self.build_structures(layout.data)
        if self.get_tags().supports_label_blocks and (guide := self.build_guide(layout.data)):
            return layout.with_guides(guide)
        return layout

    def _resolve_shrinkages(self, train: TrainingBatch) -> Mapping[str, Any]:
        return train.shrinkages

    def _build_problem(self, train: TrainingBatch) -> MultiviewProblem:
        sample, views = train.prepared.components, train.prepared.views
        return MultiviewProblem(
            sample,
            views,
            list(self._resolve_shrinkages(train).values()),
            self.get_connections(train.view_names),
            self.build_structures(train.layout.data),
            train.mode_count,
            _RESAMPLE_TOLERANCE if train.is_resample else FINE_TOLERANCE,
            [  # the axes are residuals, so the guide's confounds do not change their covariances
                sample.compute_covariance(view, guide) @ views[view].guide_whitener
                for view, guide in train.layout.guide_blocks.items()
            ],
        )

    def _solve_sample(self, train: TrainingBatch) -> dict[str, Floats]:
        problem = self._build_problem(train)
        self.shrinkage_ = dict(zip(problem.views, problem.shrinkages, strict=True))
        return self._record_objectives(
            self._fit_modes(problem, train.layout, train.prepared), train.view_names
        )

    def _solve_resamples(self, train: TrainingBatch) -> dict[str, Floats]:
        modes = self._solve_modes(self._build_problem(train))
        return dict(zip(train.view_names, modes.weights, strict=True))

    def _record_objectives(self, modes: MultiviewSolution, views: list[str]) -> dict[str, Floats]:
        if not modes.converged:
            emit_warning(f"{type(self).__name__} did not converge. {self.convergence_hint}")
        self.objective_ = modes.objectives
        return dict(zip(views, modes.weights, strict=True))

    def _fit_modes(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        """Solve the modes, and set any additional fitted attributes."""
        return self._solve_modes(problem)

    def _count_free_weights(self, data: Views, ranks: dict[str, Any]) -> Mapping[str, Any]:
        """Return by view the number of free parameters of one mode, given each sample's `ranks`."""
        return ranks

    def _compute_residual_dof(self, data: Views, prepared: PreprocessedSample) -> Any:
        return reduce(np.minimum, (view.residual_dof for view in prepared.views.values()))

    def _list_joint_weight_counts(self, views: list[str], counts: Mapping[str, Any]) -> list[Any]:
        """Return the unregularized weights of each set of views that could fit perfectly."""
        return [counts.get(a, 1) + counts.get(b, 1) for a, b in self.get_connections(views).pairs]

    def _is_degenerate(self, train: TrainingBatch, coefficients: dict[str, Floats]) -> Any:
        data, prepared = train.layout.data, train.prepared
        if not (free_views := self._list_unregularized_views(data.names)):
            return False
        counts = self._count_free_weights(data, {v: x.axes.rank for v, x in prepared.views.items()})
        totals = self._list_joint_weight_counts(data.names, {v: counts[v] for v in free_views})
        return reduce(np.maximum, totals) > self._compute_residual_dof(data, prepared)

    def get_default_permutation_count(self) -> int:
        """Return the default size of each null. A guided model has a null for every view."""
        return 199 if self.get_tags().uses_labels else 999

    def build_objective_solver(self, data: Views) -> Callable[[Sequence[NullSample]], Floats]:
        """Return a function from null samples of `data` to their test statistics, (samples,)."""
        solve_samples = self.build_first_mode_solver(data)
        return lambda samples: solve_samples(samples).statistics

    def build_first_mode_solver(self, data: Views) -> Callable[[Sequence[NullSample]], FirstModes]:
        """Return a solver of mode 1 in null samples of `data`, with a coarse tolerance."""
        structures, guide = self.build_structures(data), self.build_guide(data) or {}
        is_batched = self.get_tags().is_objective_batched

        def solve_samples(samples: Sequence[NullSample]) -> FirstModes:
            inputs = (
                [self._stack_null_samples(samples)]
                if is_batched
                else map(self._unpack_null_sample, samples)
            )
            problems = (self._build_null_problem(item, structures, guide) for item in inputs)
            statistics, variates = zip(*map(self._solve_first_modes, problems), strict=True)
            shape = len(samples), len(data.names), -1
            return FirstModes(np.ravel(statistics), np.reshape(variates, shape))

        return solve_samples

    def _get_null_shrinkages(self, sample: NullSample) -> list[Any]:
        settings = self.get_shrinkages(list(sample)).items()
        return [sample[view].automatic_shrinkage if s == "auto" else s for view, s in settings]

    def _unpack_null_sample(self, sample: NullSample) -> _NullInputs:
        rows = RowSample.from_blocks({view: part.rows for view, part in sample.items()})
        transforms = {view: part.transform for view, part in sample.items()}
        return _NullInputs(rows, transforms, self._get_null_shrinkages(sample))

    def _stack_null_samples(self, samples: Sequence[NullSample]) -> _NullInputs:
        """Return the inputs of a batch, whose axes are padded with zeros."""
        rows, transforms = dict[Block, Floats](), {}
        for view, first in samples[0].items():
            rows[view] = stack_padded([sample[view].rows for sample in samples])
            variances = stack_padded([sample[view].transform.axes.variances for sample in samples])
            transforms[view] = replace(first.transform, axes=PrincipalAxes(variances, (), False))
        shrinkages = np.transpose(list(map(self._get_null_shrinkages, samples)))[..., None]
        return _NullInputs(RowBatch.from_centered_blocks(rows), transforms, list(shrinkages))

    def _build_null_problem(
        self, inputs: _NullInputs, structures: Any, guide: dict[str, Floats]
    ) -> MultiviewProblem:
        rows = inputs.sample.blocks
        return MultiviewProblem(
            *inputs,
            self.get_connections(inputs.transforms),
            structures,
            1,
            COARSE_TOLERANCE,
            [rows[view].mT @ x / np.sqrt(max(1, len(x) - 1)) for view, x in guide.items()],
        )

    def _solve_first_modes(self, problem: MultiviewProblem) -> FirstModes:
        modes = self._solve_modes(problem)
        pairs = zip(problem.tables, modes.weights, strict=True)
        variates = np.stack([normalize_columns(table @ w)[..., 0] for table, w in pairs], axis=-2)
        if self.statistic_name != JointModel.statistic_name:
            return FirstModes(modes.objectives[..., 0], variates)
        first, second = np.transpose(problem.graph.index_pairs)
        correlations = np.vecdot(variates[..., first, :], variates[..., second, :])
        return FirstModes(correlations.mean(axis=-1), variates)

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from describe_shrinkage(self, data)
        yield from super().describe_method(data)
