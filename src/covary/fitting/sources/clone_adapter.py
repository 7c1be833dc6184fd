"""Fit resamples by cloning: for pipelines, searches and estimators without a batched solver."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats, pad_modes
from covary.core.caching import locked_cached_property
from covary.core.diagnostics import resample_context
from covary.core.errors import InputError
from covary.data.views import Views
from covary.execution.cache import MAX_CACHED_CELL_COUNT
from covary.fitting.engine import FitOptions, Fits, Output, SampleSource
from covary.fitting.mode_arrays import (
    CORRELATION,
    IS_DEGENERATE,
    METRIC_TERMS,
    QUANTITIES,
    SINGULAR_VALUE,
    VARIATE_CORRELATION,
    VARIATES,
    ModeArrays,
    stack_arrays,
    stack_metric_terms,
)
from covary.fitting.moments.shrinkage_search import rank_subject_ids
from covary.fitting.protocol import is_batch_model
from covary.fitting.regression.errors import score_empty_test_set
from covary.fitting.scoring import HeldOutVariates, SplitVariates
from covary.fitting.sources.clone_loadings import derive_loadings
from covary.fitting.wrappers import (
    clone_with_modes,
    compute_variates,
    fit_clone,
    get_base_estimator,
    get_connection_graph,
    get_final_estimator,
    get_first_preprocessing,
    get_tags,
    has_search,
    is_degenerate_fit,
    unwrap_with_data,
)
from covary.preprocessing.confounds.absorption import center_scores
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.preprocessing.confounds.coding import ConfoundCoding
from covary.samples.draws import Counts, DrawBatch, DrawKind, Masks, list_rows
from covary.samples.protocol import Block
from covary.samples.rows import RowSample


class CloneAdapter(SampleSource):
    """Each resample becomes a `Views`, and is fitted by a clone through the public `fit`."""

    is_costly = True

    def __init__(self, model: Any, data: Views, fitted_model: Any = None) -> None:
        """Pass `fitted_model` if `model` has already been fitted to `data`."""
        self.model = fit_clone(model, data) if fitted_model is None else fitted_model
        self.data = data
        # A batch shares cached tables. For slow fits, a batch_size of 1 improves load balancing.
        self.batch_size = 4 if prod(data.shape) <= MAX_CACHED_CELL_COUNT else 1
        self.connections, self.tags = get_connection_graph(model, data.names), get_tags(model)
        self._template = model
        if is_batch_model(self.model):
            self.mode_count = self.model.n_components_
        else:
            self.mode_count = compute_variates(self.model, data)[data.names[0]].shape[1]
        estimator = get_final_estimator(self.model)
        self.max_mode_count = min(getattr(estimator, "rank_", {}).values(), default=self.mode_count)
        self.fitted_shrinkages = getattr(estimator, "shrinkage_", None) or (
            estimator.get_shrinkages(data.names) if is_batch_model(estimator) else {}
        )

    def get_full_fit_arrays(self) -> ModeArrays:
        return _read_mode_arrays(self.model, self.data)

    def get_features(self) -> Views:
        estimator, data = get_final_estimator(self.model), self.data
        if not is_batch_model(estimator):
            return data
        if estimator.get_preprocessing().missing == "error" and data.has_missing_values():
            return data  # an earlier pipeline step imputes them
        with resample_context():
            features = estimator.build_layout(data).transform_distributions()
        features.kernel_views = estimator.list_precomputed_views(data.names)
        return features

    @locked_cached_property
    def singular_values(self) -> Floats:
        values = _read_singular_values(self.model)
        return extend_singular_values(self._template, self.data, values)

    @locked_cached_property
    def guide(self) -> dict[str, Floats]:
        """By view, the guide's columns for all subjects. They are 0 where a confound is missing."""
        if not self.tags.uses_labels:
            return {}
        is_complete, tables = self.data.get_complete_confound_mask(), {}
        estimator, complete_data = unwrap_with_data(self.model, self.data[is_complete])
        guide = estimator.build_guide(complete_data) if is_batch_model(estimator) else None
        for view, columns in (guide or {}).items():
            tables[view] = np.zeros((len(self.data), max(1, columns.shape[1])))
            tables[view][is_complete, : columns.shape[1]] = columns
        return tables

    def iterate_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        mode_count = options.mode_count or self.mode_count
        for data in [self.data] if draws.variants is None else draws.variants:
            for index, counts in enumerate(draws.counts):
                resample = build_resample(data, counts, draws.row_order)
                model = self._fit_resample(resample, mode_count)
                guide = self.guide if draws.kind is DrawKind.SPLITS else {}
                yield _CloneFit(model, data, counts, draws.get_test_mask(index), mode_count, guide)

    def _fit_resample(self, resample: Views, mode_count: int) -> Any:
        if mode_count <= self.mode_count:
            return fit_clone(self._template, resample)
        model = self._template
        if has_search(model):  # its score is a mean over the modes, so it must not see extra ones
            model, resample = unwrap_with_data(fit_clone(model, resample), resample)
        return fit_clone(clone_with_modes(model, mode_count), resample)


