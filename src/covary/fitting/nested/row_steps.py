"""Nested samples with row steps, which are fitted to the fixed view once for the data and null."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sklearn.base import clone

from covary.backend.arrays import Floats
from covary.data.views import Views
from covary.fitting.engine import FitOptions, Fits, SampleSource
from covary.fitting.mode_arrays import IS_DEGENERATE, ModeArrays, stack_arrays
from covary.fitting.nested.source import NestedDraws, NestedSource
from covary.fitting.scoring import HeldOutVariates
from covary.fitting.sources.clone_loadings import derive_loadings
from covary.fitting.wrappers import is_degenerate_fit
from covary.resampling.halves import RowIndices
from covary.samples.basis import build_orthonormal_basis


class NestedRowSteps(NestedSource):
    """For two views that both have row steps, of which `permuted_view` differs in the null data."""

    def __init__(self, source: SampleSource, model: Any, permuted_view: str) -> None:
        super().__init__(source)
        self._model, self._view = model, permuted_view

    def iterate_fits(self, draws: NestedDraws, options: FitOptions) -> Iterator[Fits]:
        data, view = self.source.data, self._view
        test_rows = draws.test_rows[data.get_complete_confound_mask()[draws.test_rows]]
        if not len(test_rows):
            yield from super().iterate_fits(draws, options)
            return
        test_data, null_values = data[test_rows], draws.null_data.arrays[view]
        test_variants = (
            test_data.with_sorted_columns(test_data.names),
            test_data.with_values({view: null_values[test_rows]}).with_sorted_columns([view]),
        )
        for rows in draws.list_samples()[:-1]:
            yield from self._fit_variants(rows, {view: null_values[rows]}, test_variants)
        yield from self.fit_samples(draws, [draws.test_rows], False, options)

    def _fit_variants(
        self, rows: RowIndices, null_arrays: dict[str, Floats], test_variants: tuple[Views, Views]
    ) -> Iterator[Fits]:
        """Yield the fit to `rows` of the data, and then of the null data."""
        train_data = self.source.data[rows]
        layout = self._model.build_layout(train_data, stores_state=True)
        # The test confounds are completed once, here, and not by each model for each view.
        steps, test_data = layout.confound_steps, test_variants[0]
        layout, frames = replace(layout, confound_steps={}), test_data.confounds
        if steps:
            frames = test_data.with_confounds(
                lambda v: steps[v].transform_confounds(frames[v])
            ).confounds
        features: dict[str, Floats] = {}
        bases: dict[str, Floats] = {}
        for variant_index, arrays in enumerate(({}, null_arrays)):
            test_data = test_variants[variant_index].with_confounds(frames.__getitem__)
            layout = layout.with_views(arrays).with_row_steps(arrays)
            sample, model = train_data.with_values(arrays), clone(self._model)
            model.set_fitted_attributes(sample, model.solve_full_sample(sample, layout))
            bases = bases or _build_confound_bases(model, test_data)
            for view in test_data.sorted_columns:
                fitted_view = model.fitted_views_[view]
                features[view] = fitted_view.transform_features(
                    test_data, bases[view] if fitted_view.coding else None
                )
            scores = {view: x[None] for view, x in model.apply_weights(features, test_data).items()}
            variates = HeldOutVariates.from_common_rows(scores, bases)
            yield _ModelFit(model, sample, variates, variant_index)


@dataclass(frozen=True)
class _ModelFit(Fits):
    model: Any
    train_data: Views
    test_variates: HeldOutVariates
    variant_index: int = 0

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        arrays = derive_loadings(self.model, self.train_data)
        return stack_arrays([arrays | {IS_DEGENERATE: is_degenerate_fit(self.model)}])

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        yield self.test_variates


def _build_confound_bases(model: Any, test_data: Views) -> dict[str, Floats]:
    """Return by view an orthonormal basis of the confounds. Views that share them share it."""
    bases = {}
    for steps in model.fitted_views_.values():
        if id(steps.coding) not in bases:
            parts = [steps.compute_unseen_confounds(test_data)] if steps.coding else []
            bases[id(steps.coding)] = build_orthonormal_basis(parts, len(test_data))
    return {view: bases[id(steps.coding)] for view, steps in model.fitted_views_.items()}
