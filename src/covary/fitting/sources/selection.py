"""Select the storage from which a model's resamples are fitted."""

from typing import Any

from sklearn.base import clone

from covary.data.views import Views, check_views
from covary.execution.settings import get_device
from covary.fitting.cells.source import CellSource
from covary.fitting.engine import SampleSource, warn_if_on_host
from covary.fitting.moments.harmonized import has_only_harmonization
from covary.fitting.moments.imputed import has_sparse_imputation
from covary.fitting.protocol import BatchModel, is_batch_model
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.factored import FactoredSource, can_factor_rows
from covary.fitting.sources.harmonized import HarmonizedSource
from covary.fitting.sources.imputed import ImputedSource
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.row_batches import RowBatchSource, can_batch_rows
from covary.fitting.sources.shared_source import find_shared_source, store_shared_source
from covary.fitting.sources.solved import SolvedSource
from covary.fitting.sources.wide import WideSource, select_streamed_views
from covary.fitting.wrappers import is_built_in
from covary.preprocessing.confounds.absorption import has_split_levels
from covary.preprocessing.confounds.indicator_limits import check_refitted_levels

_MIN_COMPLETE_FRACTION = 0.8
"""With fewer subjects that have all confounds, a resample may contain too few of them to fit."""


def select_source(model: Any, data: Views, warns_on_host: bool = True) -> SampleSource:
    """Fit `model` to all subjects, which validates both, and return the fastest valid storage."""
    source: SampleSource
    check_refitted_levels(check_views(data))
    if shared_source := find_shared_source(model, data):
        source = shared_source
    elif _requires_clones(model, data):
        source = CloneAdapter(model, data)
        store_shared_source(source)
    elif model.get_tags().has_cells:
        source = CellSource(model, data)
    else:
        source = _build_solved_source(clone(model), data)
        store_shared_source(source)
    if warns_on_host:
        warn_if_on_host(source.device)
    return source


def share_fitted_model(model: BatchModel, data: Views) -> None:
    """Store `model`, which is fitted to `data`, as the shared source if resamples clone it."""
    if _requires_clones(model, data):
        store_shared_source(CloneAdapter(clone(model), data, model))


def _requires_clones(model: Any, data: Views) -> bool:
    return not (
        is_batch_model(model) and (model.get_tags().has_cells or can_reuse_layout(model, data))
    )


def _build_solved_source(model: BatchModel, data: Views) -> SolvedSource:
    fit = model.solve_full_sample(data)
    layout = fit.train.layout
    if wide_views := select_streamed_views(model, data, fit):
        return WideSource(model, data, fit, wide_views)
    if can_factor_rows(model, layout):
        return FactoredSource(model, data, fit)
    if can_batch_rows(model, layout):
        return RowBatchSource(model, data, fit, get_device())
    if has_sparse_imputation(layout):
        return ImputedSource(model, data, fit)
    if has_only_harmonization(layout):
        return HarmonizedSource(model, data, fit)
    return LayoutSource(model, data, fit, get_device())


def can_reuse_layout(model: BatchModel, data: Views) -> bool:
    """Return whether resamples can be fitted from the numeric blocks of the full data."""
    tags, preparation = model.get_tags(), model.get_preprocessing()
    if not tags.supports_batch_fit or not len(data):
        return False
    if preparation.uses_labels or (tags.uses_labels and not tags.supports_label_blocks):
        return False
    if not is_built_in(type(model).fit):  # type: ignore[attr-defined]
        return False  # a subclass's `fit` may do more than `solve_batch`
    if has_split_levels(data):  # the layout holds the deviations from all rows' level means
        return False
    complete_fraction = data.get_complete_confound_mask().mean()
    if complete_fraction < (1 if preparation.fit_imputed else _MIN_COMPLETE_FRACTION):
        return False
    return preparation.has_fixed_confound_coding(data)