class _CloneFit(Fits):
    """A fitted clone, with the subjects that it was trained on."""

    def __init__(
        self,
        model: Any,
        data: Views,
        counts: Counts,
        test_mask: Masks | None,
        mode_count: int,
        guide: dict[str, Floats],
    ) -> None:
        self._model, self._data, self._counts, self._test_mask = model, data, counts, test_mask
        self._mode_count, self._guide = mode_count, guide

    def _compute_variates(self, data: Views) -> dict[str, Floats]:
        variates = compute_variates(self._model, data)
        return {view: pad_modes(scores, self._mode_count) for view, scores in variates.items()}

    def _count_fitted_rows(self) -> Counts:
        if get_first_preprocessing(self._model).fit_imputed:
            return self._counts
        return self._counts * self._data.get_complete_confound_mask()

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        arrays, data = {}, self._data
        if options.derives_loadings:
            arrays = derive_loadings(self._model, data, self._counts > 0)
            arrays = {key: pad_modes(values, self._mode_count) for key, values in arrays.items()}
        elif options.outputs & Output.MODES:
            arrays = _read_mode_arrays(self._model, data)
            arrays[SINGULAR_VALUE] = _read_singular_values(self._model)
            arrays |= _read_metric_arrays(self._model, data)
            arrays = {key: pad_modes(values, self._mode_count) for key, values in arrays.items()}
        if options.outputs & (Output.VARIATES | Output.VARIATE_CORRELATIONS):
            for view, scores in self._compute_variates(data).items():
                if Output.VARIATES in options.outputs:
                    arrays[VARIATES, view] = center_scores(data, view, scores)
                if Output.VARIATE_CORRELATIONS in options.outputs:
                    table = pd.DataFrame(scores.repeat(self._count_fitted_rows(), axis=0))
                    arrays[VARIATE_CORRELATION, view] = table.corr().fillna(0).to_numpy()
        return stack_arrays([arrays | {IS_DEGENERATE: is_degenerate_fit(self._model)}])

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        # A missing confound leaves its effect in a subject's variates, so that subject is skipped.
        assert self._test_mask is not None
        is_complete = self._data.get_complete_confound_mask()
        is_test, is_train = is_complete & self._test_mask, is_complete & (self._counts > 0)
        held_out = (
            self._build_held_out_variates(is_train, is_test)
            if is_test.any()
            else HeldOutVariates.from_empty_test_set(
                self._data.names, self._mode_count, bool(self._guide)
            )
        )
        yield replace(held_out, prediction_scores=self._score_predictions(is_test))

    def _build_held_out_variates(self, is_train: Masks, is_test: Masks) -> HeldOutVariates:
        variates, unseen_confounds = self._transform_test_subjects(is_train, self._data[is_test])
        names: dict[str, Block] = {view: ("guide", view) for view in self._guide}
        held_out = HeldOutVariates.from_rows(
            {view: pad_modes(scores, self._mode_count) for view, scores in variates.items()},
            unseen_confounds,
            guides={names[view]: columns[is_test] for view, columns in self._guide.items()},
        )
        if not self._guide:
            return held_out
        blocks = {names[view]: columns[is_train] for view, columns in self._guide.items()}
        for view, scores in self._compute_variates(self._data[is_train]).items():
            blocks[view, VARIATES] = scores
        return held_out.with_guide_predictions(RowSample.from_blocks(blocks), names)

    def _score_predictions(self, is_test: Masks) -> ModeArrays:
        if not get_tags(self._model).predicts_targets:
            return {}
        if not is_test.any():
            return score_empty_test_set(self._mode_count)
        estimator, data = unwrap_with_data(self._model, self._data[is_test])
        is_supported = is_batch_model(estimator)
        return estimator.score_predictions(data, self._mode_count) if is_supported else {}

    def iterate_split_variates(self) -> Iterator[SplitVariates]:
        is_test = self._counts == 0
        train = self._compute_variates(self._data)
        test, unseen_confounds = self._model.transform_held_out(self._data[is_test])
        yield SplitVariates(
            is_test, {v: x[~is_test] for v, x in train.items()}, test, unseen_confounds
        )

    def _transform_test_subjects(
        self, is_train: Masks, test_data: Views
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        estimator, transformed_data = unwrap_with_data(self._model, test_data)
        if is_batch_model(estimator):
            return estimator.transform_scorable_rows(transformed_data)
        train_data, variates = self._data[is_train], self._compute_variates(test_data)
        codings = {
            view: ConfoundCoding.from_confounds(
                frame, train_data.formulas.get(view), train_data.get_terms(view)
            )
            for view, frame in train_data.confounds.items()
        }
        confounds = {
            view: c.compute_unseen_confounds(test_data.confounds[view])
            for view, c in codings.items()
        }
        if test_data.has_drifting_confounds:
            confounds = {
                v: basis[:, 1:] for v, basis in ConfoundBases(test_data).compute_bases().items()
            }
        return {v: center_scores(test_data, v, scores) for v, scores in variates.items()}, confounds


def build_resample(data: Views, counts: Counts, row_order: NDArray[np.intp] | None = None) -> Views:
    """Return the subjects of `data`, each repeated by its count, in any `row_order`."""
    rows = list_rows(counts) if row_order is None else row_order.repeat(counts[row_order])
    resample = data[rows]
    resample.effective_fraction = len(rows) / float(np.sum(counts.astype(float) ** 2))
    if data.groups is None and counts.max() > 1:  # inner folds must not separate a subject's copies
        resample.groups = pd.DataFrame({"subject": rank_subject_ids(data)[rows]}, resample.index)
    return resample


def _read_mode_arrays(model: Any, data: Views) -> ModeArrays:
    estimator = get_final_estimator(model)
    arrays = {CORRELATION: getattr(estimator, "correlations_", np.empty(0))}
    for quantity in QUANTITIES:
        for view, columns in data.columns.items():
            table = getattr(estimator, f"{quantity}s_", {}).get(view)
            if table is None or not (table.index.equals(columns) or get_tags(estimator).has_cells):
                raise InputError(
                    f"This needs a model with {quantity}s_ for the features of {view!r}. Give any "
                    "reduction as the estimator's `prepare`, which maps weights back to features."
                )
            arrays[quantity, view] = table.to_numpy()
    return arrays


def _read_metric_arrays(model: Any, data: Views) -> ModeArrays:
    estimator: Any = get_final_estimator(model)
    if not is_batch_model(get_final_estimator(model)):
        return {}
    return {
        (METRIC_TERMS, view): stack_metric_terms(
            estimator._variances[view], estimator.shrinkage_[view]
        )
        for view in estimator.list_cross_validated_views(data.names)
    }


def _read_singular_values(model: Any) -> Floats:
    estimator = get_final_estimator(model)
    return np.asarray(getattr(estimator, "singular_values_", estimator.correlations_))


def extend_singular_values(model: Any, data: Views, singular_values: Floats) -> Floats:
    """Return the singular values of a fit with one more mode, if the model and data allow one."""
    mode_count = len(singular_values)
    if any(name.endswith("n_components") for name in get_base_estimator(model).get_params()):
        with suppress(InputError), resample_context():
            extended = fit_clone(clone_with_modes(model, mode_count + 1), data)
            if len(values := _read_singular_values(extended)) > mode_count:
                return values[: max(mode_count, np.count_nonzero(values))]
    return singular_values
