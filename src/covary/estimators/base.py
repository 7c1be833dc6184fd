"""The base class of the estimators: parameter validation, preprocessing and fitting."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from covary.backend.arrays import Floats
from covary.core.citations.bibliography import format_citation
from covary.core.diagnostics import skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.tags import ModelTags
from covary.core.validation import validate_count
from covary.data.views import Views, check_views
from covary.estimators.prediction import PredictionMixin
from covary.estimators.transformer import VariateTransformer
from covary.fitting.moments.shrinkage_search import has_estimated_shrinkage
from covary.fitting.protocol import Fit, TrainingBatch
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample, fit_pipeline
from covary.preprocessing.preprocessed_view import PreprocessedView
from covary.preprocessing.steps.constant_features import check_constant_features
from covary.samples.protocol import SampleBatch


class LinearModel(PredictionMixin, VariateTransformer, BaseEstimator):
    """A model whose variates are weighted sums of preprocessed features.

    A subclass needs only a constructor that stores `n_components` and `prepare`, and a method
    `solve_batch`. It then works with every inference function, `save` and `analyze`.

    Attributes
    ----------
    correlations_ : array, (modes,)
        The correlation of the training variates. It is biased upwards; use `holdout`.
    pair_correlations_ : data frame, pairs of views x modes
        With three or more views. `correlations_` is its mean over the connected pairs.
    weights_ : dict of view -> data frame, features x modes
        For the standardised features (in original units with `scale=False`), through any PCA.
    loadings_, cross_loadings_ : dict of view -> data frame, features x modes
        Each preprocessed feature's correlation with its own, or the other, view's variate. Signs
        make each mode's strongest loading positive.
    variance_explained_, redundancy_ : dict of view -> array, (modes,)
        The mean squared loading, and the mean squared cross-loading.
    dropped_ : dict of view -> index
        The features that `Prepare`'s filters dropped.
    """

    prepare: Prepare | None
    rank_: dict[str, int]
    n_components: Any
    max_view_count: int | None = None
    uses_principal_axes = False
    """Whether the solver receives each view along its principal axes, instead of its features."""
    method_name = ""
    """The method as a paper would name it. If it is empty, reports use the class name."""
    method_references: tuple[str, ...] = ()
    """The keys of the works that define the method, in `core/citations/references.toml`."""
    citation_prefix = ""
    """Words such as "adapted from", if the method differs from that of `method_references`."""

    def get_tags(self) -> ModelTags:
        preprocessing = self.get_preprocessing()
        return ModelTags(
            supports_batch_fit=True,
            has_cross_covariance_modes=True,
            uses_labels=preprocessing.uses_labels,
            is_sparse=preprocessing.has_sparse_reduction,
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to a `Views`, or to two tables, which become the views "X" and "Y"."""
        data = self._validate_training_data(X, y)
        layout = self.build_layout(data, stores_state=True)
        fit = self._solve_prepared(layout, self._preprocess_for_fit(layout))
        return self.set_fitted_attributes(data, fit, None if X is data else y)

    def build_layout(self, data: Views, stores_state: bool = False) -> Layout:
        self._check_view_count(data)
        self._check_strata(data)
        self._get_requested_mode_count()
        self.check_settings(data.names)
        return self.get_preprocessing().build_layout(
            data, self._list_unit_free_views(data.names), stores_state
        )

    def preprocess_batch(
        self, sample: SampleBatch, layout: Layout, shrinkages: Mapping[str, Any]
    ) -> PreprocessedSample:
        return fit_pipeline(
            sample, layout.steps_by_view, () if self.uses_principal_axes else layout.unreduced_views
        )

    def preprocess_view(
        self, view_data: Views, views: list[str], test_data: Views | None, can_rotate: bool
    ) -> PreprocessedView:
        unit_free_views = self._list_unit_free_views(views)
        return self._preprocess_single_view(
            view_data, views, test_data, can_rotate, unit_free_views
        )

    def _preprocess_single_view(
        self,
        data: Views,
        views: list[str],
        test_data: Views | None,
        can_rotate: bool,
        unit_free_views: list[str],
    ) -> PreprocessedView:
        # Complete training rows must still fit an imputer if the test rows have missing values.
        needs_imputer = test_data is not None and test_data.has_missing_values()
        layout = self.get_preprocessing().build_layout(
            data, unit_free_views, needs_imputer, all_view_names=views
        )
        rotates = can_rotate and self.uses_principal_axes
        return PreprocessedView.from_layout(layout, rotates, test_data)

    def solve_full_sample(self, data: Views, layout: Layout | None = None) -> Fit:
        layout = layout or self.build_layout(data)
        return self._solve_prepared(layout, self._preprocess_all(layout))

    def _preprocess_all(self, layout: Layout) -> PreprocessedSample:
        is_estimated = has_estimated_shrinkage(self.get_shrinkages(layout.data.names))
        as_rows = self.get_tags().requires_rows or bool(layout.missing_masks) or is_estimated
        return layout.preprocess_all_rows(as_rows, self.uses_principal_axes)

    def _preprocess_for_fit(self, layout: Layout) -> PreprocessedSample:
        """Like `_preprocess_all`, but it may omit what the fitted attributes do not require."""
        return self._preprocess_all(layout)

    def _build_training_batch(self, layout: Layout, prepared: PreprocessedSample) -> TrainingBatch:
        shrinkages = self.get_shrinkages(layout.data.names)
        return TrainingBatch(layout, prepared, self._count_modes(prepared), shrinkages)

    def _solve_prepared(self, layout: Layout, prepared: PreprocessedSample, **options: bool) -> Fit:
        """Solve all subjects as a batch of one, and raise InputError if the fit has no meaning."""
        train = self._build_training_batch(layout, prepared)
        if not train.is_resample:
            check_constant_features(layout, prepared)
            self._check_mode_count(train)
        fit = Fit(train, self.solve_batch(train, **options))
        if not train.is_resample:
            self._check_solution(fit)
        return fit

    def _get_requested_mode_count(self) -> int:
        """Return the validated `n_components`."""
        return validate_count("n_components", self.n_components)

    def _count_modes(self, prepared: PreprocessedSample) -> int:
        return self._get_requested_mode_count()

    def _get_max_mode_count(self, ranks: Mapping[str, int]) -> int:
        return min(ranks.values())

    def _list_unit_free_views(self, views: list[str]) -> list[str]:
        """Return the views whose features' units cannot change the result."""
        return []

    def _check_mode_count(self, train: TrainingBatch) -> None:
        max_count = min(self._get_max_mode_count(train.ranks), len(train.layout) - 1)
        if train.mode_count > max_count:
            raise InputError(
                f"n_components is {self.n_components}, but the maximum is {max_count}."
            )

    def _check_solution(self, fit: Fit) -> None:
        """Raise InputError if the solution of all subjects is degenerate."""

    def set_fitted_attributes(self, data: Views, fit: Fit, y: Any = None) -> Self:
        """Store a fit to all subjects. `y` is the second table, if the user passed two tables."""
        self.rank_, self.is_degenerate_ = fit.train.ranks, bool(fit.solution.is_degenerate)
        self._apply_signs(
            self._record_summary(
                fit.train.layout, fit.train.prepared, self._compute_weights(fit), y
            )
        )
        self._record_solution(data, fit)
        return self

    def _compute_weights(self, fit: Fit) -> dict[str, Floats]:
        """Return by view the features x modes weights of the model."""
        return fit.compute_weights()

    def _apply_signs(self, signs: Floats) -> None:
        """Apply the signs of the modes to any attributes that `solve_batch` has set."""

    def _record_solution(self, data: Views, fit: Fit) -> None:
        self._record_covariances()

    def check_settings(self, views: list[str]) -> None:
        """Raise InputError for an invalid parameter, as far as that depends only on the view
        names.
        """
        self.get_preprocessing().resolve_view_parameters(views)
        self.get_connections(views)

    def _check_view_count(self, data: Views) -> None:
        if not 2 <= len(check_views(data).names) <= (self.max_view_count or len(data.names)):
            raise InputError(
                f"{type(self).__name__} relates two "
                f"{'' if self.max_view_count else 'or more '}views, but got "
                f"{format_count(len(data.names), 'view')}: {format_list(data.names)}."
            )

    @skip_in_resample
    def _check_strata(self, data: Views) -> None:
        """Raise InputError if removing the strata would remove the labels that guide the fit."""
        if data.strata is None or data.labels is None or not self.get_tags().uses_labels:
            return
        if data.labels.groupby(data.get_stratum_codes()).nunique().max(axis=None) == 1:
            raise InputError(
                "The strata determine the labels. Strata are removed as a confound, so nothing of "
                "the labels would remain to guide the fit. Omit strata."
            )

    def _list_unregularized_views(self, views: list[str]) -> list[str]:
        return [view for view, shrinkage in self.get_shrinkages(views).items() if shrinkage == 0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A `prepare__*` parameter creates the default `Prepare` if `prepare` is
        None.
        """
        has_nested_parameters = any(name.startswith("prepare__") for name in params)
        if has_nested_parameters and params.get("prepare", self.prepare) is None:
            params["prepare"] = self.get_default_preprocessing()
        return super().set_params(**params)

    def get_default_preprocessing(self) -> Prepare:
        """Return the preprocessing parameters that apply if `prepare` is None."""
        return Prepare()

    def get_preprocessing(self) -> Prepare:
        """Return `prepare`, or the default if it is None."""
        if not isinstance(self.prepare, Prepare | None):
            raise InputError(f"prepare must be a covary.Prepare or None, not {self.prepare!r}.")
        return self.get_default_preprocessing() if self.prepare is None else self.prepare

    def describe_method(self, data: Views) -> Iterator[str]:
        """Yield the methods sentences on how this fitted model computed its modes from `data`."""
        if not (graph := self.get_connections(data.names)).is_complete:
            pairs = (" with ".join(data.variables.get_names(pair)) for pair in graph.pairs)
            yield f"Only these pairs were connected: {', '.join(pairs)}."

    def get_method_name(self) -> str:
        """Return the name of the method for a report."""
        return self.method_name or type(self).__name__

    def format_method_citation(self) -> str:
        """Return the citation that follows the method's name, with a leading space, or ""."""
        return format_citation(*self.method_references, prefix=self.citation_prefix)

    def get_guide_name(self) -> str:
        """Return what a report calls the variables that guide a supervised fit."""
        return "labels"
