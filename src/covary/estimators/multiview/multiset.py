"""Multiset CCA, unsupervised or guided by labels or a reference."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from covary.backend.arrays import Floats
from covary.core.citations.bibliography import format_citation
from covary.core.diagnostics import skip_in_resample
from covary.core.errors import InputError
from covary.core.seeds import RandomState, resolve_seed
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_choice, validate_nonnegative
from covary.data.views import Views
from covary.estimators.guides import build_label_guide, build_reference_guide
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.joint_ica import fit_joint_ica
from covary.estimators.multiview.problem import MultiviewProblem
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.preprocessing.parameters import Prepare
from covary.solvers.multiview.deflation import (
    MultiviewSolution,
    build_block_matrix,
    solve_with_deflation,
)
from covary.solvers.multiview.fixed_point import FixedPointResult, build_block_slices
from covary.solvers.multiview.kettenring import Criterion, optimize_criterion

_DEPENDENCE_CRITERIA = ("minvar", "genvar")

_CRITERION_DESCRIPTIONS = {
    "sumcor": "maximised the sum of the variates' correlations",
    "ssqcor": "maximised the sum of the variates' squared correlations",
    "maxvar": "maximised the largest eigenvalue of the variates' correlation matrix",
    "minvar": "minimised the smallest eigenvalue of the variates' correlation matrix",
    "genvar": "minimised the determinant of the variates' correlation matrix",
}


def _limit_variances(basis: Floats, variances: Floats) -> Floats:
    """Scale `basis` so that the largest variance of its columns is 1."""
    maxima = np.max(variances[..., None, :] @ basis**2, axis=-1, keepdims=True)
    return basis / np.sqrt(np.where(maxima > 0, maxima, 1))


class KettenringModel(JointModel):
    """Optimises one of Kettenring's five criteria, with an optional guide term and joint ICA."""

    criterion: Criterion
    starts: int
    joint_ica: bool
    random_state: RandomState
    statistic_score = HELD_OUT_CORRELATION

    def _get_guide_weight(self) -> float:
        """Return the validated weight of the guide term."""
        raise NotImplementedError

    def get_tags(self) -> ModelTags:
        tags = super().get_tags()
        return replace(
            tags,
            supports_batch_fit=True,
            supports_row_batches=True,
            supports_split_rank_test=True,
            has_cross_covariance_modes=True,
            requires_rows=False,
            is_objective_batched=True,
            uses_labels=tags.uses_labels or self._is_guided(),
            supports_label_blocks=True,
        )

    def _is_guided(self) -> bool:
        return self._get_guide_weight() > 0

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        validate_choice("criterion", self.criterion, get_args(Criterion))
        self._get_guide_weight()
        if not isinstance(self.joint_ica, bool | np.bool_):
            raise InputError(f"joint_ica must be True or False, not {self.joint_ica!r}.")
        if self.criterion == "genvar" and not self.get_connections(views).is_complete:
            raise InputError(
                "'genvar' is the determinant of all pairs' correlations, so it takes no "
                "connections. 'ssqcor' is the nearest criterion that does."
            )

    def supports_stepwise_multiset_test(self, views: list[str]) -> bool:
        """Return False if a dependence among a subset of the views can satisfy the criterion."""
        return self.criterion not in _DEPENDENCE_CRITERIA or len(views) == 2

    def _list_joint_weight_counts(self, views: list[str], counts: Mapping[str, Any]) -> list[Any]:
        """Also detect views that jointly span the sample space, so that an eigenvalue is 0."""
        totals = super()._list_joint_weight_counts(views, counts)
        if self.criterion in _DEPENDENCE_CRITERIA and self.get_connections(views).is_complete:
            totals.append(sum(counts.values()))
        return totals

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        covariances, variances = problem.compute_covariances(), problem.variances
        guide_terms = [self._get_guide_weight() ** 0.5 * x for x in problem.guide_covariances]

        def solve_stage(bases: list[Floats]) -> FixedPointResult:
            if self.criterion == "genvar":  # with variances of at most 1, Φ stays positive definite
                bases = list(map(_limit_variances, bases, variances))
            return optimize_criterion(
                self.criterion,
                build_block_matrix(covariances, bases),
                build_block_slices([basis.shape[-1] for basis in bases]),
                [basis.mT @ term for basis, term in zip(bases, guide_terms, strict=False)],
                self.starts,
                problem.tolerance,
            )

        return problem.align_signs(
            solve_with_deflation(variances, problem.shrinkages, problem.mode_count, solve_stage)
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to a `Views`, or to two tables, which become the views "X" and "Y"."""
        for name in ("ica_maps_", "ica_mixing_", "ica_guide_"):
            self.__dict__.pop(name, None)
        super().fit(X, y)
        if self.joint_ica:
            self._fit_joint_ica(X, y)
        return self

    @skip_in_resample
    def _fit_joint_ica(self, X: Any, y: Any) -> None:
        data = self._validate_training_data(X, y)
        data = data[data.get_complete_confound_mask()]
        self.ica_maps_, self.ica_mixing_, self.ica_guide_ = fit_joint_ica(
            self.loadings_,
            self._feature_standard_deviations,
            self._standardize_variates(data),
            self.build_guide(data),
            resolve_seed(self.random_state),
        )

    def _standardize_variates(self, X: Any, y: Any = None) -> dict[str, pd.DataFrame]:
        scores = self.variates(X, y)
        return {view: table / np.sqrt(self._variances[view]) for view, table in scores.items()}

    def ica_scores(self, X: Any, y: Any = None) -> dict[str, pd.DataFrame]:
        """Return by view the subjects x components scores on the maps in `ica_maps_`."""
        check_is_fitted(self)
        if not hasattr(self, "ica_mixing_"):
            raise InputError("ica_scores needs a model that was fitted with joint_ica=True.")
        return {
            view: table @ self.ica_mixing_
            for view, table in self._standardize_variates(X, y).items()
        }

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        yield f"Each mode {_CRITERION_DESCRIPTIONS[self.criterion]} ({self.criterion.upper()})."
        yield from self._describe_guide(data)
        if hasattr(self, "ica_mixing_"):
            yield (
                "The modes' maps were then joined over the views, and remixed by FastICA"
                f"{format_citation('hyvarinen2000')}."
            )

    def _describe_guide(self, data: Views) -> Iterator[str]:
        raise NotImplementedError


class MultisetCCA(KettenringModel):
    """CCA of two or more views: one variate from each, with maximal mutual correlation.

    A view's variates are uncorrelated with each other. With two views, every criterion is CCA.

    Parameters
    ----------
    n_components : int
    criterion : "sumcor", "ssqcor", "maxvar", "minvar" or "genvar"
        Of the variates' correlation matrix: the largest sum, sum of squares or first eigenvalue;
        or the smallest last eigenvalue or determinant.
    shrinkage : float in [0, 1], "auto", or a dict by view
        As for `RidgeCCA`. Wide views need it.
    connections : a view's name, or a list of pairs of views
        Only pairs with that view count, or only those listed. By default all do.
    discrimination : float
        The weight of each variate's variance between the groups of the data's `labels`.
    starts : int
        The number of deterministic starts. "maxvar" and "minvar" need none.
    joint_ica : bool
        Also remix the modes into maps that are independent across all views' features.
    random_state
        The seed of that ICA.
    prepare : Prepare or None

    Attributes
    ----------
    ica_maps_ : dict of view -> data frame, features x components
    ica_mixing_ : data frame, modes x components
    ica_guide_ : data frame, views x components, or None
        The in-sample multiple correlation with any labels or reference, which is biased upwards.

    Examples
    --------
    >>> import covary
    >>> source, *tables = np.random.default_rng(0).normal(size=(4, 500, 3))
    >>> data = covary.Views({n: t + 2 * source[:, :1] for n, t in zip("abc", tables)})
    >>> MultisetCCA(2, criterion="ssqcor").fit(data).correlations_.round(1)
    array([0.9, 0. ])
    """

    method_name = "multiset canonical correlation analysis"
    method_references = ("kettenring1971",)

    def __init__(
        self,
        n_components: int = 1,
        *,
        criterion: Criterion = "sumcor",
        shrinkage: Any = 0.0,
        connections: Any = None,
        discrimination: float = 0.0,
        starts: int = 10,
        joint_ica: bool = False,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.criterion = criterion
        self.shrinkage = shrinkage
        self.connections = connections
        self.discrimination = discrimination
        self.starts = starts
        self.joint_ica = joint_ica
        self.random_state = random_state
        self.prepare = prepare

    def _get_guide_weight(self) -> float:
        return validate_nonnegative("discrimination", self.discrimination)

    def get_tags(self) -> ModelTags:
        return replace(super().get_tags(), cross_product_statistic=StatisticKind.MULTISET)

    def build_guide(self, data: Views) -> dict[str, Floats] | None:
        return build_label_guide(data, "discrimination") if self._get_guide_weight() else None

    def _describe_guide(self, data: Views) -> Iterator[str]:
        if self.discrimination:
            yield (
                "Each variate's variance between the labels' groups was added, with a weight of "
                f"{self.discrimination:g}."
            )


class ReferenceCCA(KettenringModel):
    """Multiset CCA whose variates also correlate with a `reference`, such as a clinical score.

    The fitted correlation with the reference is circular. `holdout` gives an unbiased one, and
    `permutation_test` a p-value for it. New subjects need no reference.

    Parameters
    ----------
    guidance : float
        The weight of each variate's squared correlation with the reference. 0 gives `MultisetCCA`,
        which has the other parameters; a large one gives each view's regression on the reference.

    Examples
    --------
    >>> import covary
    >>> x, y, (strong, memory, _) = np.random.default_rng(0).normal(size=(3, 3, 500))
    >>> views = {n: (t + [3 * strong, memory, 0 * memory]).T for n, t in zip("xy", (x, y))}
    >>> model = ReferenceCCA().fit(covary.Views(views, reference=memory))
    >>> int(model.loadings_["x"][1].idxmax())
    1
    """

    method_name = "reference-guided multiset canonical correlation analysis"
    method_references = ("qi2018",)
    citation_prefix = "adapted from"

    def __init__(
        self,
        n_components: int = 1,
        *,
        guidance: float = 1.0,
        criterion: Criterion = "ssqcor",
        shrinkage: Any = 0.0,
        connections: Any = None,
        starts: int = 10,
        joint_ica: bool = False,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.guidance = guidance
        self.criterion = criterion
        self.shrinkage = shrinkage
        self.connections = connections
        self.starts = starts
        self.joint_ica = joint_ica
        self.random_state = random_state
        self.prepare = prepare

    def _get_guide_weight(self) -> float:
        return validate_nonnegative("guidance", self.guidance)

    def _is_guided(self) -> bool:
        return True

    def build_guide(self, data: Views) -> dict[str, Floats]:
        return build_reference_guide(data, type(self).__name__)

    def _describe_guide(self, data: Views) -> Iterator[str]:
        if data.reference is not None:
            names = ", ".join(data.variables.get_names(data.reference))
            yield (
                f"Each variate's squared correlation with the reference ({names}) was added, "
                f"with a weight of {self.guidance:g}."
            )

    def get_guide_name(self) -> str:
        return "reference"
