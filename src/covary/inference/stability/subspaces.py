"""Bootstrap intervals for quantities that do not change when tied modes are rotated."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import resample_context
from covary.data.views import Views
from covary.execution.executor import run_resamples
from covary.execution.reducers import Summation
from covary.fitting.engine import FitOptions, Output, SampleSource, fit_batch
from covary.fitting.loadings import transform_fisher
from covary.fitting.mode_arrays import VARIATE_CORRELATION, ModeArrays
from covary.resampling.bootstraps import BootstrapSampler
from covary.samples.draws import DrawBatch

type Subspaces = dict[tuple[int, ...], dict[tuple[str, str], pd.DataFrame]]
"""By mode numbers, then by quantity and view: features x `estimate, low, high`."""

SUBSPACE_QUANTITIES = ("weight", "loading")
MAX_SUBSPACE_RESAMPLES = 200
_OUTPUTS = Output.WEIGHTS | Output.LOADINGS | Output.VARIATE_CORRELATIONS


def compute_norms(arrays: ModeArrays, run: range, quantity: str, view: str) -> Floats:
    """Return (batch, features): each feature's norm in the subspace of the modes in `run`.

    For weights it is the Euclidean norm. For loadings it is the multiple correlation with the
    variates, which may correlate with each other, on Fisher's scale.
    """
    modes = slice(run.start, run.stop)
    values = arrays[quantity, view][..., modes]
    if quantity == "weight":
        return np.linalg.vector_norm(values, axis=-1).astype(float)
    inverse = np.linalg.pinv(arrays[VARIATE_CORRELATION, view][:, modes, modes], hermitian=True)
    return transform_fisher(np.sqrt(np.maximum(np.vecdot(values @ inverse, values), 0)))


def bootstrap_subspaces(
    source: SampleSource,
    data: Views,
    resampling_scheme: BootstrapSampler,
    runs: Sequence[range],
    resample_count: int,
    multiplier: float,
    n_jobs: int | None,
) -> Subspaces:
    """Refit the first resamples, and return intervals for each run of tied mode indices."""
    if not runs:
        return {}
    resample_count = min(resample_count, MAX_SUBSPACE_RESAMPLES)
    run_by_start = {run.start: run for run in runs}

    def fit_norms(draws: DrawBatch) -> dict[tuple[int, str, str], Floats]:
        arrays = fit_batch(source, draws, FitOptions(_OUTPUTS))
        return {
            (start, quantity, view): compute_norms(arrays, run, quantity, view)
            for start, run in run_by_start.items()
            for quantity in SUBSPACE_QUANTITIES
            for view in data.names
        }

    with resample_context():
        estimates = fit_norms(DrawBatch(np.ones((1, len(data)), np.int16)))

    def sum_squared_errors(batch: range) -> tuple[dict[Any, Any], Any]:
        norms = fit_norms(resampling_scheme.draw_samples(batch))
        return {key: np.sum((norms[key] - estimates[key]) ** 2, 0) for key in norms}, len(batch)

    sums, _ = run_resamples(
        sum_squared_errors, Summation(), resample_count, source.batch_size, n_jobs, "Tied modes"
    )
    subspaces: Subspaces = {}
    for (start, quantity, view), (estimate,) in estimates.items():
        run, error = run_by_start[start], np.sqrt(sums[start, quantity, view] / resample_count)
        bounds = _compute_bounds(estimate, error, multiplier, len(run))
        table = pd.DataFrame(bounds, source.get_feature_names()[view])
        tables = subspaces.setdefault(tuple(index + 1 for index in run), {})
        tables[quantity, view] = table if quantity == "weight" else table.apply(np.tanh)
    return subspaces


def _compute_bounds(
    estimate: Floats, error: Floats, multiplier: float, dimension: int
) -> dict[str, Floats]:
    """Approximately invert the noncentral chi distribution of a norm.

    Each direction orthogonal to the true vector adds `error ** 2` to the squared norm. Without
    removing that, the interval of a feature outside the subspace would often exclude 0.
    """
    low_squared = np.maximum(estimate - multiplier * error, 0) ** 2 - (dimension - 1) * error**2
    low = np.sqrt(np.maximum(low_squared, 0))
    return {"estimate": estimate, "low": low, "high": estimate + multiplier * error}
