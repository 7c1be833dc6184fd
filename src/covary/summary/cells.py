"""Each cell's mean brain score, or its correlations with the second view, with intervals."""

from typing import cast

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from covary.backend.arrays import Floats
from covary.core.diagnostics import resample_context
from covary.data.columns.categories import list_level_names
from covary.data.views import Views
from covary.estimators.base import LinearModel
from covary.estimators.designs.base import CellModel
from covary.execution import choose_batch_size, run_batches
from covary.fitting.cells.design import CellDesign
from covary.fitting.cells.moments import CellMoments, CellView, CellWeights
from covary.fitting.cells.solution import impute_cell_means
from covary.fitting.loadings import transform_fisher
from covary.resampling.bootstraps import BootstrapSampler
from covary.samples.draws import Counts

RESAMPLE_COUNT, LEVEL = 1_000, 0.95
MEAN, CORRELATION = "mean", "correlation"
_MAX_BATCH_SIZE = 250


def _read_design(model: LinearModel, data: Views) -> tuple[CellDesign, Views]:
    """Return the design of the fitted rows, and those rows with their `cell_codes`."""
    data = model.arrange_rows(data)[data.get_complete_confound_mask()]
    if model.get_tags().has_cells:
        return cast(CellModel, model).build_design(data), data
    view = data.names[-1]
    data.cell_codes = data.arrays[view].argmax(axis=1)
    return CellDesign(list_level_names(data.columns[view]), data.cell_codes, True, False), data


def _compute_statistics(design: CellDesign, views: list[CellView], counts: Counts) -> Floats:
    """Return (batch, table rows, scores): the means, then the correlations on Fisher's scale."""
    weights, blocks = CellWeights(design, counts), []
    scores = CellMoments(views[0], weights)
    if design.has_means:
        blocks.append(scores.means - scores.means[:, design.sizes > 0].mean(axis=1, keepdims=True))
    if design.has_correlations:
        features = CellMoments(views[1], weights).standardize_rows()
        blocks.append(transform_fisher(scores.correlate_cells(features, counts > 0).matrix))
    return np.concatenate(blocks, axis=1)


def tabulate_cells(
    model: LinearModel, data: Views, scores: dict[str, pd.DataFrame], seed: int
) -> pd.DataFrame:
    """Return `mode, quantity, cell, feature, n`, then an estimate and its limits for each `scores`.

    `scores` holds tables of the first view's scores, rows x modes, by the name of their column.
    They stay fixed while subjects are resampled within their groups.
    """
    is_fitted = data.get_complete_confound_mask()
    design, data = _read_design(model, data)
    values = np.hstack([table.to_numpy()[is_fitted] for table in scores.values()])
    views, second = [CellView(values, design, None)], data.names[-1]
    labels = [(MEAN, name, "") for name in design.names] * design.has_means
    if design.has_correlations:
        with resample_context():
            features = model.fitted_views_[second].transform_features(data)
        features[np.isnan(data.arrays[second])] = np.nan
        views.append(CellView(impute_cell_means(features, design.codes), design, None))
        labels += [(CORRELATION, c, str(x)) for c in design.names for x in data.columns[second]]

    # Each cell's error follows from its own subjects, which may be far fewer than the study's.
    sampler = BootstrapSampler(data, seed)
    estimates = _compute_statistics(design, views, np.ones((1, len(data))))[0]

    def compute_batch(batch: range) -> Floats:
        return _compute_statistics(design, views, sampler.draw_samples(batch).counts)

    batch_size = choose_batch_size(24 * len(data) * (len(labels) + len(values.T)), _MAX_BATCH_SIZE)
    resamples = np.concatenate(run_batches(compute_batch, RESAMPLE_COUNT, batch_size, 1, "Cells"))
    rows = pd.DataFrame(labels, columns=["quantity", "cell", "feature"])
    rows["n"] = design.count_subjects(data.group_codes())[design.names.get_indexer(rows["cell"])]
    is_correlation = (rows["quantity"] == CORRELATION).to_numpy()[:, None]
    dofs = np.maximum(rows["n"].to_numpy()[:, None] - 1 - is_correlation, 1)
    multipliers = stdtrit(dofs, (1 + LEVEL) / 2) * np.sqrt(rows[["n"]].to_numpy() / dofs)
    half_widths = multipliers * resamples.std(axis=0, ddof=1)

    mode_count = next(iter(scores.values())).shape[1]
    table = pd.concat(dict.fromkeys(range(1, mode_count + 1), rows), names=["mode"]).reset_index(0)
    for index, name in enumerate(scores):
        for suffix, sign in (("", 0), ("_low", -1), ("_high", 1)):
            limits = (estimates + sign * half_widths)[:, index * mode_count :][:, :mode_count]
            table[name + suffix] = np.where(is_correlation, np.tanh(limits), limits).ravel("F")
    return table[table["n"] > 0].reset_index(drop=True)
