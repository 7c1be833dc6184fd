"""Bootstrap intervals for weights, loadings, cross-loadings and correlations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import resample_context
from covary.core.errors import InputError
from covary.core.results import Result, build_feature_table, build_mode_index, concat_labeled
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.data.views import Views
from covary.execution import resampling_job
from covary.fitting.arrangement import arrange_data
from covary.fitting.engine import count_degenerate_fits
from covary.fitting.loadings import transform_fisher
from covary.fitting.mode_arrays import CORRELATION, QUANTITIES
from covary.fitting.sources.selection import select_source
from covary.fitting.wrappers import clone_with_modes, get_tags, replace_single_component
from covary.inference.dropped_features import find_empty_rows
from covary.inference.stability.bootstrap_moments import (
    CORRECTED_COLUMNS,
    SELECTED,
    SPACING,
    SWAPPED,
    accumulate_moments,
    compute_intervals,
    correct_correlations,
)
from covary.inference.stability.mode_screening import (
    MIN_SCREENED_RESAMPLE_COUNT,
    accumulate_screened_moments,
)
from covary.inference.stability.subspaces import Subspaces, bootstrap_subspaces
from covary.inference.stability.ties import (
    ModeSeparation,
    are_correlations,
    assess_separation,
    compute_min_spacings,
    compute_positive_fractions,
)
from covary.io.writing import encode_ranking, write_atomically
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.splits import SplitSampler

_CHECKING_SPLITS = 60
_MIN_EFFECTIVE_GROUPS = 3
_MAX_ADDED_MODES = 3


@dataclass(frozen=True, repr=False, eq=False)
class BootstrapResult(Result):
    """The outcome of `bootstrap`."""

    intervals: dict[tuple[str, str], dict[str, pd.DataFrame]]
    """By quantity and view: `estimate, low, high, se, ratio`, each features x modes.

    All but `estimate` are NaN for a mode that the sample does not identify, and for a
    feature that was dropped.
    """
    selected: dict[str, pd.DataFrame]
    """By view, for a sparse model: the fraction of resamples in which each weight is not zero."""
    correlations: pd.DataFrame
    """By mode, the population correlation: `r_corrected, r_corrected_low, r_corrected_high`.

    `share_swapped` is the fraction of resamples in which the mode had a different rank.
    `intervals` is "mode" if the mode has individual intervals, "subspace" if `subspaces` has those
    of the `tied_modes` (such as "1+2") instead, and "none" if it has neither.
    """
    subspaces: Subspaces
    """By tied modes, such as (1, 2), then by quantity and view: features x `estimate, low, high`.

    "loading" is a feature's multiple correlation with those modes' variates, and "weight" is the
    root sum of squares of its weights. The modes may include some after `n_components`.
    """
    level: float
    n_resamples: int
    n_forced: int
    seed: int

    @cached_property
    def table(self) -> pd.DataFrame:
        """The columns `view, feature, mode, quantity, estimate, low, high, se, ratio`."""
        parts = []
        for (quantity, view), tables in self.intervals.items():
            columns = {name: table.to_numpy() for name, table in tables.items()}
            parts.append(build_feature_table({view: tables["estimate"].index}, {view: columns}))
            parts[-1].insert(3, "quantity", quantity)
        return concat_labeled(parts)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per view, feature, mode and quantity."""
        return self.table.copy()

    def ratios(self, view: str, quantity: str = "weight") -> pd.DataFrame:
        """Return features x modes: each estimate divided by its standard error."""
        validate_choice("quantity", quantity, QUANTITIES)
        validate_choice("view", view, dict.fromkeys(name for _, name in self.intervals))
        return self.intervals[quantity, view]["ratio"]

    def rank_features(self, view: str, mode: int = 1, quantity: str = "weight") -> pd.Series:
        """Return one mode's `ratios` in descending order, without the features that have none."""
        ratios = self.ratios(view, quantity)
        validate_count("mode", mode, maximum=ratios.shape[1])
        return ratios[mode].dropna().sort_values(ascending=False, kind="stable").rename("ratio")

    def save_ranking(
        self, path: str | PathLike[str], view: str, mode: int = 1, quantity: str = "weight"
    ) -> Path:
        """Write `rank_features` as a .rnk file for enrichment tools, and return its path.

        Each line has a feature's name, a tab and its ratio. There is no header.
        """
        if (ranking := self.rank_features(view, mode, quantity)).empty:
            raise InputError(
                f"Mode {mode} has no bootstrap ratios in {view!r}: the sample does not separate it "
                "from another mode, or its values do not vary between resamples."
            )
        write_atomically(Path(path), encode_ranking(ranking))
        return Path(path)

    def get_tied_modes(self, mode: int) -> tuple[int, ...]:
        """Return the key of `subspaces` that contains `mode`, or () if there is none."""
        return next((modes for modes in self.subspaces if mode in modes), ())

    def _format_title(self) -> str:
        count = f"{self.n_resamples:,} resamples"
        lines = [f"Bootstrap: {self.level:.0%} intervals, {count} (seed {self.seed})"]
        lines += [f"Modes {modes} are tied: see `subspaces`." for modes in self.subspaces]
        if modes := self.correlations.query("intervals == 'none'")["mode"].tolist():
            lines.append(f"No intervals for modes that are not separated from another: {modes}.")
        return "\n".join(lines)


