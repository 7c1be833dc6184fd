"""The stepwise test for brain maps, with a separate spatial null for each later step."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.views import Views
from covary.nulls.distribution import NullDistribution
from covary.nulls.null_data import PermutedView
from covary.nulls.regions.selection import build_deflation_scheme
from covary.nulls.statistics.protocol import NullStatistic
from covary.nulls.statistics.scores import ScorePair, ScoreStatistic

_PILOT_COUNT, _MAX_PILOT_P = 99, 0.25
"""After a step with a larger p in a pilot, no mode can be significant, so none is deflated."""


class DeflatedStatistic(NullStatistic):
    """`stepwise`, with surrogates in each later step that are orthogonal to earlier variates.

    The step's observed `scores` are orthogonal to them. Smooth maps have few effective dimensions,
    so surrogates that could use those directions would correlate too little. `roots` are CCA's
    squared correlations, or None. If the null cannot be restricted, CCA has only step 1.
    """

    def __init__(
        self, stepwise: NullStatistic, scores: ScorePair, roots: Floats | None, data: Views
    ) -> None:
        self._stepwise, self.observed = stepwise, stepwise.observed.copy()
        self.kind, self.name, self.batch_size = stepwise.kind, stepwise.name, stepwise.batch_size
        self.resampling_scheme, self.as_pls = stepwise.resampling_scheme, stepwise.as_pls
        self.uses_largest_root = stepwise.uses_largest_root
        self.is_ridge_grid = stepwise.is_ridge_grid
        self.is_sum_of_squares = stepwise.is_sum_of_squares
        self._later_steps = list(self._iterate_later_steps(scores, roots, data))
        for step, statistic in enumerate(self._later_steps, 1):
            self.observed[step] = statistic.observed[0]
        if roots is not None and build_deflation_scheme(data, self.resampling_scheme) is None:
            self.observed[1:] = np.nan

    def _iterate_later_steps(
        self, scores: ScorePair, roots: Floats | None, data: Views
    ) -> Iterator[ScoreStatistic]:
        view, widths = scores.permuted_view.name, dict.fromkeys(data.names, 1)
        scheme, previous = build_deflation_scheme(data, self.resampling_scheme), self._stepwise
        for step in range(1, np.count_nonzero(~np.isnan(self.observed))):
            if scheme is None or _compute_pilot_p(previous) > _MAX_PILOT_P:
                return
            # Only in CCA are a view's later scores also orthogonal to its earlier variates.
            tables = [scores.fixed] if roots is None else [scores.fixed, scores.permuted]
            earlier_variates = {view: np.hstack([table[:, :step] for table in tables])}
            permuted, fixed = scores.permuted[:, step:], scores.fixed[:, step:]
            permuted_view = PermutedView(data, scheme, widths, earlier_variates, view)
            permuted_view.set_preprocessed(permuted, permuted)
            pair = ScorePair(permuted, fixed, permuted_view)
            later_roots = None if roots is None else roots[step:]
            yield (previous := ScoreStatistic(pair, 1, later_roots, 1.0, self.uses_largest_root))

    def compute_batch(self, batch: range) -> Floats:
        values = self._stepwise.compute_batch(batch)
        for step, statistic in enumerate(self._later_steps, 1):
            values[:, step] = statistic.compute_batch(batch)[:, 0]
        return np.where(np.isnan(self.observed), np.nan, values)

    def get_noise_statistic(self) -> NullStatistic:
        return self._stepwise.get_noise_statistic()

    def find_single_mode_exceedances(self, batch: range, mode_count: int) -> NDArray[np.bool_]:
        return self._stepwise.find_single_mode_exceedances(batch, mode_count)

    def get_sum_distribution(self, distribution: NullDistribution) -> NullDistribution:
        return self._stepwise.get_sum_distribution(distribution)

    def build_rank_statistic(self, mode_count: int) -> NullStatistic | None:
        return self._stepwise.build_rank_statistic(mode_count)


def _compute_pilot_p(statistic: NullStatistic) -> float:
    """Return the p of the first step of `statistic`, from transforms that no test uses."""
    values = statistic.compute_batch(statistic.resampling_scheme.select_pilot(_PILOT_COUNT))
    return float(NullDistribution(statistic.observed, values).compute_p_values()[0])
