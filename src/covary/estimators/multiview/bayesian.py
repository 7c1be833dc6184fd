"""Bayesian CCA: a factor model with shared and private factors."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.data.views import Views
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.factors import FactorModelOptions, Factors, fit_factors
from covary.estimators.multiview.problem import MultiviewProblem
from covary.linalg.signs import compute_mode_signs
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.fixed_point import COARSE_TOLERANCE

_MAX_FACTOR_COUNT = 300


class BayesianCCA(JointModel):
    """Two or more views as sums of factors and noise, with a prior that switches factors off.

    The modes are the factors that several views share, strongest first. A view's variate is the
    factor's posterior mean given that view alone, and zero if the factor is inactive in the view.

    Parameters
    ----------
    n_components : int or None
        The modes to report, which does not change the fit. None gives all, and at least one.
    max_factors : int
        Shared and private together. The fit starts with this number, and prunes unused factors.
    noise : "view" or "feature"
        Whether each view or each feature has its own noise variance.
    starts : int
        The start with the highest evidence bound is kept. The search ends when three attain it.
    random_state, prepare

    Attributes
    ----------
    variance_shares_, active_ : data frames, factors x views
        The fraction of each view's variance, and whether the factor is active. See `factor_table`.
    factor_loadings_, factor_loadings_sd_ : dict of view -> data frame, features x factors
        The posterior means and standard deviations, for preprocessed features.
    noise_variances_ : dict of view -> series
    bound_ : float
        The lower bound on the log evidence, up to a constant that depends on the preprocessed data.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> shared, private = rng.normal(size=(2, 200, 1))
    >>> x = shared * rng.normal(size=30) + private * rng.normal(size=30)
    >>> x += rng.normal(size=(200, 30))
    >>> y = shared * rng.normal(size=10) + rng.normal(size=(200, 10))
    >>> BayesianCCA(noise="feature").fit(x, y).factor_table()["kind"].tolist()
    ['shared', 'private']
    """

    n_components: Any
    statistic_name = "shared variance of the first mode"
    convergence_hint = "Fewer max_factors may help."
    empty_mode_message = "The views share no factor for mode {}, so its variates are zero."
    method_name = "Bayesian canonical correlation analysis"
    method_references = ("klami2013",)

    def __init__(
        self,
        n_components: int | None = None,
        *,
        max_factors: int = 20,
        noise: Literal["view", "feature"] = "view",
        starts: int = 10,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.max_factors = max_factors
        self.noise = noise
        self.starts = starts
        self.random_state = random_state
        self.prepare = prepare

    @property
    def uses_principal_axes(self) -> bool:  # type: ignore[override]
        return self.noise == "view"

    def _get_requested_mode_count(self) -> int:
        return 1 if self.n_components is None else super()._get_requested_mode_count()

    def _get_max_mode_count(self, ranks: Mapping[str, int]) -> int:
        return self.max_factors

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        validate_choice("noise", self.noise, ["view", "feature"])
        validate_count("max_factors", self.max_factors, maximum=_MAX_FACTOR_COUNT)

    def build_structures(self, data: Views) -> FactorModelOptions:
        parameters = self.get_preprocessing().resolve_view_parameters(data.names).values()
        is_reduced = [view.pca is not None or view.has_sparse_reduction for view in parameters]
        return FactorModelOptions(
            is_reduced, resolve_seed(self.random_state), data.effective_fraction
        )

    def _fit_factors(self, problem: MultiviewProblem) -> Factors:
        start_count = 1 if problem.tolerance == COARSE_TOLERANCE else self.starts
        return fit_factors(problem, self.max_factors, self.noise == "feature", start_count)

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        return self._fit_factors(problem).build_modes(problem.mode_count)

    def _fit_modes(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        factors, data = self._fit_factors(problem), layout.data
        del self.shrinkage_  # the prior regularises instead
        names = pd.RangeIndex(1, len(factors.shared_fractions) + 1, name="factor")
        views = pd.Index(data.names)
        if len(names) == self.max_factors:
            emit_warning(
                f"All {len(names)} factors are in use, and there may be more. Raise max_factors."
            )
        self.variance_shares_ = pd.DataFrame(factors.variance_fractions.T, names, views)
        self.active_, self.bound_ = pd.DataFrame(factors.is_active.T, names, views), factors.bound
        self.factor_loadings_, self.factor_loadings_sd_, self.noise_variances_ = {}, {}, {}
        self._evidence_weights, self._precisions = {}, {}
        for view, posterior in zip(
            data.names, factors.iterate_feature_posteriors(problem, prepared.features), strict=True
        ):
            columns = data.columns[view]
            self.factor_loadings_[view] = pd.DataFrame(posterior.means, columns, names)
            self.factor_loadings_sd_[view] = pd.DataFrame(
                np.sqrt(posterior.variances), columns, names
            )
            self.noise_variances_[view] = pd.Series(posterior.noise, columns)
            self._evidence_weights[view], self._precisions[view] = (
                posterior.evidence,
                posterior.information,
            )
        return factors.build_modes(self.n_components or max(1, factors.shared_count))

    def _apply_signs(self, signs: Floats) -> None:
        if not len(self.active_):
            return
        flips = compute_mode_signs([table.to_numpy() for table in self.factor_loadings_.values()])
        shared_count = min(len(signs), int((self.active_.to_numpy().sum(axis=1) > 1).sum()))
        flips[:shared_count] = signs[:shared_count]
        for view, loadings in self.factor_loadings_.items():
            values = loadings.to_numpy() * flips
            self.factor_loadings_[view] = pd.DataFrame(values, loadings.index, loadings.columns)
            self._evidence_weights[view] = self._evidence_weights[view] * flips
            self._precisions[view] = self._precisions[view] * flips * flips[:, None]

    def factor_table(self) -> pd.DataFrame:
        """Return the columns `factor, kind, views`, and each view's `share_` of variance.

        A factor is "shared", "private", or too "weak" in every view to be either.
        """
        active, names = self.active_.to_numpy(), self.active_.columns
        columns = {
            "kind": np.array(["weak", "private", "shared"])[np.minimum(active.sum(axis=1), 2)],
            "views": [", ".join(names[mask]) for mask in active],
        }
        fractions = self.variance_shares_.add_prefix("share_")
        return pd.DataFrame(columns, fractions.index).join(fractions).reset_index()

    def _compute_posterior(self, data: Views, views: list[str]) -> tuple[Floats, Floats, Any]:
        """Return the factor means, the covariance for each set of observed views, and set indices.

        A view in which all of a subject's values are missing does not contribute to that subject's
        posterior.
        """
        if not views:
            raise InputError(
                f"This needs one of the model's other views; got {format_list(data.names)}."
            )
        is_observed = np.column_stack([~np.isnan(data.arrays[view]).all(axis=1) for view in views])
        view_sets, set_indices = np.unique(is_observed, axis=0, return_inverse=True)
        precisions = np.tensordot(view_sets, [self._precisions[view] for view in views], 1)
        covariances = np.linalg.inv(precisions + np.eye(len(self.active_))).astype(float)
        means = np.zeros((len(data), len(self.active_)))
        for view, rows in zip(views, is_observed.T, strict=True):
            subset = data if rows.all() else data[rows]
            means[rows] += (
                self.fitted_views_[view].transform_features(subset) @ self._evidence_weights[view]
                if len(subset)
                else 0
            )
        for index, covariance in enumerate(covariances):
            means[set_indices == index] @= covariance
        return means, covariances, set_indices

    def factor_scores(self, X: Any, y: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return subjects x factors posterior means and SDs, given each subject's observed
        views.
        """
        data = self._validate_new_data(X, y)
        views = [view for view in self.fitted_views_ if view in data.arrays]
        means, covariances, set_indices = self._compute_posterior(data, views)
        sds, names = np.sqrt(np.linalg.diagonal(covariances))[set_indices], self.active_.index
        return pd.DataFrame(means, data.index, names), pd.DataFrame(sds, data.index, names)

    def predict(self, X: Any, view: str | None = None, return_std: bool = False) -> Any:
        """Predict `view` (by default the last) in original units from any of the other views.

        With `return_std`, also return the standard deviation of each value, noise included.
        """
        data, target = self._validate_new_data(X), self._resolve_target_view(view)
        sources = [name for name in self.fitted_views_ if name != target and name in data.arrays]
        means, covariances, set_indices = self._compute_posterior(data, sources)
        loadings = self.factor_loadings_[target].to_numpy()
        expected = means @ loadings.T
        if not return_std:
            return self._restore_units(expected, target, data)
        loading_variances = self.factor_loadings_sd_[target].to_numpy() ** 2
        variances = (means**2 + np.linalg.diagonal(covariances)[set_indices]) @ loading_variances.T
        variances += np.vecdot(loadings @ covariances, loadings)[set_indices]
        sds = np.sqrt(variances + self.noise_variances_[target].to_numpy())
        prediction, low, high = (
            self._restore_units(expected + s * sds, target, data) for s in (0, -1, 1)
        )
        return prediction, (high - low) / 2

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        start_clause = f"in the best of up to {self.starts} starts and " * (self.starts > 1)
        yield (
            f"Of {self.max_factors} factors with a relevance prior in each view, variational "
            f"Bayes kept {len(self.active_)}, {start_clause}with a noise variance for each "
            f"{self.noise}."
        )
