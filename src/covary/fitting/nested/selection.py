"""Select the storage from which the nested samples of a curve are fitted."""

from typing import Any

from covary.fitting.engine import SampleSource
from covary.fitting.moments.shrinkage_search import has_estimated_shrinkage
from covary.fitting.nested.moments import NestedEnsembles, NestedMoments
from covary.fitting.nested.row_steps import NestedRowSteps
from covary.fitting.nested.source import NestedSource
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.layout import LayoutSource, requires_row_storage
from covary.fitting.sources.wide import WideSource


def select_nested_source(
    model: Any, source: SampleSource, permuted_views: list[str]
) -> NestedSource:
    """Return the fastest valid storage, for null data in which `permuted_views` differ."""
    data, tags = source.data, source.tags
    if isinstance(source, WideSource) and source.layout.absorbed:
        return NestedSource(CloneAdapter(model, data))  # a size may split a level
    if isinstance(source, WideSource) or not (tags.is_spectral or isinstance(source, LayoutSource)):
        return NestedSource(source)
    if model.get_preprocessing().can_use_moments(data):
        layout = source.layout if isinstance(source, LayoutSource) else model.build_layout(data)
        shrinkages = model.get_shrinkages(data.names)
        reads_rows = layout.ranks or has_estimated_shrinkage(shrinkages) or tags.has_inner_folds
        reads_rows = reads_rows or layout.has_label_blocks
        if not (reads_rows or requires_row_storage(model, layout, shrinkages)):
            storage = NestedMoments if tags.supports_batch_fit else NestedEnsembles
            return storage(source, model, layout, permuted_views)
    if tags.is_spectral and model.get_preprocessing().uses_only_row_steps(data):
        return NestedRowSteps(source, model, *permuted_views)
    return NestedSource(source)
