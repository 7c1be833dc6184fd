"""The test of a model whose first mode is that of a spectral model, and whose others have none."""

from collections.abc import Callable

import numpy as np

from covary.backend.arrays import Floats
from covary.nulls.statistics.protocol import NullStatistic


class FirstModeStatistic(NullStatistic):
    """A statistic of one mode, with NaN for the other `mode_count` - 1."""

    def __init__(
        self,
        statistic: NullStatistic,
        mode_count: int,
        build_noise_statistic: Callable[[], NullStatistic],
    ) -> None:
        self._statistic, self._build_noise_statistic = statistic, build_noise_statistic
        self.kind, self.name, self.as_pls = statistic.kind, statistic.name, statistic.as_pls
        self.resampling_scheme, self.batch_size = statistic.resampling_scheme, statistic.batch_size
        self.uses_largest_root = statistic.uses_largest_root
        self.is_ridge_grid = statistic.is_ridge_grid
        self.observed = np.append(statistic.observed, np.full(mode_count - 1, np.nan))

    def compute_batch(self, batch: range) -> Floats:
        values = np.full((len(batch), len(self.observed)), np.nan)
        values[:, :1] = self._statistic.compute_batch(batch)
        return values

    def get_noise_statistic(self) -> NullStatistic:
        return self._build_noise_statistic()
