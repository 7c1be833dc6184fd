"""Fit resamples of complete data with ComBat as a batch of second moments."""

from collections.abc import Iterator, Sequence

from covary.backend.devices import HOST
from covary.core.caching import locked_cached_property
from covary.data.views import Views
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.moments.harmonized import HarmonizedMoments
from covary.fitting.moments.resamples import ResampleMoments
from covary.fitting.protocol import BatchModel, Fit
from covary.fitting.sources.layout import LayoutSource, get_moment_batch_size
from covary.fitting.sources.layout_fits import ResampleRange
from covary.samples.draws import DrawBatch

_MAX_BATCH_SIZE = 32


class HarmonizedSource(LayoutSource):
    """A layout that `has_only_harmonization`."""

    def __init__(self, model: BatchModel, data: Views, fit: Fit) -> None:
        super().__init__(model, data, fit)
        if self.scores_on_moments:
            self.uses_rows, self.is_costly = False, not self.tags.is_spectral
            self.batch_size = min(_MAX_BATCH_SIZE, get_moment_batch_size(self.layout, HOST))

    @locked_cached_property
    def _harmonized_moments(self) -> HarmonizedMoments:
        return HarmonizedMoments(self.layout)

    def _fit_moments(
        self, storages: Sequence[ResampleMoments], draws: DrawBatch, options: FitOptions
    ) -> Iterator[Fits]:
        for storage in storages:
            if options.outputs & (Output.VARIATES | Output.SPLIT_VARIATES):
                yield from self._fit_all_rows(storage.layout, draws, options)
            else:
                yield self._fit_products(storage, draws, options)

    def _fit_products(
        self, storage: ResampleMoments, draws: DrawBatch, options: FitOptions
    ) -> Fits:
        is_variant = draws.variants is not None
        moments = HarmonizedMoments(storage.layout) if is_variant else self._harmonized_moments
        train, test = moments.compute_products(draws, Output.HELD_OUT in options.outputs)
        fit = self._preprocess_and_solve(
            moments.table.build_moments(train), moments.layout, options
        )
        test_sample = None if test is None else moments.table.build_moments(test)
        resamples = ResampleRange(draws, range(len(draws)), lambda _: storage.layout)
        return self._wrap_batch_fit(fit, test_sample, resamples, options)
