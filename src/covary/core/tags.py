"""The capabilities of an estimator, which the engine and the report read instead of its class."""

from dataclasses import dataclass
from enum import Enum, auto


class StatisticKind(Enum):
    """The statistic of a permutation test."""

    STEPWISE = auto()
    """Wilks' lambda or the sum of squares of each mode and all later ones, from cross-products."""
    MULTISET = auto()
    """The largest joint eigenvalue, from cross-products."""
    HELD_OUT = auto()
    """The first mode of one fit, in a held-out third of the subjects."""
    OBJECTIVE = auto()
    """The solver's objective for the first mode, solved again under each null transform."""
    TUNING = auto()
    """The best inner held-out correlation of a search, repeated under each null transform."""
    REFIT = auto()
    """The correlation of the first mode, refitted under each null transform."""
    CELL_CORRELATIONS = auto()
    """The stepwise sum of squares of the correlations within the cells of a design."""
    CELL_CONTRASTS = auto()
    """Each contrast of the cells' means, relative to its variance."""
    CELL_BLOCKS = auto()
    """For the first mode, the more significant of the cells' correlations and their means."""


@dataclass(frozen=True)
class ModelTags:
    """The capabilities of an estimator. The defaults are valid for any estimator."""

    # Fitting resamples
    supports_batch_fit: bool = False
    """Whether `solve_batch` can fit resamples of one layout. Otherwise each resample is cloned."""
    requires_rows: bool = True
    """Whether `solve_batch` reads rows. Otherwise it also accepts a batch of second moments."""
    supports_row_batches: bool = False
    """Whether `solve_batch` also accepts a `RowBatch`, which replaces the moments of wide data.

    With `swept_parameters`, the estimator must then implement `build_batch_sweep`.
    """
    supports_factored_rows: bool = False
    """Whether `solve_batch` also accepts `FactoredRows`, whose first view it can only multiply."""
    max_moment_feature_count: int | None = None
    """With more features, a `RowBatch` costs less than moments that the solver does not read."""
    supports_device: bool = False
    """Whether its iterative solver accepts the arrays of any device."""
    is_spectral: bool = False
    """Whether its modes come from one SVD of the whitened cross-covariance of two views."""
    has_inner_folds: bool = False
    """Whether `solve_batch` calls `TrainingBatch.iterate_inner_folds`."""
    extra_mode_count: int = 0
    """The modes beyond `n_components` that a bootstrap sample fits, since modes can swap."""
    max_refit_count: int | None = None
    """For an estimator that is slow to fit, a limit on every default number of resamples."""

    # Testing
    null_statistic: StatisticKind = StatisticKind.REFIT
    cross_product_statistic: StatisticKind | None = None
    """A statistic that needs no refit. It replaces `null_statistic` unless the fit uses labels."""
    max_cross_product_features: int | None = None
    """The largest number of features for which `cross_product_statistic` is computed."""
    is_objective_batched: bool = False
    """Whether one call of the solver computes the objectives of many null samples."""
    supports_stepwise_split_half: bool = False
    """Whether the split-half test is calibrated for the modes after the first."""
    supports_split_rank_test: bool = False
    """Whether each mode needs one more rank of the cross-covariance, as a linear model's does.

    The split-sample rank test then tests the later modes, if the null statistic does not.
    """
    has_cross_covariance_modes: bool = False
    """Whether, for two views, each mode maximises their cross-covariance after the earlier modes.

    The feature test then has a formula for the error of the weights, instead of a jackknife.
    """
    prewhitens_scores: bool = False
    """For time series: whether the null filters the scores, which keeps a nonlinear association."""

    # The type of model
    uses_labels: bool = False
    """Whether the labels or the reference of the data guide the fit."""
    supports_label_blocks: bool = False
    """Whether `solve_batch` reads them from the layout, so that its resamples need no clones."""
    uses_kernels: bool = False
    is_sparse: bool = False
    """Whether it selects features, and gives the others a weight of zero."""
    has_fixed_signs: bool = False
    """Whether constraints fix the signs of the weights."""
    is_nonlinear: bool = False
    """Whether it can find an association between views that do not correlate."""
    is_time_series: bool = False
    """Whether its rows are time points."""
    has_design: bool = False
    """Whether its last view holds the indicators of the cells of a design."""
    has_cells: bool = False
    """Whether it is computed from the means or correlations within the cells of a design.

    The weights of its second view then have a row for each row of that matrix, not each feature.
    """
    has_fixed_modes: bool = False
    """Whether the user specifies its modes, so that they cannot swap or tie."""
    predicts_targets: bool = False
    """Whether its modes are the components of a regression of the second view on the first.

    `holdout` then reports Q², and a stepwise statistic is that of `build_first_mode_model`.
    """
    is_marker: bool = False
    """Whether it relates one view to a label, and so has no modes."""

    @property
    def reads_label_cells(self) -> bool:
        """Whether the labels of the data are the factors of its cells."""
        return self.has_cells and not self.has_design
