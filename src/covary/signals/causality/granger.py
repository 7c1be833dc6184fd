"""Canonical Granger causality: whether one region's past improves the forecast of another."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any, Literal

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.memory import check_memory
from covary.core.results import Result
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.execution import resampling_job, run_resamples
from covary.execution.reducers import ListReducer
from covary.nulls.corrections import compute_step_down_p_values
from covary.nulls.distribution import NullDistribution, check_null_memory
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.signals.causality.forecasts import GrangerRegression, RegionSeries, get_augmented_order
from covary.signals.line_noise import format_line_noise


@dataclass(frozen=True, repr=False, eq=False)
class GrangerResult(Result):
    """The result of `canonical_granger`."""

    pairs: pd.DataFrame
    """`source, target, r, causality, p, p_uncorrected`. `p` is corrected over all these pairs."""
    weights: dict[tuple[str, str], dict[str, pd.Series | pd.DataFrame]]
    """For each (source, target), the "source" and "target" weights on standardised channels."""
    order: int
    n_resamples: int
    seed: int
    line_frequencies: tuple[float, ...]
    """The removed line noise: in Hz, or in cycles per sample if `sfreq` is None."""
    sfreq: float | None
    is_evoked_removed: bool
    """Whether the trials shared a time-locked response, which was removed."""

    def to_frame(self) -> pd.DataFrame:
        return self.pairs

    def _format_title(self) -> str:
        evoked_note = "\nRemoved the evoked response" * self.is_evoked_removed
        return (
            f"Canonical Granger causality of order {self.order}, against {self.n_resamples:,} sign "
            f"flips of the forecast errors (seed {self.seed}){evoked_note}"
        ) + format_line_noise(self.line_frequencies, self.sfreq)


@resampling_job()
def canonical_granger(
    regions: Mapping[str, Any],
    *,
    order: int | Literal["auto"] = "auto",
    conditional: bool = True,
    pca: int | float | None = None,
    form: Literal["partial", "sums"] = "partial",
    remove_line_noise: bool = True,
    n_resamples: int = 999,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> GrangerResult:
    """Test for Granger causality by CCA between each target's present and each source's past.

    The CCA is conditional on the target's past. The null distribution comes from sign flips of the
    forecast errors of the model without the source. It remains valid when the target drives the
    source, and when the regions share bursts of noise.

    Parameters
    ----------
    regions : dict of name -> samples x channels, trials of those, or MNE objects
    order : int or "auto"
        The number of past samples. "auto" selects up to 12, by the AIC of all regions together.
    conditional : bool
        Also regress out the past of all other regions, so that an indirect path through one of them
        is not reported as a direct link.
    pca : int or float
        The number of principal components to retain in each region, or the fraction of variance.
    form : "partial" or "sums"
        What `causality` and `weights` describe. "partial" is Geweke's measure, -Σ ln(1 - r²).
        "sums" is the largest ordinary Granger causality between one weighted sum of each region,
        without conditioning on other regions. The test is the same for both.
    remove_line_noise : bool
        Regress out line noise and other steady sinusoids, which would predict themselves across
        regions. The result lists them in `line_frequencies`.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 500, 3))
    >>> y[1:, 0] += 0.4 * x[:-1, 2]
    >>> result = canonical_granger({"x": x, "y": y}, random_state=0)
    >>> result.pairs.query("p < 0.05")["source"].tolist()
    ['x']
    """
    validate_choice("form", form, ["partial", "sums"])
    if pca is not None and not (isinstance(pca, float) and 0 < pca < 1):
        pca = validate_count("pca, unless it is a fraction between 0 and 1,", pca)
    seed, data = resolve_seed(random_state), RegionSeries(regions, pca, remove_line_noise)
    resample_count = validate_count("n_resamples", n_resamples, maximum=MAX_RESAMPLE_COUNT)
    pairs = list(permutations(data.components, 2))
    check_null_memory(resample_count, 3 * len(pairs))
    order = (
        data.select_order()
        if order == "auto"
        else validate_count('order, unless "auto",', order, maximum=1_000)
    )
    rows = data.get_valid_rows(get_augmented_order(order))
    component_counts = sorted(components.shape[1] for components in data.components.values())
    predictor_count = get_augmented_order(order) * sum(
        component_counts if conditional else component_counts[-2:]
    )
    if len(rows) < 2 * predictor_count + component_counts[-1] + 5:
        raise InputError(
            f"{len(rows):,} samples are too few for {predictor_count:,} lagged predictors. Use "
            "pca, a lower order, or conditional=False."
        )
    check_memory(
        48 * len(rows) * order * data.component_count, "The regions' lagged predictors", "Use pca."
    )
    regression = GrangerRegression(data, order, seed, resample_count)
    jobs = (
        [(a, [b for b in data.components if b != a]) for a in data.components]
        if conditional
        else [(a, [b]) for a, b in pairs]
    )

    def evaluate_source(batch: range) -> tuple[list[Any], Floats]:
        return regression.fit_partial_cca(*jobs[batch.start]), regression.compute_test_statistics(
            *jobs[batch.start]
        )

    fits, tests = zip(
        *run_resamples(evaluate_source, ListReducer(), len(jobs), 1, n_jobs, "Sources"), strict=True
    )
    pair_fits, statistics = [fit for source_fits in fits for fit in source_fits], np.hstack(tests)
    distribution = NullDistribution(
        statistics[0], statistics[1:], regression.sign_flips.log_distinct_count
    )
    table = pd.DataFrame(pairs, columns=["source", "target"])
    table["r"], table["causality"] = [fit[1] for fit in pair_fits], [fit[0] for fit in pair_fits]
    table["p"] = compute_step_down_p_values(distribution)
    table["p_uncorrected"] = distribution.compute_p_values()
    weights: dict[tuple[str, str], dict[str, pd.Series | pd.DataFrame]] = {}
    for pair_index, ((a, b), (_, _, source, target)) in enumerate(
        zip(pairs, pair_fits, strict=True)
    ):
        if form == "sums":
            table.loc[pair_index, "causality"], source, target = regression.fit_weighted_sums(
                a, b, source, target
            )
        else:
            source = pd.DataFrame(source.T, columns=pd.RangeIndex(1, order + 1, name="lag"))
        weights[a, b] = {
            "source": data.channel_weights[a] @ source,
            "target": data.channel_weights[b] @ target,
        }
    frequencies, sfreq = data.line_noise.frequencies, data.line_noise.sfreq
    return GrangerResult(
        table, weights, order, resample_count, seed, frequencies, sfreq, data.is_evoked_removed
    )
