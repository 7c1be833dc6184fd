"""Cross-validated scores: each subject's variates from a model fitted without that subject."""

from itertools import chain

import numpy as np
import pandas as pd
from sklearn.base import clone

from covary.backend.arrays import Floats, compute_inverse_sqrt, pad_modes
from covary.core.diagnostics import resample_context
from covary.core.results import build_mode_index
from covary.data.views import Views
from covary.execution import run_batches
from covary.fitting.engine import FitOptions, Output, SampleSource, fit_batch
from covary.fitting.mode_arrays import VARIATES
from covary.fitting.protocol import BatchModel
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.selection import can_reuse_layout, select_source
from covary.fitting.sources.shared_source import find_shared_source
from covary.preprocessing.confounds.absorption import get_level_codes
from covary.samples.draws import DrawBatch, Masks

FOLD_COUNT = 5


def compute_held_out_scores(
    model: BatchModel, data: Views, seed: int, n_jobs: int | None
) -> dict[str, pd.DataFrame]:
    """Return by view (subjects, modes), in training SDs, with the signs of the fitted `model`."""
    data = model.arrange_rows(data)
    fold_count, mode_count = min(FOLD_COUNT, len(data.get_group_strata())), model.n_components_
    test_masks = np.zeros((fold_count, len(data)), bool)
    for mask, (_, test_rows) in zip(
        test_masks, data.splitter(fold_count, seed).split(), strict=True
    ):
        mask[test_rows] = True
    source = _select_fold_source(model, data)
    full_scores = {view: scores.to_numpy() for view, scores in model.variates(data).items()}

    def score_folds(batch: range) -> list[dict[str, Floats]]:
        masks = test_masks[batch.start : batch.stop]
        options = FitOptions(Output.SPLIT_VARIATES, mode_count)
        arrays = fit_batch(source, DrawBatch.from_splits(masks), options)
        return [
            _standardize_test_scores(
                {view: pad_modes(arrays[VARIATES, view][index], mode_count) for view in data.names},
                full_scores,
                is_test,
            )
            for index, is_test in enumerate(masks)
        ]

    is_wide = data.shape[1] > len(data)  # each task then holds copies of the data
    batch_size, n_jobs = (source.streaming_batch_size, 1) if is_wide else (1, n_jobs)
    batches = run_batches(score_folds, fold_count, batch_size, n_jobs, "Held-out scores")
    order, modes = np.argsort(np.nonzero(test_masks)[1]), build_mode_index(mode_count)
    return {
        view: pd.DataFrame(
            np.vstack([fold[view] for fold in chain(*batches)])[order], data.index, modes
        )
        for view in full_scores
    }


def _standardize_test_scores(
    scores: dict[str, Floats], full_scores: dict[str, Floats], is_test: Masks
) -> dict[str, Floats]:
    """Return the test rows of one fold's `scores`, in training SDs."""
    train_scores, test_scores = {view: x[~is_test] for view, x in scores.items()}, {}
    # One sign for all views, from the training rows, cannot bias a held-out correlation.
    agreement = sum(np.sum(x * full_scores[v][~is_test], axis=0) for v, x in train_scores.items())
    for view, values in train_scores.items():
        variances = values.var(axis=0)
        factors = np.where(agreement < 0, -1, 1) * compute_inverse_sqrt(variances, variances > 0)
        test_scores[view] = scores[view][is_test] * factors
    return test_scores


def _select_fold_source(model: BatchModel, data: Views) -> SampleSource:
    """Return clones, unless another storage scores all subjects and saves more than it costs."""
    template = clone(model).set_params(n_components=model.n_components_)
    is_absorbed = any(get_level_codes(data, view) is not None for view in data.names)
    if is_absorbed or not data.get_complete_confound_mask().all():
        return CloneAdapter(template, data, model)
    if not (model.get_tags().is_spectral and can_reuse_layout(model, data)):
        return CloneAdapter(template, data, model)
    with resample_context():  # `model` has already given the warnings of a fit to all subjects
        return find_shared_source(model, data) or select_source(template, data)
