"""Statistics that solve the model again under each null transform."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from covary.backend.arrays import Floats, pad_modes
from covary.backend.devices import HOST, Device
from covary.core.diagnostics import resample_context
from covary.core.tags import StatisticKind
from covary.data.views import Views
from covary.execution import choose_batch_size
from covary.execution.settings import get_device
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION, ModeArrays
from covary.fitting.protocol import BatchModel, is_batch_model
from covary.fitting.scoring import GUIDE_CORRELATIONS, HELD_OUT_CORRELATION
from covary.fitting.sources.selection import select_source
from covary.fitting.wrappers import compute_variates, fit_clone, get_tags
from covary.nulls.null_data import NullDataGenerator
from covary.nulls.statistics.protocol import NullStatistic, ObjectiveSolver
from covary.preprocessing.preprocessed_view import ViewPreprocessor
from covary.resampling.permutations import ResamplingScheme
from covary.samples.draws import DrawBatch
from covary.solvers.mode_matching import normalize_columns

_MAX_BATCH_SIZE = 32
_TYPICAL_START_COUNT = 6
"""The number of solver starts that batch sizes allow for."""


def _compute_batch_size(
    data: Views, start_count: int, view_groups: list[list[str]], device: Device = HOST
) -> int:
    """Return a batch size that allows for the permuted views, a covariance and the weights.

    Batches are larger than elsewhere, since one pass through a wide view serves all of their
    resamples.
    """
    n, widths = len(data), sorted(len(columns) for columns in data.columns.values())
    permuted_width = sum(len(data.columns[view]) for group in view_groups for view in group)
    if permuted_width > sum(widths[:-1]) and data.shape[1] > n:  # the widest view is permuted
        return 1
    value_count = (
        2 * n * permuted_width + min(n, widths[-2]) * widths[-1] + 4 * start_count * sum(widths)
    )
    return choose_batch_size(2 * value_count, _MAX_BATCH_SIZE, bool(device))


class RefitStatistic(NullStatistic):
    """For any estimator: transform a view's residuals, add its confound effects back, and refit.

    Refitting leaves earlier modes in the data, so only the first mode has a valid test.
    """

    kind, name = StatisticKind.REFIT, "correlation of the first mode"
    batch_size, default_resample_count, noise_resample_count = 5, 1_000, 50

    def __init__(
        self,
        model: Any,
        data: Views,
        resampling_scheme: ResamplingScheme,
        view_groups: list[list[str]],
    ) -> None:
        self.source = select_source(model, data, warns_on_host=False)
        self._model, self._data = model, data
        self.resampling_scheme = resampling_scheme
        features = self.source.get_features() if is_batch_model(model) else data
        self._null_data = NullDataGenerator(
            features, resampling_scheme, input_data=data, view_groups=view_groups
        )
        self._null_scale = (
            self._null_data.compute_null_inflation() ** 0.5
        )  # not a squared statistic
        if self.source.scores_on_moments:  # a variant has a table of all its columns
            self.batch_size = choose_batch_size(4 * len(data) * data.shape[1], _MAX_BATCH_SIZE)

    @cached_property
    def observed(self) -> Floats:  # type: ignore[override]
        """The statistics of the original data. They are lazy, since the noise level needs none."""
        with resample_context():
            return self._compute_statistics([self._data])[0]

    def _compute_statistics(self, variants: Sequence[Views]) -> Floats:
        values = np.full((len(variants), self.source.mode_count), np.nan)
        values[:, 0] = self._compute_first_mode(variants)
        return values

    def _compute_first_mode(self, variants: Sequence[Views]) -> Floats:
        """Return the first mode's statistic in each variant of the data."""
        # A mode that maximises the cross-covariance does not depend on the later ones.
        mode_count = 1 if self.source.tags.has_cross_covariance_modes else None
        return self._score_refits(variants, mode_count)[HELD_OUT_CORRELATION][:, 0]

    def _score_refits(self, variants: Iterable[Views], mode_count: int | None = None) -> ModeArrays:
        """Fit each variant, and score it in its training subjects."""
        draws = DrawBatch.from_all_subjects(len(self.source.data), variants)
        return fit_batch(self.source, draws, FitOptions(Output.HELD_OUT, mode_count))

    def compute_batch(self, batch: range) -> Floats:
        variants = list(self._null_data.iterate_null_data(batch))
        return self._compute_statistics(variants) * self._null_scale

    def compute_correlations(self, batch: range, mode_count: int) -> Floats:
        variants = self._null_data.iterate_null_data(batch)
        if is_batch_model(self._model) and not self.source.scores_on_moments:
            draws = DrawBatch.from_all_subjects(len(self.source.data), variants)
            arrays = fit_batch(self.source, draws, FitOptions(Output.CORRELATIONS))
            return pad_modes(arrays[CORRELATION], mode_count)  # without scoring the rows again
        return pad_modes(self._score_refits(variants)[HELD_OUT_CORRELATION], mode_count)


