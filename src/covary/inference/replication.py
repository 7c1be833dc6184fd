"""Apply a fitted model to a new cohort, and test whether its modes replicate there."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning, resample_context
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.results import Result, build_mode_index
from covary.core.scheme_names import Scheme
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_count
from covary.data.confound_terms import format_terms
from covary.data.connections import ConnectionGraph
from covary.data.spatial.region_rows import check_subject_rows
from covary.data.views import Views, check_views
from covary.execution import resampling_job
from covary.fitting.arrangement import (
    arrange_data,
    group_dependent_rows,
    list_data_arrangements,
    nest_absorbed_levels,
)
from covary.fitting.loadings import compute_pair_correlations
from covary.fitting.protocol import BatchModel, is_batch_model
from covary.fitting.wrappers import check_no_cells, check_not_marker
from covary.linalg.masked import compute_unit_residuals
from covary.nulls.corrections import (
    apply_fallback_procedure,
    find_last_significant,
    select_largest_p_values,
)
from covary.nulls.distribution import (
    ALPHA,
    DEFAULT_PERMUTATION_COUNT,
    check_null_memory,
)
from covary.nulls.independence import (
    compute_overlap_bound,
    contains_training_sample,
    find_training_rows,
)
from covary.nulls.missing_values import compute_missingness_factor, drop_missing_confounds
from covary.nulls.scheme_selection import join_descriptions, select_data_arrangements
from covary.nulls.statistics.replication import compute_replication_p_values
from covary.preprocessing.confounds.absorption import (
    center_scores,
    get_level_codes,
    select_absorption,
)
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.preprocessing.confounds.screening import select_screened_rows, select_terms
from covary.resampling.streams import MAX_RESAMPLE_COUNT

CONDITIONAL_VERDICT = "replicated if independent"

_MIN_RESIDUAL_DOF, _MIN_NEW_SUBJECT_COUNT = 3, 10
_NEGLIGIBLE_Z = 0.1
"""An overlap that can raise r by fewer standard errors than this is ignored."""


class TooFewSubjectsError(InputError):
    """A cohort that can be scored, but not tested."""


@dataclass(frozen=True, repr=False, eq=False)
class ReplicationResult(Result):
    """The outcome of `replicate`."""

    correlations: Floats
    """(modes,): signed, after removing the new cohort's own confounds."""
    interval: Floats
    """(2, modes): 95% confidence limits, which allow for groups."""
    p_values: Floats
    """(modes,): one-sided, and family-wise corrected by Wiens' fallback procedure."""
    p_uncorrected: Floats
    training: Floats
    """(modes,): the model's in-sample correlations."""
    scores: dict[str, pd.DataFrame]
    """By view, subjects x modes, using only the fitted model's parameters."""
    adjusted: Views
    """The scores in SDs, after the new cohort's confounds are removed."""
    n_resamples: int
    scheme: str
    description: str
    seed: int
    links: ConnectionGraph
    seen: bool
    """Whether subjects that the model was fitted on were tested, because too few others remain."""
    overlap: pd.Index
    """The subjects that were excluded, since they or a member of their group were in training."""
    n_unchecked: int
    """The number of training subjects that have no row digest, and so cannot be recognised."""
    exceeds_overlap: NDArray[np.bool_]
    """(modes,): whether r is too high to come from those subjects, were they all in the cohort."""
    confound_terms: dict[str, list[str]]
    """By view, the added confound terms that were removed: the model's, and the cohort's own."""

    @property
    def last_replicated(self) -> int:
        """The number of the last mode with a corrected p below 0.05, or 0."""
        return find_last_significant(self.p_values)

    def to_frame(self) -> pd.DataFrame:
        significant_verdicts = np.where(self.exceeds_overlap, "replicated", CONDITIONAL_VERDICT)
        significant_verdicts = np.where(self.seen, "not independent", significant_verdicts)
        columns = {
            "r": self.correlations,
            "p": self.p_values,
            "verdict": np.where(self.p_values < ALPHA, significant_verdicts, "not replicated"),
            "r_low": self.interval[0],
            "r_high": self.interval[1],
            "p_uncorrected": self.p_uncorrected,
            "r_training": self.training,
        }
        return pd.DataFrame(columns, build_mode_index(len(self.training))).reset_index()

    def _format_title(self) -> str:
        return (
            f"Replication in {format_count(len(self.adjusted), 'subject')}: {self.n_resamples:,} "
            f"resamples by {self.description} (seed {self.seed})"
            + f"; {len(self.overlap):,} training subjects excluded" * bool(len(self.overlap))
            + f"; overlap with {self.n_unchecked:,} training subjects could not be checked"
            * bool(self.n_unchecked)
        )


