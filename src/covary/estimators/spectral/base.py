"""The model behind CCA, PLS and ridge CCA, for one sample or a stack of resamples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from covary.backend.arrays import Array, stack_padded
from covary.core.diagnostics import emit_warning, skip_in_resample
from covary.core.errors import InputError
from covary.core.tags import ModelTags, StatisticKind
from covary.data.alignment.visits import GroupOrigin
from covary.data.chunks import split_memory_mapped
from covary.data.spatial.region_rows import has_region_rows
from covary.data.views import Views
from covary.estimators.chunked import ChunkedModel
from covary.estimators.spectral.parametric_design import measure_null_moments
from covary.estimators.spectral.wide_view import find_wide_view, preprocess_without_rotation
from covary.fitting.protocol import Fit, Solution, Sweep, TrainingBatch
from covary.fitting.spectral import can_skip_axes, decompose_views
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample, fit_pipeline
from covary.preprocessing.preprocessed_view import PreprocessedView
from covary.samples.protocol import SampleBatch
from covary.solvers import spectral

Shrinkage = float | Literal["auto", "cv"]
_EXTRA_MODE_COUNT = 3


class SpectralModel(ChunkedModel):
    """Maximises a'Σxy b, with a'((1 - s)Σx + sI)a = 1 and likewise for b.

    Attributes
    ----------
    singular_values_ : array, (modes,)
        That maximum: a correlation for CCA, and a covariance for PLS.
    explained_share_ : array, (modes,)
        Each squared singular value over the sum for all modes, even beyond `n_components`.
    shrinkage_, rank_ : dict by view
        The s that was used, and the view's dimensions after confounds and PCA.
    """

    swept_parameters: tuple[str, ...] = ("shrinkage",)
    max_view_count, stores_covariance, uses_principal_axes = 2, True, True

    def __init__(self, n_components: int | None = None, *, prepare: Prepare | None = None) -> None:
        self.n_components = n_components
        self.prepare = prepare

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(),
            requires_rows=False,
            is_spectral=True,
            extra_mode_count=_EXTRA_MODE_COUNT,
            cross_product_statistic=StatisticKind.STEPWISE,
            supports_stepwise_split_half=True,
            supports_split_rank_test=True,
        )

    def _get_requested_mode_count(self) -> int:
        return 1 if self.n_components is None else super()._get_requested_mode_count()

    def _count_modes(self, prepared: PreprocessedSample) -> int:
        rank = min(int(view.axes.rank) for view in prepared.views.values())
        return int(self.n_components or max(1, rank))

    def _list_unit_free_views(self, views: list[str]) -> list[str]:
        return self._list_unregularized_views(views)

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        self.get_shrinkages(views)

    def preprocess_view(
        self, view_data: Views, views: list[str], test_data: Views | None, can_rotate: bool
    ) -> PreprocessedView:
        return self._preprocess_single_view(view_data, views, test_data, can_rotate, [])

    def build_sweep(self, variants: Sequence[Self], data: Views) -> Sweep:
        """Solve all shrinkages from the same principal axes and cross-covariance."""
        settings = [variant.get_shrinkages(data.names) for variant in variants]

        def solve_sample(sample: Mapping[str, PreprocessedView]) -> dict[str, Array]:
            first, second = sample.values()
            scales = [
                spectral.compute_whitening_scales(
                    view.transform.axes.variances,
                    np.array(
                        [[view.automatic_shrinkage if s[v] == "auto" else s[v]] for s in settings]
                    ),
                )
                for v, view in sample.items()
            ]
            left, _, right = spectral.solve_whitened_svd(
                first.rows.T @ second.rows, scales[0], scales[1], False
            )
            return dict(zip(sample, (left[..., 0], right[..., 0]), strict=True))

        def solve_samples(samples: Sequence[Mapping[str, PreprocessedView]]) -> dict[str, Array]:
            results = [solve_sample(sample) for sample in samples]
            return {view: stack_padded([result[view] for result in results]) for view in data.names}

        return solve_samples

    def preprocess_batch(
        self, sample: SampleBatch, layout: Layout, shrinkages: Mapping[str, Any]
    ) -> PreprocessedSample:
        """Skip rotations: CCA needs only uncorrelated axes, and PLS needs none for its wider
        view.
        """
        views = layout.unreduced_views
        widest = max(layout.steps_by_view, key=lambda view: layout.blocks[view].shape[1])
        unrotated = [view for view in views if view == widest and can_skip_axes(shrinkages, view)]
        return fit_pipeline(
            sample, layout.steps_by_view, unrotated, [v for v in views if shrinkages[v] == 0]
        )

    def _preprocess_for_fit(self, layout: Layout) -> PreprocessedSample:
        """Skip the principal axes of a wide PLS view, which cost more than the rest of the fit."""
        shrinkages = self.get_shrinkages(layout.data.names)
        view = find_wide_view(layout)
        if view is None or not (
            can_skip_axes(shrinkages, view) and self.get_tags().supports_batch_fit
        ):
            return self._preprocess_all(layout)
        return preprocess_without_rotation(layout, view)

    def solve_batch(self, train: TrainingBatch, complete: bool = False) -> Solution:
        decomposition = decompose_views(train.prepared, train.shrinkages, complete)
        coefficients = decomposition.get_leading_coefficients(train.mode_count)
        return Solution(coefficients, decomposition.is_degenerate, decomposition)

    def solve_complete(self, data: Views) -> Fit:
        """Solve all subjects from rows, with coefficients that span both views completely."""
        layout = self.build_layout(data)
        return self._solve_prepared(layout, layout.preprocess_all_rows(as_rows=True), complete=True)

    def _check_mode_count(self, train: TrainingBatch) -> None:
        """Defer to `_check_solution`, which reports too few subjects first."""

    def _check_solution(self, fit: Fit) -> None:
        train = fit.train
        ranks = " and ".join(f"{rank} in {view!r}" for view, rank in train.ranks.items())
        if fit.solution.is_degenerate:
            residual_dof = min(int(view.residual_dof) for view in train.prepared.views.values())
            raise InputError(
                "CCA would find a correlation of 1 whatever the data: "
                f"{int(train.prepared.features.subject_count)} subjects leave {residual_dof} "
                f"degrees of freedom, too few for the dimensions, {ranks}. Use ridge shrinkage "
                "(RidgeCCA, or method 'ridge'), reduce the views by PCA (Prepare(pca=...), or the "
                "setting 'pca'), or use PLS."
            )
        if train.mode_count > (max_count := min(train.ranks.values())):
            raise InputError(
                f"n_components is {train.mode_count}, but the maximum is {max_count}: the "
                f"independent dimensions are {ranks}."
            )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to a `Views`, or to two tables, which become the views "X" and "Y".

        Tall memory-mapped arrays are passed to `fit_chunks` if the parameters allow it.
        """
        X = self.get_preprocessing().select_confounds(X) if isinstance(X, Views) else X
        if (
            chunks := split_memory_mapped(X, y, only_tall=True)
        ) and not self._find_streaming_conflict(chunks.first_row):
            return self.fit_chunks(chunks)
        return super().fit(X, y)

    def _find_streaming_conflict(self, first_chunk: Views) -> str | None:
        has_custom_defaults = (
            self.get_default_preprocessing().get_params() != Prepare().get_params()
        )
        if has_custom_defaults or not self.get_tags().supports_batch_fit:
            return type(self).__name__
        return super()._find_streaming_conflict(first_chunk)

    def fit_chunks(self, chunks: Iterable[Any]) -> Self:
        """Fit in one pass, storing only one chunk of rows and the covariances. Equal to `fit`.

        Each chunk is a `Views` or a pair of tables. Ranks, imputation and formulas are unsupported.

        Examples
        --------
        >>> import covary
        >>> data = covary.simulate(3000, correlations=[0.6], random_state=0).data
        >>> chunks = (data[start : start + 500] for start in range(0, 3000, 500))
        >>> covary.CCA(1).fit_chunks(chunks).correlations_.round(1)
        array([0.6])
        """
        moments, y = self._run_first_pass(chunks)
        layout = moments.build_layout()
        prepared = fit_pipeline(moments.compute_moments(), layout.steps_by_view)
        if prepared.is_ill_conditioned or any(
            view.axes.is_ill_conditioned for view in prepared.views.values()
        ):
            emit_warning(
                "Some features are nearly collinear, so a fit in one pass may lose a few digits."
            )
        self.set_fitted_attributes(layout.data, self._solve_prepared(layout, prepared), y)
        self.fitted_views_ = moments.complete_views(self.fitted_views_)
        self._row_digests = moments.row_digests
        return self

    def _record_solution(self, data: Views, fit: Fit) -> None:
        decomposition, mode_count = fit.decomposition, fit.train.mode_count
        values = np.append(
            decomposition.singular_values[: int(decomposition.rank)], np.zeros(mode_count)
        )
        self.singular_values_, self.shrinkage_ = values[:mode_count], dict(decomposition.shrinkage)
        self.explained_share_ = values[:mode_count] ** 2 / (np.sum(values**2) or 1.0)
        if self._is_classical_cca(fit):  # equal in theory, and singular values are sorted
            self.correlations_ = np.minimum(self.singular_values_, 1.0)
        self._record_parametric_inputs(data, fit)

    def _is_classical_cca(self, fit: Fit) -> bool:
        return not any(fit.train.shrinkages.values())

    def _record_parametric_inputs(self, data: Views, fit: Fit) -> None:
        """Store the inputs of `parametric_test`, or the reason why it does not apply."""
        modes = fit.decomposition
        self.canonical_roots_ = np.minimum(modes.singular_values[: int(modes.rank)], 1.0) ** 2
        self.residual_dof_ = min(int(view.residual_dof) for view in modes.prepared.views.values())
        first, second = map(fit.train.layout.data.get_confound_key, data.names)
        ranks_residuals = self.get_preprocessing().ranks_residuals
        is_classical = self._is_classical_cca(fit)
        violations = {
            "it holds for plain CCA only": not is_classical,
            "the labels chose the features": self.get_tags().uses_labels,
            "it needs complete data": is_classical and data.has_missing_values(),
            "brain regions are not independent": has_region_rows(data),
            "subjects in groups are not independent": data.groups is not None,
            "the ids may hide repeated visits": data.group_origin is GroupOrigin.AMBIGUOUS_IDS,
            "it needs the same confounds in both views": first != second,
            "ranked residuals are not free of the confounds": ranks_residuals,
        }
        self.parametric_unsupported_reason_ = next(
            (reason for reason, applies in violations.items() if applies), None
        )
        self._null_moments: Array | str = "the model was fitted in chunks"
        has_rows = len(fit.train.layout) == self.n_subjects_
        if has_rows and not self.parametric_unsupported_reason_:
            self._record_null_moments(fit)

    @skip_in_resample
    def _record_null_moments(self, fit: Fit) -> None:
        modes = fit.decomposition
        self._null_moments = measure_null_moments(
            fit.train.layout, modes.prepared, modes.coefficients
        )
