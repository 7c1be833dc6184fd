"""Preprocess one view at a time, so that models and null transforms can share the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats
from covary.backend.devices import HOST, Device
from covary.data.views import Views
from covary.preprocessing.fitted import build_fitted_views
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample, ViewTransform
from covary.samples.rows import RowSample, compute_principal_components
from covary.solvers.shrinkage import estimate_shrinkage

RowIndices = NDArray[np.intp]
type NullSample = Mapping[str, PreprocessedView]
"""The preprocessed views of one null data set."""
_MAX_JOINED_VALUE_COUNT = 2**18
"""Variants of a view are preprocessed together up to this many values, which fit in the cache."""


@dataclass(frozen=True)
class PreprocessedView:
    """One view after preprocessing.

    `rows` and `test_rows` have the shape (subjects, axes). The axes are the features, unless the
    view was rotated to its principal axes.
    """

    rows: Array
    transform: ViewTransform
    features: Floats
    labels: pd.DataFrame | None
    test_rows: Floats = field(default_factory=lambda: np.empty((0, 0)))
    unseen_confounds: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """The test subjects' confound columns whose effect was not estimated in training."""

    @classmethod
    def from_sample(cls, layout: Layout, prepared: PreprocessedSample, view: str) -> Self:
        """Extract `view` from a preprocessed sample that is stored as rows."""
        assert isinstance(prepared.components, RowSample) and isinstance(
            prepared.features, RowSample
        )
        rows, features = (
            sample.blocks[view] for sample in (prepared.components, prepared.features)
        )
        return cls(rows, prepared.views[view], features, layout.data.labels)

    @classmethod
    def from_layout(cls, layout: Layout, rotate: bool, test_data: Views | None) -> Self:
        """Fit the steps of a layout that has one view, and apply them to `test_data` too."""
        prepared = layout.preprocess_all_rows(as_rows=True, rotate=rotate)
        result = cls.from_sample(layout, prepared, *layout.steps_by_view)
        if test_data is None:
            return result
        (fitted_view,) = build_fitted_views(layout, prepared).values()
        values, unseen_confounds = fitted_view.transform_held_out(test_data)
        return replace(
            result,
            test_rows=reduce(np.matmul, result.transform.axes.factors, values),
            unseen_confounds=unseen_confounds,
        )

    def cast_rows(self, dtype: Any) -> Self:
        """Return a copy whose `rows` have `dtype`, without `features`, to save memory."""
        return replace(self, rows=self.rows.astype(dtype, copy=False), features=np.empty((0, 0)))

    def select_features(self, columns: slice) -> Self:
        """Return some `columns` of a view that is neither rotated nor reduced."""
        transform, slopes = self.transform, self.transform.coefficients
        transform = replace(
            transform,
            coefficients=None if slopes is None else slopes[:, columns],
            scale_factors=transform.scale_factors[columns],
            axes=replace(transform.axes, variances=transform.axes.variances[columns]),
        )
        return replace(
            self,
            rows=self.rows[:, columns],
            transform=transform,
            features=self.features[:, columns],
            test_rows=self.test_rows[:, columns],
        )

    def rotate_features(self) -> Self:
        """Return a view that is neither rotated nor reduced along its principal axes."""
        rows, axes = compute_principal_components(self.rows)
        test_rows = self.test_rows
        if test_rows.shape[1]:
            test_rows = reduce(np.matmul, axes.factors, test_rows)
        transform = replace(self.transform, axes=axes)
        return replace(self, rows=rows, transform=transform, test_rows=test_rows)

    @cached_property
    def automatic_shrinkage(self) -> float:
        """The Schäfer-Strimmer shrinkage of the features' correlation matrix."""
        return float(estimate_shrinkage(self.features))


class ViewPreprocessor:
    """Preprocess each view of data sets that have the same subjects as `data`.

    `model` must have `preprocess_view`. If `caches_views` is true, a view whose array is the same
    object as in `data` is preprocessed only once. The `rows` of each result are on `device`.
    """

    def __init__(
        self,
        model: Any,
        data: Views,
        fold: tuple[RowIndices, RowIndices] | None,
        caches_views: bool,
        device: Device = HOST,
    ) -> None:
        self._device = device
        self._model, self._data, self._caches_views, self._fold = model, data, caches_views, fold
        self._cache: dict[str, PreprocessedView] = {}

    def __call__(self, data: Views) -> dict[str, PreprocessedView]:
        views = {}
        for view, values in data.arrays.items():
            is_cacheable = self._caches_views and values is self._data.arrays[view]
            views[view] = (is_cacheable and self._cache.get(view)) or self._preprocess_view(
                data, view
            )
            self._cache |= {view: views[view]} if is_cacheable else {}
        return views

    def preprocess_variants(self, variants: Sequence[Views]) -> list[dict[str, PreprocessedView]]:
        """Return the result of calling this on each of `variants`."""
        if len(variants) == 1 or not self._is_columnwise:
            return list(map(self, variants))
        columns = [self._iterate_view_variants(variants, view) for view in self._data.names]
        return [dict(zip(self._data.names, row, strict=True)) for row in zip(*columns, strict=True)]

    @cached_property
    def _is_columnwise(self) -> bool:
        """Whether each feature is preprocessed without the others, before any rotation."""
        data, preparation = self._data, self._model.get_preprocessing()
        parameters = preparation.resolve_view_parameters(data.names).values()
        return bool(
            (data.terms is not None or not (data.confounds or data.strata is not None))
            and preparation.can_use_moments(data)
            and all(item.pca is None for item in parameters)
        )

    def _iterate_view_variants(
        self, variants: Sequence[Views], view: str
    ) -> Iterator[PreprocessedView]:
        """Preprocess the variants side by side as one table, which shares the fixed costs."""
        original = self._data.arrays[view]
        if self._caches_views and all(data.arrays[view] is original for data in variants):
            if view not in self._cache:
                self._cache[view] = self._preprocess_view(variants[0], view)
            yield from [self._cache[view]] * len(variants)
            return
        width, step = original.shape[1], max(1, _MAX_JOINED_VALUE_COUNT // original.size)
        for group in (variants[n : n + step] for n in range(0, len(variants), step)):
            if len(group) == 1:
                yield self._preprocess_view(group[0], view)
                continue
            table = np.hstack([data.arrays[view] for data in group])
            joined = group[0].with_values({view: table}, {view: pd.RangeIndex(table.shape[1])})
            result = self._preprocess_view(joined, view, can_rotate=False)
            for start in range(0, table.shape[1], width):
                variant = result.select_features(slice(start, start + width))
                yield variant.rotate_features() if self._model.uses_principal_axes else variant

    def _preprocess_view(self, data: Views, view: str, can_rotate: bool = True) -> PreprocessedView:
        train_data, test_data = data.without(set(data.names) - {view}), None
        if self._fold is not None:
            train_rows, test_rows = self._fold
            train_data, test_data = (
                train_data[train_rows],
                train_data[test_rows[data.get_complete_confound_mask()[test_rows]]],
            )
        result: PreprocessedView = self._model.preprocess_view(
            train_data, data.names, test_data, can_rotate
        )
        if not self._device:
            return result
        return replace(result, rows=self._device.copy_to_device(result.rows))
