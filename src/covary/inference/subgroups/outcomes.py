"""Test held-out mode scores against variables that were not in the fit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_enumeration
from covary.core.results import Result
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_count
from covary.data.spatial.region_rows import check_subject_rows
from covary.data.views import Views, check_views
from covary.execution import resampling_job
from covary.fitting.arrangement import arrange_data
from covary.fitting.protocol import is_batch_model
from covary.fitting.wrappers import check_no_cells, check_not_marker, fit_clone
from covary.inference.held_out_scores import compute_held_out_scores
from covary.inference.subgroups.effect_sizes import EFFECT_NAMES, estimate_effect_sizes
from covary.inference.subgroups.outcome_tables import (
    Outcomes,
    check_external_outcomes,
    encode_outcomes,
)
from covary.inference.univariate import prepare_features, univariate_test
from covary.nulls.distribution import ALPHA
from covary.nulls.statistics.univariate import compute_joint_basis
from covary.preprocessing.confounds.absorption import count_absorbed_dof, remove_absorbed
from covary.preprocessing.parameters import Prepare
from covary.samples.draws import Masks

DEFAULT_FLIP_COUNT = 4_999


@dataclass(frozen=True, repr=False, eq=False)
class OutcomeResult(Result):
    """The outcome of `outcome_test`."""

    table: pd.DataFrame
    """`outcome, level, view, mode, n, n_level, r, r_low, r_high, d, d_low, d_high, p`.

    `r` is the partial correlation. For a `level`, `d` is the adjusted difference between its
    `n_level` subjects and all others, in residual standard deviations of the score. The limits are
    uncorrected 95% confidence intervals. `p` is two-sided and corrected over all rows. It is NaN,
    like the effect sizes, if too few subjects have the outcome or the confounds determine it.
    """
    scores: dict[str, pd.DataFrame]
    """By view, subjects x modes: the held-out scores that were tested."""
    n_resamples: int
    description: str
    """How the null was generated."""
    seed: int

    def to_frame(self) -> pd.DataFrame:
        """Return one row per outcome, level, view and mode."""
        return self.table.copy()

    def select_strongest(self, count: int) -> pd.DataFrame:
        """Return the `count` rows with the smallest p, in their order, with a column `title`."""
        table = self.table.dropna(subset="p")
        ranks = np.lexsort((-table["r"].abs(), table["p"]))[: validate_count("count", count)]
        table = table.iloc[np.sort(ranks)]
        return table.assign(title=table["outcome"] + (" = " + table["level"]).fillna(""))

    def describe_outcome(self) -> str:
        """Return a sentence, without its period, on the outcomes that relate to a score."""
        if names := self.table["outcome"][self.table["p"] < ALPHA].unique().tolist():
            return f"Held-out scores relate significantly to {format_enumeration(names)}"
        return "No held-out score relates significantly to an outcome"

    def _build_display_table(self) -> pd.DataFrame:
        return self.table.dropna(axis="columns", how="all").drop(columns="n_level", errors="ignore")

    def _format_title(self) -> str:
        return (
            f"Held-out scores against outcomes: {(self.table['p'] < ALPHA).sum():,} of "
            f"{self.table['p'].count():,} with corrected p < {ALPHA} ({self.n_resamples:,} "
            f"resamples, seed {self.seed})"
        )


@resampling_job()
def outcome_test(
    model: Any,
    data: Views,
    outcomes: Any,
    *,
    categorical: Collection[object] | None = None,
    n_resamples: int = DEFAULT_FLIP_COUNT,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> OutcomeResult:
    """Test each view's mode scores against variables that were not in the fit.

    Each subject is scored by a model that was fitted without that subject, in five folds. The null
    is that of `univariate_test`, and the p-values are corrected over all outcomes, views and modes.

    Parameters
    ----------
    model : one of covary's estimators
        It need not be fitted. Every mode is tested, so limit `n_components` to significant modes.
    data : Views
        The confounds of all views, and the strata, are removed from the scores and the outcomes.
        Groups are the independent units.
    outcomes : data frame, series or array
        Matched to the subjects by index, or an array by position. It may lack subjects or values.
        Each level of a categorical outcome is compared with all other levels together. An outcome
        that is a feature of a view or a confound raises `InputError`.
    categorical : list of column names
        Numeric outcomes that are codes. Text, and any outcome with two values, is categorical.
    n_resamples : int
        The number of sign flips.
    random_state, n_jobs
        The seed, and the number of cores. The result does not depend on `n_jobs`.

    Examples
    --------
    >>> import numpy as np, pandas as pd, covary
    >>> factor, *noise = np.random.default_rng(0).normal(size=(4, 300, 4))
    >>> data = covary.Views({"x": factor[:, :1] + noise[0], "y": factor[:, :1] + noise[1]})
    >>> outcomes = pd.DataFrame({"ill": factor[:, 0] > 1, "height": noise[2][:, 0]})
    >>> table = outcome_test(covary.PLS(1), data, outcomes, random_state=0).to_frame()
    >>> table.query("p < 0.05")[["outcome", "view"]].to_numpy().tolist()
    [['ill', 'x'], ['ill', 'y']]
    """
    seed, encoded = (
        resolve_seed(random_state),
        validate_outcomes(model, data, outcomes, categorical),
    )
    check_no_cells(model, "The test of outcomes")
    fitted_model = fit_clone(model, arranged := arrange_data(model, data))
    scores = compute_held_out_scores(fitted_model, arranged, seed, n_jobs)
    return relate_scores_to_outcomes(model, data, scores, encoded, n_resamples, seed, n_jobs)


def validate_outcomes(
    model: Any, data: Views, outcomes: Any, categorical: Collection[object] | None = None
) -> Outcomes:
    """Return the encoded `outcomes`, or raise InputError if `model` cannot be tested with them."""
    check_not_marker(model)
    if not is_batch_model(model):
        raise InputError(
            f"outcome_test takes one of covary's estimators, but got {type(model).__name__}. Pass "
            "any preprocessing as the estimator's `prepare`."
        )
    check_subject_rows(check_views(data), "outcome_test")
    if data.is_time_series or model.get_tags().is_time_series:
        raise InputError("outcome_test requires subjects as rows, but got a time series.")
    encoded = encode_outcomes(outcomes, data, categorical)
    check_external_outcomes(encoded, data, model.get_tags().uses_labels)
    return encoded


def relate_scores_to_outcomes(
    model: Any,
    data: Views,
    scores: Mapping[str, pd.DataFrame],
    outcomes: Outcomes,
    resample_count: int,
    seed: int,
    n_jobs: int | None,
) -> OutcomeResult:
    """Test the held-out `scores` of `model`, which are subjects x modes by view."""
    settings = model.get_preprocessing()
    prepare = Prepare("pairwise", expand_confounds=settings.expand_confounds)
    pair = prepare_features(_build_pair(data, scores, outcomes), prepare)
    test = univariate_test(
        pair, prepare=prepare, n_resamples=resample_count, random_state=seed, n_jobs=n_jobs
    )
    keys = [(view, mode) for view, table in scores.items() for mode in table.columns]
    p_values, values = test.p_values.to_numpy().T, pair.arrays["outcomes"]
    effects = _estimate_effects(pair, outcomes, ~np.isnan(p_values))
    rows = []
    for index, (name, level) in enumerate(zip(outcomes.names, outcomes.levels, strict=True)):
        column = values[~np.isnan(values[:, index]), index]
        counts = len(column), None if level is None else int(column.sum())
        results = zip(keys, effects[index], p_values[index], strict=True)
        rows += [(name, level, *key, *counts, *sizes, p) for key, sizes, p in results]
    labels = ["outcome", "level", "view", "mode", "n", "n_level"]
    table = pd.DataFrame(rows, columns=[*labels, *EFFECT_NAMES, "p"])
    table["level"], table["n_level"] = (
        table["level"].astype("str"),
        table["n_level"].astype("Int64"),
    )
    return OutcomeResult(table, dict(scores), test.n_resamples, test.description, seed)


def _build_pair(data: Views, scores: Mapping[str, pd.DataFrame], outcomes: Outcomes) -> Views:
    """Return the views "scores" and "outcomes", which share the confounds of all views."""
    arrays = {"scores": np.hstack(list(scores.values())), "outcomes": outcomes.values}
    columns = {view: pd.RangeIndex(values.shape[1]) for view, values in arrays.items()}
    pair = data.without(data.names).with_values(arrays, columns).with_terms(None)
    pair.labels = pair.reference = None
    pair.confounds, pair.formulas = {}, {}
    if frames := list(data.get_distinct_confounds().values()):
        confounds = pd.concat(frames, axis=1)
        # Views may have different confounds with one name, such as each modality's scanner.
        names, is_distinct = list(confounds.columns), np.ones(confounds.shape[1], bool)
        for index in np.flatnonzero(confounds.columns.duplicated()):
            original = confounds.iloc[:, names.index(names[index])]
            is_distinct[index] = not original.equals(confounds.iloc[:, index])
            names[index] = f"{names[index]} ({index})"
        pair.confounds = dict.fromkeys(
            arrays, confounds.set_axis(names, axis=1).loc[:, is_distinct]
        )
    if formula := " + ".join(dict.fromkeys(filter(None, data.formulas.values()))):
        pair.formulas = dict.fromkeys(arrays, formula)
    return pair


def _estimate_effects(pair: Views, outcomes: Outcomes, is_tested: Masks) -> Floats:
    """Return (outcome columns, scores, `EFFECT_NAMES`), each from the subjects with the outcome."""
    effects, groups = np.full((*is_tested.shape, len(EFFECT_NAMES)), np.nan), pair.group_codes()
    is_observed = ~np.isnan(pair.arrays["outcomes"].T)
    indices_by_mask: dict[bytes, list[int]] = {}
    for index in np.flatnonzero(is_tested.any(axis=1)).tolist():
        indices_by_mask.setdefault(is_observed[index].tobytes(), []).append(index)
    for indices in indices_by_mask.values():
        rows = is_observed[indices[0]]
        adjusted = remove_absorbed(subset := pair if rows.all() else pair[rows])
        basis, absorbed_dof = compute_joint_basis(adjusted), count_absorbed_dof(subset, "scores")
        for index in indices:
            scores, outcome = adjusted.arrays["scores"], adjusted.arrays["outcomes"][:, index]
            effects[index] = estimate_effect_sizes(
                scores, outcome, basis, groups[rows], absorbed_dof
            )
    effects[[level is None for level in outcomes.levels], :, EFFECT_NAMES.index("d") :] = np.nan
    return np.where(is_tested[..., None], effects, np.nan)
