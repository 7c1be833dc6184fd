"""Kernel CCA."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from covary.backend.arrays import Floats
from covary.core.citations.bibliography import format_citation
from covary.core.errors import InputError
from covary.core.seeds import RandomState, resolve_seed
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_count, validate_nonnegative
from covary.data.alignment.features import align_features
from covary.data.per_view import broadcast_to_views
from covary.data.views import Views
from covary.estimators.multiview.problem import MultiviewProblem
from covary.estimators.nonlinear.base import NonlinearModel, build_confound_bases
from covary.estimators.nonlinear.kernel_embedding import (
    EmbeddingOptions,
    KernelEmbedding,
    Optimizations,
    embed_view,
)
from covary.estimators.nonlinear.kernel_functions import (
    LINEAR,
    PRECOMPUTED,
    check_kernel,
    check_kernel_parameters,
)
from covary.estimators.spectral.linear import validate_shrinkages
from covary.execution import limit_scipy_blas
from covary.fitting.protocol import TrainingBatch
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample
from covary.solvers.kernel.modes import solve_kernel_modes
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.fixed_point import COARSE_TOLERANCE, FINE_TOLERANCE

MAX_EXACT_SUBJECT_COUNT, DEFAULT_LANDMARK_COUNT = 5_000, 1_000
_MAX_LANDMARK_COUNT, _TESTED_AXIS_COUNT = 20_000, 300
_MIN_APPROXIMATED_LANDMARK_COUNT = 600
"""A resample with this many landmarks has the coarse tolerance, and may be stored in float32."""


class KernelCCA(NonlinearModel):
    """CCA of two or more views in the spaces of their kernels, which for nonlinear associations.

    Any two views correlate well in the sample, so read the held-out correlation.

    Parameters
    ----------
    n_components : int
    kernel : a name, a callable, or a dict of these by view
        One of scikit-learn's pairwise kernels, on preprocessed features. A callable takes two
        tables, or two subjects. A "precomputed" view has a column for each training subject.
    gamma : float or None, or a dict by view
        By default about 1 over the mean distance between subjects.
    kernel_params : dict or None
        Further settings of the kernels that have them, such as {"degree": 2}.
    shrinkage : float in [0, 1], "auto", or a dict by view
        As for `RidgeCCA`, which a linear kernel equals. Other kernels need some. For them, "auto"
        is a ridge of 0.05 times the kernel's variance over the root of the number of subjects.
    n_landmarks : int or None
        The number of random landmark subjects (Nyström method). By default the fit is exact up to
        5,000 subjects. Beyond that it has 1,000.
    connections, random_state, prepare
        As for `MultisetCCA`. The seed chooses the landmarks.

    Attributes
    ----------
    gamma_ : dict by view
    singular_values_ : array, (modes,)
        The covariance of the variates, which have length 1 in the shrunk covariance.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 600, 3))
    >>> y[:, 0] += 2 * x[:, 1] ** 2
    >>> model = KernelCCA().fit(x[:300], y[:300])
    >>> model.score(x[300:], y[300:]) > 0.8, int(model.nonlinear_loadings_["X"][1].idxmax())
    (True, 1)
    """

    method_name = "kernel canonical correlation analysis"
    method_references = ("hardoon2004",)

    def __init__(
        self,
        n_components: int = 1,
        *,
        kernel: Any = "rbf",
        gamma: Any = None,
        kernel_params: Mapping[str, Any] | None = None,
        shrinkage: Any = "auto",
        n_landmarks: int | None = None,
        connections: Any = None,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.kernel_params = kernel_params
        self.shrinkage = shrinkage
        self.n_landmarks = n_landmarks
        self.connections = connections
        self.random_state = random_state
        self.prepare = prepare

    def get_kernels(self, views: list[str]) -> dict[str, Any]:
        """Return each view's kernel. A view that a dict omits is linear."""
        return broadcast_to_views("kernel", self.kernel, views, default=LINEAR)

    def get_tags(self) -> ModelTags:
        kernels = self.kernel.values() if isinstance(self.kernel, Mapping) else [self.kernel]
        return replace(
            super().get_tags(),
            null_statistic=StatisticKind.REFIT,
            cross_product_statistic=StatisticKind.MULTISET,
            prewhitens_scores=True,
            uses_kernels=True,
            is_nonlinear=any(kernel != LINEAR for kernel in kernels),
        )

    def list_precomputed_views(self, views: list[str]) -> list[str]:
        return [view for view, kernel in self.get_kernels(views).items() if kernel == PRECOMPUTED]

    def get_shrinkages(self, views: list[str]) -> dict[str, Any]:
        return validate_shrinkages(self.shrinkage, views, default="auto")

    def _resolve_shrinkages(self, train: TrainingBatch) -> Mapping[str, Any]:
        return train.shrinkage_settings  # "auto" depends on the kernels

    def _get_max_mode_count(self, ranks: Mapping[str, int]) -> int:
        kernels = self.get_kernels(list(ranks))
        return min(
            rank if kernels[view] == LINEAR else DEFAULT_LANDMARK_COUNT
            for view, rank in ranks.items()
        )

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        gammas = broadcast_to_views("gamma", self.gamma, views)
        shrinkages = self.get_shrinkages(views)
        for view, kernel in self.get_kernels(views).items():
            check_kernel(kernel)
            if gammas[view] is not None and not validate_nonnegative("gamma", gammas[view]):
                raise InputError("gamma must be above 0.")
            if callable(kernel) and gammas[view] is not None:
                raise InputError("gamma is for named kernels. Give a callable's in kernel_params.")
            if kernel != LINEAR and shrinkages[view] == 0:
                raise InputError(
                    f"Without shrinkage, the kernel of {view!r} would reach a correlation of 1 "
                    "whatever the data. Use 'auto', or a small number such as 0.01."
                )
        check_kernel_parameters(self.kernel_params, self.get_kernels(views).values())
        if self.n_landmarks is not None:
            validate_count("n_landmarks", self.n_landmarks, 2, _MAX_LANDMARK_COUNT)

    def count_landmarks(self, subject_count: int) -> int:
        """Return the number of landmarks in a fit of `subject_count` rows."""
        if self.n_landmarks is not None:
            return min(subject_count, self.n_landmarks)
        return subject_count if subject_count <= MAX_EXACT_SUBJECT_COUNT else DEFAULT_LANDMARK_COUNT

    def _build_kernel_inputs(
        self, problem: MultiviewProblem, data: Views
    ) -> tuple[list[Floats], Any]:
        """Return the input of each view's kernel in the rows to fit, and those rows."""
        precomputed = self.list_precomputed_views(data.names)
        if (
            precomputed
            and data.without(set(data.names) - set(precomputed)).get_missing_feature_mask().any()
        ):
            raise InputError("A precomputed kernel cannot have missing values.")
        if precomputed and self.get_preprocessing().get_site_names(data).keys() & set(precomputed):
            raise InputError(
                "A precomputed kernel cannot be harmonized. Give harmonize as a dict that names "
                "only the other views."
            )
        tables = zip(data.names, problem.tables, strict=True)
        return [
            data.arrays[view] if view in precomputed else table for view, table in tables
        ], slice(None)

    def _build_scoring_inputs(self, view: str, table: Floats, data: Views) -> Floats:
        """Return the input of the kernel of `view` for all rows of its preprocessed `table`."""
        return table

    def _embed_views(
        self,
        tables: list[Floats],
        bases: list[Floats],
        data: Views,
        landmark_count: int,
        optimizations: Optimizations,
    ) -> Iterator[KernelEmbedding]:
        """Yield each view's embedding, with at most `landmark_count` landmarks."""
        rng = np.random.default_rng(resolve_seed(self.random_state))
        rows = np.sort(rng.permutation(len(data))[:landmark_count])
        gammas = broadcast_to_views("gamma", self.gamma, data.names)
        shrinkages = self.get_shrinkages(data.names)
        for (view, kernel), table, basis in zip(
            self.get_kernels(data.names).items(), tables, bases, strict=True
        ):
            options = EmbeddingOptions(
                kernel, gammas[view], self.kernel_params or {}, shrinkages[view], optimizations
            )
            yield embed_view(view, table, basis, rows, data, options)

    def _fit_functions(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        inputs, rows = self._build_kernel_inputs(problem, layout.data)
        data = layout.data if isinstance(rows, slice) else layout.data[rows]
        views = layout.data.names
        landmark_count = self.count_landmarks(len(data))
        bases = build_confound_bases(layout, rows)
        is_approximate = (
            problem.tolerance > FINE_TOLERANCE
            and landmark_count >= _MIN_APPROXIMATED_LANDMARK_COUNT
        )
        all_allowed = Optimizations(
            dual_form=True, float32=is_approximate, mapped_moments=is_approximate
        )
        tolerance = COARSE_TOLERANCE if is_approximate else problem.tolerance
        with limit_scipy_blas():
            for optimizations in (all_allowed, Optimizations()):  # they may not separate tied modes
                embeddings = list(
                    self._embed_views(inputs, bases, data, landmark_count, optimizations)
                )
                kernel_views = [embedding.kernel_view for embedding in embeddings]
                modes = solve_kernel_modes(
                    kernel_views, problem.graph.index_pairs, problem.mode_count, tolerance
                )
                if modes.converged:
                    break
        self.shrinkage_ = {}
        self.gamma_ = {}
        self._landmarks = {}
        self._dual_coefficients = {}
        values = []
        for view, table, embedding, weights in zip(
            views, inputs, embeddings, modes.weights, strict=True
        ):
            self.shrinkage_[view], self._landmarks[view] = (
                float(embedding.kernel_view.shrinkage),
                embedding.landmarks,
            )
            self.gamma_[view] = embedding.landmarks and embedding.landmarks.settings.get("gamma")
            # Their dtype sets the precision of the kernel in scoring.
            duals = embedding.to_duals(weights).astype(embedding.kernel_view.dtype, copy=False)
            self._dual_coefficients[view] = duals
            values.append(
                embedding.kernel_view.compute_raw_scores(weights)
                if embedding.landmarks
                else table @ duals
            )
        return modes._replace(weights=values)

    def _evaluate_view(self, view: str, inputs: Floats, data: Views) -> Floats:
        kernel = self.get_kernels(list(self._dual_coefficients))[view]
        if kernel == PRECOMPUTED:
            inputs = align_features(data, view, self.fitted_views_[view].columns, None)
        inputs, duals = (
            self._build_scoring_inputs(view, inputs, data),
            self._dual_coefficients[view],
        )
        if (landmarks := self._landmarks[view]) is None:
            return inputs @ duals
        return landmarks.multiply_kernel(kernel, inputs, duals)

    def build_test_embeddings(
        self, data: Views
    ) -> tuple[dict[str, Floats], dict[str, float], dict[str, int | None]]:
        """Return by view its table in the kernel's space, its shrinkage, and the axis count to
        test.
        """
        layout = self.build_layout(data)
        train = self._build_training_batch(layout, self._preprocess_all(layout))
        model, problem = copy(self), self._build_problem(train)
        tables, rows = model._build_kernel_inputs(problem, layout.data)
        if not isinstance(rows, slice):  # the test uses all rows
            pairs = zip(data.names, problem.tables, strict=True)
            tables = [model._build_scoring_inputs(v, table, layout.data) for v, table in pairs]
        landmark_count = min(self.n_landmarks or DEFAULT_LANDMARK_COUNT, DEFAULT_LANDMARK_COUNT)
        embeddings = self._embed_views(
            tables, build_confound_bases(layout), layout.data, landmark_count, Optimizations()
        )
        by_view: dict[str, Any] = dict(zip(data.names, embeddings, strict=True))
        return (
            {view: item.kernel_view.table for view, item in by_view.items()},
            {view: item.kernel_view.shrinkage for view, item in by_view.items()},
            {
                view: None if item.landmarks is None else _TESTED_AXIS_COUNT
                for view, item in by_view.items()
            },
        )

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        yield from self._describe_kernels(data)

    def _describe_kernels(self, data: Views) -> Iterator[str]:
        for view, kernel in self.get_kernels(data.names).items():
            name = "a function" if callable(kernel) else kernel
            gamma_clause = f" with gamma {gamma:.3g}" if (gamma := self.gamma_[view]) else ""
            yield f"The kernel of {data.variables.get_name(view)} was {name}{gamma_clause}."
        if self.get_tags().is_nonlinear:
            landmark_count = self.count_landmarks(self.n_subjects_)
            if landmark_count < self.n_subjects_:
                yield (
                    f"Kernels were approximated from {landmark_count:,} random landmarks"
                    f"{format_citation('williams2001')}."
                )