class ObjectiveStatistic(RefitStatistic):
    """The solver's objective, which has more power than a wide view's correlation of nearly 1."""

    kind = StatisticKind.OBJECTIVE

    def __init__(
        self,
        model: ObjectiveSolver,
        data: Views,
        resampling_scheme: ResamplingScheme,
        view_groups: list[list[str]],
    ) -> None:
        self.device = get_device() if get_tags(model).supports_device else HOST
        self.name = model.statistic_name
        super().__init__(model, data, resampling_scheme, view_groups)
        self.default_resample_count = model.get_default_permutation_count()
        self._score = model.statistic_score if self.source.scores_on_moments else None
        if self._score is not None:
            return
        self._preparer = ViewPreprocessor(model, data, None, caches_views=True, device=self.device)
        with resample_context():
            self._solve_samples = model.build_objective_solver(data)
        limit = _compute_batch_size(data, _TYPICAL_START_COUNT, view_groups, self.device)
        is_batched = self.source.tags.is_objective_batched
        self.batch_size = limit if is_batched else min(limit, RefitStatistic.batch_size)

    def _compute_first_mode(self, variants: Sequence[Views]) -> Floats:
        if self._score is not None:
            return np.asarray(self._score_refits(variants, 1)[self._score][:, 0])
        return self._solve_samples(self._preparer.preprocess_variants(variants))


class GuideStatistic(RefitStatistic):
    """The association with the labels or reference. All views share one null transform."""

    name = "variance that the guide explains"

    def __init__(
        self,
        model: BatchModel,
        data: Views,
        resampling_scheme: ResamplingScheme,
        guide: dict[str, Floats],
    ) -> None:
        super().__init__(model, data, resampling_scheme, [data.names])
        self.batch_size = min(self.batch_size, _compute_batch_size(data, 1, [data.names]))
        self._guide, self._solve_samples = guide, None
        has_solver = self.source.tags.null_statistic is StatisticKind.OBJECTIVE
        if has_solver and not self.source.scores_on_moments:
            self._preparer = ViewPreprocessor(model, data, None, caches_views=False)
            with resample_context():
                self._solve_samples = self._model.build_first_mode_solver(data)

    def _refit_variates(self, data: Views) -> list[Floats]:
        variates = compute_variates(fit_clone(self._model, data), data)
        return [normalize_columns(table)[:, 0] for table in variates.values()]

    def _compute_first_mode(self, variants: Sequence[Views]) -> Floats:
        if self.source.scores_on_moments:
            correlations = self._score_refits(variants, 1)[GUIDE_CORRELATIONS]
            return np.asarray(np.mean(correlations[..., 0] ** 2, axis=1))
        variates = (
            np.array(list(map(self._refit_variates, variants)))
            if self._solve_samples is None
            else self._solve_samples(self._preparer.preprocess_variants(variants)).variates
        )
        pairs = zip(variates.swapaxes(0, 1), self._guide.values(), strict=True)
        return np.mean([np.sum((scores @ guide) ** 2, axis=1) for scores, guide in pairs], axis=0)


class TuningStatistic(RefitStatistic):
    """The best inner held-out correlation, because candidates' objectives are not comparable."""

    kind, name = StatisticKind.TUNING, "inner held-out correlation"
    default_resample_count = 199

    def __init__(
        self,
        model: BatchModel,
        data: Views,
        resampling_scheme: ResamplingScheme,
        view_groups: list[list[str]],
    ) -> None:
        super().__init__(model, data, resampling_scheme, view_groups)
        with resample_context():
            self._search = self._model.build_search(data, caches_views=True)
        self.device = self._search.device
        start_count = (
            len(self._search.models) + _TYPICAL_START_COUNT * len(self._search.models) ** 0.5
        )
        self.batch_size = _compute_batch_size(data, int(start_count), view_groups, self.device)

    def _compute_first_mode(self, variants: Sequence[Views]) -> Floats:
        scores = self._search(variants)
        return scores.correlations.mean(axis=1)[np.arange(len(variants)), scores.select_best()]