@resampling_job()
def bootstrap(
    model: Any,
    data: Views,
    *,
    n_resamples: int | None = None,
    level: float = 0.95,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
    device: str | None = None,
) -> BootstrapResult:
    """Estimate confidence intervals for weights, loadings and correlations.

    Each resample draws whole groups within strata, and refits all steps. With `coordinates` it
    draws spatial blocks, each of which pairs mirrored regions. Its modes are matched to
    the model's in order and sign. A mode that the sample cannot separate from its
    neighbours has NaN intervals, standard errors and ratios. Where such tied modes correlate in
    held-out subjects, the result's `subspaces` has intervals for them together.

    Parameters
    ----------
    model : estimator
        It need not be fitted.
    data : Views
    n_resamples : int
        By default 1,000 for CCA, PLS and ridge CCA. It is at most 100 for other estimators, for
        large wide data, and with imputation, normal scores or filters.
    level : float
        The coverage of each interval. `feature_test` corrects for the number of features.
    random_state, n_jobs
        The seed, and the number of cores. The result does not depend on `n_jobs`.
    device : "cpu" or "cuda"
        Where CCA, PLS, ridge and sparse CCA run. A GPU requires PyTorch; results are NumPy arrays.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(500, (6, 3), [0.7], random_state=0).data
    >>> list(bootstrap(covary.CCA(1), data, random_state=0).to_frame())
    ['view', 'feature', 'mode', 'quantity', 'estimate', 'low', 'high', 'se', 'ratio']
    """
    if not isinstance(level, float) or not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    seed = resolve_seed(random_state)
    source = select_source(model, data := arrange_data(model, data))
    resample_count = source.resolve_resample_count(n_resamples, bytes_per_mode=0)
    resampling_scheme = BootstrapSampler(data, seed)
    if resample_count < 2:
        raise InputError(
            f"A bootstrap requires at least 2 resamples, but n_resamples is {resample_count}."
        )
    if reason := get_unsupported_reason(data):
        raise InputError(reason)
    full_fit, modes = source.get_full_fit_arrays(), build_mode_index(source.mode_count)
    names = source.get_feature_names()
    has_fixed_modes = source.tags.has_fixed_modes or source.has_fixed_order
    splits = SplitSampler(data, 0.2, seed, allow_larger_test=True)
    split_count = min(resample_count, source.resolve_resample_count(None, _CHECKING_SPLITS))
    fractions = compute_positive_fractions(source, splits, split_count, n_jobs)
    is_cca = are_correlations(source.singular_values, full_fit[CORRELATION])
    rescale: Callable[[Floats], Floats] = transform_fisher if is_cca else np.asarray
    accumulate = partial(accumulate_moments, source, resampling_scheme, full_fit, n_jobs, rescale)
    is_screened = (
        source.is_streamed and not (source.is_costly or has_fixed_modes) and len(modes) > 2
    )
    if is_screened and resample_count >= MIN_SCREENED_RESAMPLE_COUNT:
        moments, is_degenerate = accumulate_screened_moments(
            accumulate,
            resample_count,
            resampling_scheme,
            rescale(source.singular_values),
            fractions,
        )
    else:
        moments, is_degenerate = accumulate(resample_count)
    del accumulate  # it references `source`
    min_spacings = compute_min_spacings(moments.pop(SPACING), resample_count, resampling_scheme)
    separation = assess_separation(rescale(source.singular_values), min_spacings, fractions)
    if has_fixed_modes:
        separation = ModeSeparation(np.zeros(len(modes), bool), fractions, has_next_mode=False)
    # n_components may cut a tie, so add modes while the last run of tied modes may continue.
    while separation.needs_next_mode(len(modes)) and len(fractions) < len(modes) + _MAX_ADDED_MODES:
        del source  # it holds a copy of the data
        with resample_context():
            source = select_source(clone_with_modes(model, len(fractions) + 1), data)
        added_fraction = compute_positive_fractions(source, splits, split_count, n_jobs)[-1]
        fractions = np.append(fractions, added_fraction)
        separation = assess_separation(rescale(source.singular_values), min_spacings, fractions)
    # A later component that only refines the first can have its singular value without a tie.
    may_refine = source.tags.predicts_targets and separation.is_close_to_next[0]
    if may_refine and _identifies_first_component(model, data, resample_count, seed, n_jobs):
        separation.is_close_to_next[0] = False
    z = resampling_scheme.compute_multiplier((1 + level) / 2)
    runs = separation.list_subspaces(len(modes))
    subspaces = bootstrap_subspaces(
        source, data, resampling_scheme, runs, resample_count, z, n_jobs
    )
    del source
    is_identified, intervals = separation.is_identified[: len(modes)], {}
    is_dropped = {view: find_empty_rows(full_fit, view) for view in data.names}
    for tables in subspaces.values():
        for (_, view), table in tables.items():
            table.loc[is_dropped[view], ["low", "high"]] = np.nan
    for key in ((quantity, view) for quantity in QUANTITIES for view in data.names):
        columns = compute_intervals(key, full_fit[key], moments.pop(key).mT, resample_count, z)
        for name in ("low", "high", "se", "ratio"):
            columns[name][:, ~is_identified] = np.nan
            columns[name][is_dropped[key[1]]] = np.nan
        intervals[key] = {
            name: pd.DataFrame(values, names[key[1]], modes, copy=False)
            for name, values in columns.items()
        }
    # The bootstrap removes too little of a nonlinear model's bias.
    is_correctable = separation.is_consistent[: len(modes)] & (not get_tags(model).is_nonlinear)
    correlations = correct_correlations(
        transform_fisher(full_fit[CORRELATION]),
        moments[CORRELATION][1, ..., 0],
        is_correctable,
        resampling_scheme.compute_multiplier((1 + level) / 2, lost_dof=2),  # as in Fisher's n - 3
    )
    if is_degenerate.any():  # correlations of exactly 1 dominate both the bias and the spread
        correlations[CORRECTED_COLUMNS] = [np.nan, 0.0, 1.0]
    if not is_cca:  # rotating tied modes keeps their singular values, but not their correlations
        correlations.loc[separation.is_tied[: len(modes)], CORRECTED_COLUMNS] = np.nan
    correlations["share_swapped"] = moments[SWAPPED]
    labels = {mode: "+".join(map(str, tied)) for tied in subspaces for mode in tied}
    correlations["intervals"] = np.select(
        [is_identified, modes.isin(labels)], ["mode", "subspace"], "none"
    )
    correlations["tied_modes"] = pd.array([labels.get(mode) for mode in modes], "str")
    n_forced = count_degenerate_fits(is_degenerate, "bootstrap samples")
    selected = {
        view: pd.DataFrame(selection_rates.T.round(12), names[view], modes)
        for (name, view), selection_rates in moments.items()
        if name == SELECTED
    }
    return BootstrapResult(
        intervals, selected, correlations, subspaces, level, resample_count, n_forced, seed
    )