@resampling_job(uses_fitted_state=True)
def replicate(
    model: Any,
    data: Views,
    *,
    n_resamples: int | None = None,
    scheme: Scheme = "auto",
    independent: bool = False,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> ReplicationResult:
    """Score a new cohort with a fitted model, and test whether each mode's scores correlate.

    The model is not refitted. Its stored confound regression does not cover new sites, or an age
    effect that differs, which would produce a spurious replication. So the new cohort's confounds
    are removed from the scores first, with any detected curves and interactions, and its
    groups determine the null. Subjects whose rows were in the training sample are excluded.

    Parameters
    ----------
    model : a fitted estimator, perhaps from `load`
    data : Views
        With the model's views and confounds, and any further confounds.
    independent : bool
        Declares that no training subject is in `data`. This matters only if the model lacks row
        digests. Without it, a mode whose correlation those subjects could have produced has the
        verdict "replicated if independent".
    n_resamples, scheme, random_state, n_jobs
        As for `permutation_test`.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(900, correlations=[0.6], n_sites=3, random_state=0).data
    >>> model = covary.CCA(2).fit(data[:600])
    >>> replicate(model, data[600:], random_state=0).to_frame()["verdict"].tolist()
    ['replicated', 'not replicated']
    """
    check_no_cells(model, "replicate")
    check_not_marker(model)
    if not (is_batch_model(model) and hasattr(model, "fitted_views_")):
        raise InputError(f"replicate takes a fitted covary estimator, not {model!r}.")
    if missing_views := [
        view for view in model.fitted_views_ if view not in check_views(data).arrays
    ]:
        raise InputError(
            f"The model requires view {format_list(missing_views)}; got {format_list(data.names)}."
        )
    check_subject_rows(data, "replicate")
    resample_count = DEFAULT_PERMUTATION_COUNT if n_resamples is None else n_resamples
    validate_count("The number of permutations", resample_count, maximum=MAX_RESAMPLE_COUNT)
    check_null_memory(resample_count, model.n_components_)
    seed, scores = resolve_seed(random_state), model.variates(data)
    is_overlap = find_training_rows(model, data)
    is_new = ~is_overlap & data.get_complete_confound_mask()
    # With too few new subjects all are tested, and the verdict says that they are not independent.
    has_training_subjects = bool(is_overlap.any() and is_new.sum() < _MIN_NEW_SUBJECT_COUNT)
    is_overlap &= not has_training_subjects
    if len(overlap := data.index[is_overlap]):
        emit_warning(
            f"Excluded {format_count(len(overlap), 'subject')} from the test "
            f"({format_list(overlap, 3)}), because they or their relatives were in the training "
            "sample."
        )
        data = data[~is_overlap]
    # Confound terms and serial dependence are screened for in the scores, not in the features.
    data = arrange_data(model, data.with_terms({}), "flip" if scheme == "auto" else scheme)
    tested_rows = np.flatnonzero(~is_overlap)[data.get_complete_confound_mask()]
    try:
        data = drop_missing_confounds(model, data)
    except InputError as error:
        raise TooFewSubjectsError(str(error)) from None
    score_data = _build_score_data(
        model, data, {v: table.iloc[tested_rows] for v, table in scores.items()}
    )
    score_data = group_dependent_rows(nest_absorbed_levels(score_data, scheme), scheme)
    data.groups = score_data.groups
    data.strata = score_data.strata
    data.group_origin = score_data.group_origin
    bases = ConfoundBases(score_data).compute_bases()
    confound_rank = max(basis.shape[1] for basis in bases.values())
    if len(data) - confound_rank < _MIN_RESIDUAL_DOF or len(data.get_group_strata()) < 2:
        raise TooFewSubjectsError(
            f"A replication cannot be tested in {format_count(len(data), 'subject')} from "
            f"{format_count(len(data.get_group_strata()), 'group')}, with {confound_rank - 1} "
            "confound columns."
        )
    variates = score_data.arrays
    if data.get_missing_feature_mask().any():
        with resample_context():
            prepared = {
                view: model.fitted_views_[view].transform_features(
                    data, basis, get_level_codes(score_data, view)
                )
                for view, basis in bases.items()
            }
            variates = model.apply_weights(prepared, data)
    variates = {view: center_scores(score_data, view, variates[view]) for view in bases}
    unit_scores = {
        view: compute_unit_residuals(variates[view], basis) for view, basis in bases.items()
    }
    links = model.get_connections(unit_scores)
    r = compute_pair_correlations(unit_scores, links).mean(axis=0)
    matches_training_fit = len(data) == model.n_subjects_ and np.allclose(
        r, model.correlations_, atol=1e-9
    )
    digests = model._row_digests
    unchecked_count = max(0, model.n_subjects_ - (digests.row_count if digests else 0))
    if has_training_subjects := has_training_subjects or (
        unchecked_count > 0 and (matches_training_fit or contains_training_sample(model, data))
    ):
        emit_warning(
            "data includes subjects that the model was fitted on, so this is no replication."
        )
    adjusted = score_data.with_values(
        {view: x * np.sqrt(len(x) - 1) for view, x in unit_scores.items()}
    )
    missingness_factor = (
        compute_missingness_factor(data, confound_rank) ** 0.5
        if data.get_missing_feature_mask().any()
        else 1
    )
    # The features select the resampling schemes, and the scores are tested under them.
    schemes = [
        null_sample.resampling_scheme
        for null_sample in select_data_arrangements(model, data, scheme, seed)
    ]
    p = select_largest_p_values(
        [
            compute_replication_p_values(
                sample, links, resampling_scheme, resample_count, n_jobs, missingness_factor
            )
            for sample, resampling_scheme in zip(
                list_data_arrangements(model, adjusted), schemes, strict=True
            )
        ]
    )
    interval = _compute_confidence_interval(unit_scores, links, r, data, confound_rank)
    corrected_p = apply_fallback_procedure(p)
    score_norms = {view: np.vecdot(variates[view].T, unit_scores[view].T) for view in unit_scores}
    overlap_bound = compute_overlap_bound(model, 0 if independent else unchecked_count, score_norms)
    exceeds_overlap = (interval[0] > overlap_bound) | (
        overlap_bound < _NEGLIGIBLE_Z / np.sqrt(len(data))
    )
    if not has_training_subjects and np.any((corrected_p < ALPHA) & ~exceeds_overlap):
        emit_warning(
            f"The model cannot recognise {format_count(unchecked_count, 'training subject')}, who "
            "could produce a correlation of this size. If none of them is in this cohort, pass "
            "independent=True, or --independent."
        )
    return ReplicationResult(
        correlations=r,
        interval=interval,
        p_values=corrected_p,
        p_uncorrected=p,
        training=model.correlations_,
        scores=scores,
        adjusted=adjusted,
        n_resamples=resample_count,
        scheme=schemes[0].scheme,
        description=join_descriptions(
            [resampling_scheme.description for resampling_scheme in schemes]
        ),
        seed=seed,
        links=links,
        seen=bool(has_training_subjects),
        overlap=overlap,
        n_unchecked=unchecked_count,
        exceeds_overlap=exceeds_overlap,
        confound_terms={
            view: format_terms(score_data.get_terms(view)) for view in score_data.names
        },
    )


def _build_score_data(model: BatchModel, data: Views, scores: dict[str, pd.DataFrame]) -> Views:
    """Return `scores` as `Views`, with the cohort's confounds and the model's confound terms.

    A refitted spline has other knots, and would leave the model's stored spline in both scores.
    """
    confounds = dict(data.confounds)
    confound_names = {name for frame in confounds.values() for name in frame.columns}
    for view, fitted_view in model.fitted_views_.items():
        if coding := fitted_view.coding:
            confounds[view] = frame = fitted_view.extract_confounds(data)
            if terms := coding.formula_expansion:
                stored_columns = np.hstack(
                    [terms.compute_columns(frame), terms.compute_unseen_confounds(frame)]
                )
                confounds[view] = frame.assign(
                    **{f"term {i}": column for i, column in enumerate(stored_columns.T)}
                )
    confounds, formulas = (
        {v: by_view[v] for v in scores if v in by_view} for by_view in (confounds, data.formulas)
    )
    structure: dict[str, Any] = {"groups": data.groups, "strata": data.strata}
    score_data = Views(
        scores, confounds=confounds, formula=formulas, check_codes=False, **structure
    )
    score_data.runs, score_data.group_origin = data.runs, data.group_origin
    terms_by_view = {view: fitted_view.terms for view, fitted_view in model.fitted_views_.items()}
    score_data = select_absorption(score_data.with_terms(terms_by_view))
    if not model.get_preprocessing().expand_confounds:
        return score_data
    return score_data.with_terms(select_terms(select_screened_rows(score_data), {}, confound_names))


def _compute_confidence_interval(
    unit_scores: dict[str, Floats],
    links: ConnectionGraph,
    r: Floats,
    data: Views,
    confound_rank: int,
) -> Floats:
    """Return (2, modes): 95% limits on Fisher's scale, from each group's influence on `r`."""
    groups = data.group_codes()
    influences = np.zeros((groups.max() + 1, len(r)))
    for (a, b), pair_r in zip(
        links.pairs, compute_pair_correlations(unit_scores, links), strict=True
    ):
        u, v = unit_scores[a], unit_scores[b]
        np.add.at(influences, groups, (u * v - pair_r * (u**2 + v**2) / 2) / len(links.pairs))
    group_count, r = len(influences), np.clip(r, -1 + 1e-12, 1 - 1e-12)
    inflation = group_count / (group_count - 1) * len(data) / (len(data) - confound_rank - 1)
    standard_error = np.sqrt(inflation * np.sum(influences**2, axis=0)) / (1 - r**2)
    return np.tanh(
        np.arctanh(r) + np.outer([-1, 1], stdtrit(group_count - 1, 0.975) * standard_error)
    )
