"""Convert a sparse estimator's parameters to a block-ascent problem, and solve it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_device_of, copy_to_host
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count
from covary.core.memory import check_memory
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_choice, validate_count
from covary.data.per_view import broadcast_to_views
from covary.data.spatial.feature_structure import align_to_features
from covary.data.views import Views
from covary.estimators.iterative import MAX_START_COUNT, IterativeModel
from covary.estimators.sparse.penalty_terms import (
    Bounds,
    ViewStructure,
    build_moment_view,
    build_penalties,
    build_row_view,
    compute_label_covariances,
    compute_row_label_covariances,
    describe_terms,
    select_visit_covariances,
    stack_rows,
    validate_penalty_parameter,
)
from covary.estimators.sparse.sweep import BoundSweep
from covary.estimators.spectral.linear import describe_estimated_shrinkage, validate_shrinkages
from covary.fitting.protocol import BatchSweep, Sweep, TrainingBatch
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample, ViewTransform
from covary.preprocessing.preprocessed_view import NullSample, PreprocessedView
from covary.samples.row_batches import RowBatch
from covary.solvers.ascent.initialization import (
    AscentSolution,
    find_repeated_modes,
    replace_solutions,
    search_first_mode,
    solve_penalized_modes,
)
from covary.solvers.ascent.loop import MAX_ITERATION_COUNT
from covary.solvers.ascent.penalties import Penalty
from covary.solvers.ascent.problem import AscentProblem
from covary.solvers.links import Link

type PerView = float | Mapping[str, float]
Deflation = Literal["auto", "covariance", "scores"]

DEFAULT_START_COUNT, DEFAULT_TOLERANCE = 6, 1e-6
_MAX_MOMENT_FEATURE_COUNT, _DEFAULT_PERMUTATION_COUNT = 500, 1_000


class AscentModel(IterativeModel):
    """Maximises the covariance of the variates, under penalties and within a metric."""

    swept_parameters = ("l1_bound", "group_bound", "shared_bound")
    statistic_name = "covariance of the first mode"
    statistic_score = (
        None  # its null needs only the cross-covariances, which cost less than moments
    )
    l1_bound: PerView
    shrinkage: Any
    nonnegative: bool | Mapping[str, bool]
    deflation: Deflation
    starts: int | Mapping[str, Any]
    tol: float

    def get_tags(self) -> ModelTags:
        flags = self.nonnegative
        return replace(
            super().get_tags(),
            supports_batch_fit=True,
            requires_rows=False,
            supports_row_batches=True,
            max_moment_feature_count=_MAX_MOMENT_FEATURE_COUNT,
            supports_device=True,
            null_statistic=StatisticKind.OBJECTIVE,
            is_objective_batched=True,
            supports_split_rank_test=True,
            is_sparse=True,
            has_fixed_signs=any(flags.values()) if isinstance(flags, Mapping) else bool(flags),
        )

    def get_bounds(self, views: list[str]) -> dict[str, Bounds]:
        """Return by view the bounds that the swept parameters set."""
        return {
            v: Bounds(fraction)
            for v, fraction in validate_penalty_parameter(
                "l1_bound", self.l1_bound, views, True
            ).items()
        }

    def build_structures(self, data: Views) -> dict[str, ViewStructure]:
        """Return each view's structure, which may depend on feature names but not on subjects."""
        return dict.fromkeys(data.names, ViewStructure())

    def get_shrinkages(self, views: list[str]) -> dict[str, Any]:
        return validate_shrinkages(self.shrinkage, views, default=1.0)

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        validate_choice("deflation", self.deflation, ["auto", "covariance", "scores"])
        if self.deflation == "scores" and self.get_tags().has_fixed_signs and self.n_components > 1:
            raise InputError("With deflation 'scores', later modes cannot stay non-negative.")
        if not (isinstance(self.tol, float) and 0 < self.tol < 1):
            raise InputError(f"tol must be a small number such as 1e-6, not {self.tol!r}.")
        self.get_shrinkages(views)
        self.get_bounds(views)

    def build_layout(self, data: Views, stores_state: bool = False) -> Layout:
        layout = super().build_layout(data, stores_state)
        if not stores_state:  # `fit` validates the structures when it solves
            self.build_structures(data)
        check_memory(
            100 * self._get_start_count() * data.shape[1], "The solver", "Reduce `starts`."
        )
        return layout

    def _get_start_count(self) -> int:
        has_initial_weights = isinstance(self.starts, Mapping)
        return (
            1
            if has_initial_weights
            else validate_count("starts", self.starts, maximum=MAX_START_COUNT)
        )

    def preprocess_view(
        self, view_data: Views, views: list[str], test_data: Views | None, can_rotate: bool
    ) -> PreprocessedView:
        """Preprocess a view for nulls and searches, in float32 if the metric is the identity."""
        view = super().preprocess_view(view_data, views, test_data, can_rotate)
        variances = view.transform.axes.variances
        is_identity = set(self.get_shrinkages(views).values()) == {1}
        return view.cast_rows(np.float32) if is_identity and 1e-6 < variances.max() < 1e6 else view

    def _preprocess_all(self, layout: Layout) -> PreprocessedSample:
        return layout.preprocess_all_rows(as_rows=True, rotate=False)

    def _build_view_penalties(
        self,
        transforms: Mapping[str, ViewTransform],
        structures: Mapping[str, ViewStructure],
        bounds: Mapping[str, Bounds],
    ) -> dict[str, tuple[Penalty, ...]]:
        """Return by view the penalties, or raise InputError if they cannot be applied."""
        is_nonnegative = broadcast_to_views("nonnegative", self.nonnegative, [*structures], False)
        penalties = {}
        for view, structure in structures.items():
            if not isinstance(is_nonnegative[view], bool | np.bool_):
                raise InputError(
                    f"nonnegative must be True or False, not {is_nonnegative[view]!r}."
                )
            penalties[view] = build_penalties(structure, bool(is_nonnegative[view]), [bounds[view]])
            is_penalized = (
                penalties[view] or structure.laplacian is not None or structure.visits is not None
            )
            if is_penalized and transforms[view].axes.factors:
                raise InputError(
                    f"View {view!r} is reduced by `prepare`, so its features cannot be penalised "
                    "too. Omit the reduction, or bound only the other views."
                )
        return penalties

    def _build_problem(
        self,
        samples: Sequence[Mapping[str, PreprocessedView]],
        structures: Mapping[str, ViewStructure],
        bounds: Mapping[str, Bounds],
    ) -> AscentProblem:
        """Return one problem for each of `samples`, on the device of their rows."""
        views, penalized_views, first = list(structures), [], samples[0]
        transforms = {view: item.transform for view, item in first.items()}
        penalties = self._build_view_penalties(transforms, structures, bounds)
        dtypes = {item.rows.dtype for sample in samples for item in sample.values()}
        dtype = get_namespace(first[views[0]].rows).result_type(*dtypes)
        for view, shrinkage in self.get_shrinkages(views).items():
            items = [sample[view] for sample in samples]
            items = items[:1] if all(item is items[0] for item in items) else items
            rows, structure, label_covariances = stack_rows(items, dtype), structures[view], None
            if structure.within_group_weight:
                label_covariances = compute_row_label_covariances(rows, items[0].labels)
            setting = [i.automatic_shrinkage for i in items] if shrinkage == "auto" else shrinkage
            penalized_views.append(
                build_row_view(rows, structure, penalties[view], setting, label_covariances)
            )
        return AscentProblem.from_views(penalized_views, self.get_connections(views).index_pairs)

    def _build_resample_problem(
        self, train: TrainingBatch, structures: Mapping[str, ViewStructure]
    ) -> AscentProblem:
        """Return one problem for each resample of a batch of moments or of rows."""
        names, transforms, sample = (
            train.view_names,
            train.prepared.views,
            train.prepared.components,
        )
        xp, links = get_namespace(sample.subject_count), self.get_connections(names).index_pairs
        penalties = self._build_view_penalties(transforms, structures, self.get_bounds(names))
        for view, transform in transforms.items():
            if transform.axes.factors:  # a resample may retain fewer components than its batch
                is_retained = transform.axes.variances > 0
                sample = sample.scale_block(view, xp.astype(is_retained, xp.float64))
        settings = {
            v: (
                structures[v],
                penalties[v],
                train.shrinkages[v],
                compute_label_covariances(train, sample, v),
            )
            for v in names
        }
        if isinstance(sample, RowBatch):
            counts = sample.subject_count[:, None, None, None]
            views = [
                build_row_view(sample.blocks[v][:, None, ...], *settings[v], subject_counts=counts)
                for v in names
            ]
            return AscentProblem.from_views(views, links, counts)
        views = [build_moment_view(sample.compute_covariance(v, v), *settings[v]) for v in names]
        covariances: dict[Link, tuple[Array, ...]] = {}
        for i, j in links:
            a, b = names[i], names[j]
            covariance = sample.compute_covariance(a, b)
            covariances[i, j] = (
                select_visit_covariances(covariance, structures[a], structures[b]),
            )
        return AscentProblem(views, covariances)

    def _solve_resamples(self, train: TrainingBatch) -> dict[str, Array]:
        structures = self.build_structures(train.layout.data)
        problem = self._build_resample_problem(train, structures)
        solution = self._solve_modes(problem, train.layout.data)
        return {v: w.mT for v, w in self._map_solver_weights(solution.weights, structures).items()}

    def _solve_sample(self, train: TrainingBatch) -> dict[str, Floats]:
        layout, prepared = train.layout, train.prepared
        data = layout.data
        views = {v: PreprocessedView.from_sample(layout, prepared, v) for v in prepared.views}
        structures = self.build_structures(data)
        problem = self._build_problem([views], structures, self.get_bounds(data.names))
        solution = self._solve_modes(problem, data)
        if not solution.converged.all():
            emit_warning(
                f"The solver did not converge in {MAX_ITERATION_COUNT:,} iterations. Loosen the "
                "bounds, reduce fusion or n_components, or increase shrinkage."
            )
        self.shrinkage_ = {
            view: views[view].automatic_shrinkage if shrinkage == "auto" else shrinkage
            for view, shrinkage in self.get_shrinkages(data.names).items()
        }
        self.objective_, solver_weights = solution.objectives[0], solution.weights
        self._record_solver_weights(solver_weights, views, data)
        return {
            view: weights[0].T
            for view, weights in self._map_solver_weights(solver_weights, structures).items()
        }

    def _solve_modes(self, problem: AscentProblem, data: Views) -> AscentSolution:
        """Solve all modes with the requested deflation.

        A bound can truncate a mode. PMA's deflation leaves the remainder, which recurs as a later
        mode.
        """
        initial = (
            self._validate_initial_weights(problem, data)
            if isinstance(self.starts, Mapping)
            else self._get_start_count()
        )
        solve_modes = partial(
            solve_penalized_modes,
            mode_count=self.n_components,
            initialization=initial,
            tolerance=self.tol,
        )
        can_deflate_scores = self.deflation == "auto" and not self.get_tags().has_fixed_signs
        view_indices = range(len(problem.views))
        if self.deflation == "scores" or (
            can_deflate_scores and not all(view.has_identity_metric for view in problem.views)
        ):
            return solve_modes(problem, regressed_views=view_indices)
        solution = solve_modes(problem, regressed_views=())
        if not (modes := find_repeated_modes(problem, solution)).any():
            return solution
        if can_deflate_scores:
            indices = copy_to_device_of(np.flatnonzero(modes), problem.reference)
            subproblem = problem.select_problems(indices, retains_data=True)
            replacement = solve_modes(subproblem, regressed_views=view_indices)
            return replace_solutions(solution, modes > 0, replacement)
        emit_warning(
            f"Mode {modes.max()} largely repeats an earlier one, so it is not a separate finding."
        )
        return solution

    def _record_solver_weights(
        self, solver_weights: Sequence[Array], views: Mapping[str, PreprocessedView], data: Views
    ) -> None:
        """Set any additional fitted attributes from `solver_weights`."""

    def _validate_initial_weights(self, problem: AscentProblem, data: Views) -> list[Floats]:
        initial_weights = []
        for penalized_view, (view, start) in zip(
            problem.views,
            broadcast_to_views("starts", self.starts, data.names).items(),
            strict=True,
        ):
            shape = penalized_view.feature_count, self.n_components
            values = (
                np.zeros(shape)
                if start is None
                else align_to_features(start, data.columns[view], f"The start of {view!r}")
            )
            values = values[:, None] if values.ndim == 1 else values
            if values.shape != shape or not np.isfinite(values).all():
                raise InputError(
                    f"The start of {view!r} must be {shape[0]} features x {shape[1]} modes."
                )
            initial_weights.append(values.T)
        return initial_weights

    def _map_solver_weights(
        self, solver_weights: Sequence[Array], structures: Mapping[str, ViewStructure]
    ) -> dict[str, Array]:
        """Return by view the weights with shape (problems, candidates, axes)."""
        return {
            view: weights[:, 0, ...]
            for view, weights in zip(structures, solver_weights, strict=True)
        }

    def get_default_permutation_count(self) -> int:
        """Return the default size of each null."""
        return _DEFAULT_PERMUTATION_COUNT

    def build_objective_solver(self, data: Views) -> Callable[[Sequence[NullSample]], Floats]:
        """Return a function from null samples of `data` to mode 1's objectives, (samples,)."""
        structures, bounds = self.build_structures(data), self.get_bounds(data.names)

        def solve_samples(samples: Sequence[NullSample]) -> Floats:
            problem = self._build_problem(samples, structures, bounds)
            objectives = search_first_mode(problem, self._get_start_count()).objective
            return np.asarray(copy_to_host(objectives)[:, 0], float)

        return solve_samples

    def build_sweep(self, variants: Sequence[Self], data: Views) -> Sweep:
        structures, bounds = self.build_structures(data), variants[0].get_bounds(data.names)
        solve_problem = self._build_variant_solver(variants, data, structures)
        return lambda samples: solve_problem(self._build_problem(samples, structures, bounds))

    def build_batch_sweep(self, variants: Sequence[Self], data: Views) -> BatchSweep:
        structures = self.build_structures(data)
        solve_problem = self._build_variant_solver(variants, data, structures)
        return lambda train: solve_problem(variants[0]._build_resample_problem(train, structures))

    def _build_variant_solver(
        self, variants: Sequence[Self], data: Views, structures: Mapping[str, ViewStructure]
    ) -> Callable[[AscentProblem], dict[str, Array]]:
        """Return a function that solves all `variants` in one batch."""
        bounds = [variant.get_bounds(data.names) for variant in variants]
        sweep = BoundSweep(bounds, structures, self._get_start_count(), data.shape[1])
        return lambda problem: dict(
            copy_to_host(self._map_solver_weights(sweep.solve_problem(problem), structures))
        )

    def describe_method(self, data: Views) -> Iterator[str]:
        bounds = self.get_bounds(data.names)
        nonnegative = broadcast_to_views("", self.nonnegative, data.names)
        smoothness = validate_penalty_parameter(
            "", getattr(self, "smoothness", 0), data.names, is_fraction=False
        )
        for view, structure in self.build_structures(data).items():
            terms = describe_terms(
                structure, bounds[view], nonnegative[view], smoothness[view], self.shrinkage_[view]
            )
            yield f"For {data.variables.get_name(view)} we used {terms}."
        yield from describe_estimated_shrinkage(self, data)
        if isinstance(self.starts, int) and self.starts > 1:
            yield f"Each mode is the best of {format_count(self.starts, 'start')}."
        yield from super().describe_method(data)