def _identifies_first_component(
    model: Any, data: Views, resample_count: int, seed: int, n_jobs: int | None
) -> bool:
    """Return whether the spectral mode that equals a regression's first component is identified."""
    spectral_model = replace_single_component(clone_with_modes(model, 1))
    if get_tags(spectral_model).predicts_targets:  # a search has no spectral equivalent
        return False
    with resample_context():  # `model` has already given the warnings on these data
        result = bootstrap(
            spectral_model, data, n_resamples=resample_count, random_state=seed, n_jobs=n_jobs
        )
    return bool(result.correlations["intervals"][0] == "mode")


def get_unsupported_reason(data: Views) -> str | None:
    """Return why `data` have no valid bootstrap intervals, or None if they have them."""
    effective_count = BootstrapSampler(data, 0).effective_count
    if effective_count >= _MIN_EFFECTIVE_GROUPS:
        return None
    units = "subjects" if data.groups is None else "groups"
    units = units if data.runs is None else "blocks of time points"
    return (
        f"Bootstrap intervals require at least {_MIN_EFFECTIVE_GROUPS} independent {units} of "
        f"equal size, but the {len(data.get_group_strata())} in the data are equivalent to "
        f"{np.floor(10 * effective_count) / 10}. Add data, or pass sites as strata rather "
        "than as groups."
    )
