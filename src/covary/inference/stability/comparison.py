"""Compare two estimators on identical train-test splits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.results import Result, build_mode_index
from covary.core.seeds import RandomState, resolve_seed
from covary.data.views import Views
from covary.execution import resampling_job, run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.arrangement import arrange_data
from covary.fitting.engine import FitOptions, Output, count_degenerate_fits, fit_batch
from covary.fitting.mode_arrays import IS_DEGENERATE, ModeArrays
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.selection import select_source
from covary.fitting.wrappers import check_no_cells
from covary.resampling.splits import SplitSampler
from covary.solvers.mode_matching import compute_congruence, normalize_columns


@dataclass(frozen=True, repr=False, eq=False)
class ComparisonResult(Result):
    """The outcome of `compare`, for the modes that both models have."""

    names: tuple[str, str]
    correlations: tuple[Floats, Floats]
    """Each model's held-out correlations, splits x modes."""
    agreement: dict[str, Floats]
    """By view, splits x modes: the cosine between the two models' loadings.

    A mode's sign is aligned in all views at once, so opposite relations are negative in one view.
    """
    congruence: dict[str, pd.DataFrame]
    """By view, that cosine in the full sample, for every pair: first model's modes x second's."""
    seed: int

    def to_frame(self) -> pd.DataFrame:
        """Return by mode the mean held-out correlations, their comparison, and the agreement.

        `nearest_mode` is the second model's mode whose loadings are most similar to this one's.
        """
        first, second = self.correlations
        columns: dict[str, Any] = {
            "r_holdout_first": first.mean(axis=0),
            "r_holdout_second": second.mean(axis=0),
            "share_first_higher": np.mean(first > second + 1e-9, axis=0),
            **{f"agreement_{view}": v.mean(axis=0) for view, v in self.agreement.items()},
            "nearest_mode": 1 + np.sum(list(self.congruence.values()), axis=0).argmax(axis=1),
        }
        return pd.DataFrame(columns, build_mode_index(first.shape[1])).reset_index()

    def _format_title(self) -> str:
        split_count = len(self.correlations[0])
        return f"{self.names[0]} against {self.names[1]}: {split_count:,} splits (seed {self.seed})"


def _align_cosines[Key](cosines_by_view: dict[Key, Floats]) -> dict[Key, Floats]:
    """Negate the cosines of all views together wherever their sum is negative."""
    signs = np.where(np.sum(list(cosines_by_view.values()), axis=0) < 0, -1, 1)
    return {view: values * signs for view, values in cosines_by_view.items()}


@resampling_job()
def compare(
    first: Any,
    second: Any,
    data: Views,
    *,
    n_resamples: int | None = None,
    test_size: float = 0.2,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> ComparisonResult:
    """Compare two estimators' loadings and held-out correlations, on the splits of `holdout`.

    The splits overlap, so the fraction in which one model is higher is not a test. Selecting the
    better model by it makes that model's held-out correlation optimistic.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(500, (8, 5), [0.7], random_state=0).data
    >>> compare(covary.CCA(1), covary.PLS(1), data, random_state=0).agreement["X"].shape
    (1000, 1)
    """
    seed, models = resolve_seed(random_state), (first, second)
    for model in models:
        check_no_cells(model, "compare")
    terms = [arrange_data(model, data, "flip").terms for model in models]
    data = arrange_data(first, arrange_data(second, data))
    sources = [select_source(m, data.with_terms(t)) for m, t in zip(models, terms, strict=True)]
    splits = SplitSampler(data, test_size, seed)
    mode_count = min(source.mode_count for source in sources)
    full_loadings = [
        {view: full_fit["loading", view][:, :mode_count] for view in data.names}
        for full_fit in (source.get_full_fit_arrays() for source in sources)
    ]

    def compare_splits(batch: range) -> ModeArrays:
        draws = splits.draw_splits(batch)
        options = FitOptions(Output.HELD_OUT | Output.LOADINGS)
        a, b = scores = [fit_batch(source, draws, options) for source in sources]
        arrays = {
            ("held_out", str(i)): s[HELD_OUT_CORRELATION][:, :mode_count]
            for i, s in enumerate(scores)
        }
        keys = [("loading", view) for view in data.names]
        arrays |= _align_cosines(
            {
                key: compute_congruence(a[key][..., :mode_count], b[key][..., :mode_count])
                for key in keys
            }
        )
        return arrays | {IS_DEGENERATE: scores[0][IS_DEGENERATE] | scores[1][IS_DEGENERATE]}

    split_count = min(source.resolve_resample_count(n_resamples) for source in sources)
    batch_size = min(source.batch_size for source in sources)
    arrays = run_resamples(
        compare_splits, Concatenation(), split_count, batch_size, n_jobs, "Comparison", True
    )
    count_degenerate_fits(arrays[IS_DEGENERATE], "splits")
    full_cosines = {
        view: normalize_columns(full_loadings[0][view]).T
        @ normalize_columns(full_loadings[1][view])
        for view in data.names
    }
    congruence = {
        view: pd.DataFrame(values, build_mode_index(mode_count), build_mode_index(mode_count))
        for view, values in _align_cosines(full_cosines).items()
    }
    names = [type(model).__name__ for model in models]
    if names[0] == names[1]:
        names = [f"{names[0]} 1", f"{names[1]} 2"]
    return ComparisonResult(
        (names[0], names[1]),
        (arrays["held_out", "0"], arrays["held_out", "1"]),
        {view: arrays["loading", view] for view in data.names},
        congruence,
        seed,
    )
