"""The split-sample rank test, which tests the later modes of a model that has no stepwise null.

If the cross-covariance of two views has a rank below k, then the k x k cross-covariance of any
fixed variates is singular. Its last Schur complement is then 0, however inaccurate the weights are.
The weights come from one half of the subjects, and the Schur complement is tested in the other.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from covary.backend.arrays import Floats, compute_inverse_sqrt, pad_modes
from covary.core.diagnostics import resample_context
from covary.core.errors import InputError
from covary.data.views import Views
from covary.execution import run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.arrangement import nest_absorbed_levels
from covary.fitting.engine import FitOptions, Output, SampleSource, fit_batch
from covary.fitting.mode_arrays import VARIATES
from covary.fitting.sources.selection import select_source
from covary.linalg.regression import residualize_and_normalize
from covary.nulls.leverage import adjust_for_leverage
from covary.nulls.missing_values import (
    has_correlated_missingness,
    select_complete_cases,
    warn_of_correlated_missingness,
)
from covary.preprocessing.confounds.absorption import center_scores, remove_absorbed
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.resampling.splits import SplitSampler
from covary.resampling.streams import RandomStream
from covary.samples.draws import DrawBatch, Masks
from covary.samples.levels import Codes

HALVING_COUNT = 5
"""The number of random halvings. Each half is fitted once and tested once."""
MIN_GROUP_COUNT = 12
_RANK_TOLERANCE = 1e-10
_MIN_RESIDUAL_SQUARE = 1e-10
"""A unit variate with a smaller residual sum of squares repeats the earlier variates."""


@dataclass(frozen=True)
class SplitRankTest:
    """The outcome of `run_split_rank_test`."""

    z_scores: Floats
    """(modes,): the mean over all halves, whose null variance is at most 1."""
    subject_count: int
    """The number of subjects tested. Correlated missingness excludes incomplete subjects."""

    @property
    def p_values(self) -> Floats:
        """(modes,), uncorrected: that every connected pair of views has a rank below the mode's."""
        return np.maximum(ndtr(-self.z_scores), np.finfo(float).tiny)


def run_split_rank_test(
    model: Any, data: Views, mode_count: int, seed: int, n_jobs: int | None
) -> SplitRankTest | None:
    """Test the first `mode_count` modes, or return None if `data` allow no valid test.

    `data` must come from `arrange_data`, and have complete confounds.
    """
    if data.is_time_series:
        return None
    is_restricted, source = has_correlated_missingness(data), None
    if (subjects := select_complete_cases(data) if is_restricted else data) is not None:
        source = _select_half_source(model, nest_absorbed_levels(subjects, "flip"))
    if is_restricted:
        warn_of_correlated_missingness(None if source is None else source.data)
    return None if source is None else _test_halves(source, mode_count, seed, n_jobs)


def _select_half_source(model: Any, data: Views) -> SampleSource | None:
    """Return the storage of `data`, or None if they have too few groups or cannot be fitted."""
    if len(data.get_group_strata()) >= MIN_GROUP_COUNT:
        # The caller's fit to all subjects has given the warnings, but a subset may be too small.
        with suppress(InputError), resample_context():
            return select_source(model, data, warns_on_host=False)
    return None


def _test_halves(
    source: SampleSource, mode_count: int, seed: int, n_jobs: int | None
) -> SplitRankTest:
    data = source.data
    splits, groups = SplitSampler(data, 0.5, seed, RandomStream.HALVES), data.group_codes()
    confounds, pairs = ConfoundBases(remove_absorbed(data)), source.connections.pairs

    def test_halvings(batch: range) -> Floats:
        draws = DrawBatch.from_halves(masks := splits.draw_batch(batch))
        arrays = fit_batch(source, draws, FitOptions(Output.VARIATES))
        z_scores = np.zeros((len(batch), mode_count))
        for index, mask in enumerate(masks):
            halves = [_Half.from_mask(rows, groups, confounds) for rows in (mask, ~mask)]
            for fit_index, (train, test) in ((index, halves), (index + len(batch), halves[::-1])):
                variates = {
                    view: center_scores(
                        data, view, pad_modes(arrays[VARIATES, view][fit_index], mode_count)
                    )
                    for view in data.names
                }
                z_scores[index] += _compute_z_scores(variates, train, test, pairs) / 2
        return z_scores

    batch_size = max(1, source.batch_size // 2)
    z_scores = run_resamples(
        test_halvings, Concatenation(), HALVING_COUNT, batch_size, n_jobs, "Later modes", True
    )
    return SplitRankTest(z_scores.mean(axis=0), len(data))


@dataclass(frozen=True)
class _Half:
    """The rows of one half, with their group codes and each view's confound basis."""

    mask: Masks
    groups: Codes
    bases: Mapping[str, Floats]

    @classmethod
    def from_mask(cls, mask: Masks, groups: Codes, confounds: ConfoundBases) -> Self:
        codes = np.unique(groups[mask], return_inverse=True)[1]
        return cls(mask, codes, confounds.compute_bases(np.flatnonzero(mask)))

    def residualize_variates(self, variates: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return this half's `variates` without confounds, as columns of norm 1 or 0."""
        return {
            view: residualize_and_normalize(table[self.mask], self.bases[view])[0]
            for view, table in variates.items()
        }


def _compute_z_scores(
    variates: Mapping[str, Floats], train: _Half, test: _Half, pairs: Sequence[tuple[str, str]]
) -> Floats:
    """Return (modes,): the held-out Schur complements, summed over `pairs`, in standard errors."""
    train_tables, test_tables = (half.residualize_variates(variates) for half in (train, test))
    total, products = np.zeros(()), np.zeros(())
    for pair in pairs:
        first, second = sorted(pair, key=lambda view: -test.bases[view].shape[1])
        # With three or more views, a criterion may give some pairs a negative correlation.
        train_u, train_v = _remove_earlier_modes(train_tables[first], train_tables[second])
        signs = np.sign(np.sum(train_u * train_v, axis=0))
        u, v = _remove_earlier_modes(test_tables[first], test_tables[second])
        total = total + signs * np.sum(u * v, axis=0)
        products = products + signs * adjust_for_leverage(u, test.bases[first], test.groups) * v
    variances = np.array([np.sum(np.bincount(test.groups, column) ** 2) for column in products.T])
    return np.asarray(total * compute_inverse_sqrt(variances, variances > 0))


def _remove_earlier_modes(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Return unit columns that are each uncorrelated with the other table's earlier columns."""
    cross, tables = first.T @ second, (first.copy(), second.copy())
    for mode in range(1, len(cross)):
        inverse = np.linalg.pinv(cross[:mode, :mode], _RANK_TOLERANCE)
        tables[0][:, mode] -= first[:, :mode] @ (cross[mode, :mode] @ inverse)
        tables[1][:, mode] -= second[:, :mode] @ (inverse @ cross[:mode, mode])
    for table in tables:
        squares = np.sum(table**2, axis=0)
        table *= compute_inverse_sqrt(squares, squares > _MIN_RESIDUAL_SQUARE)
    return tables
