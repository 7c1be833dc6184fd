"""The threshold above which a marker classifies a scan as a patient's."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning

Threshold = Literal["leave_one_out", "published"]

_PUBLISHED_THRESHOLD_WARNING = (
    "The threshold was set on the derivation scans' own scores, for comparison with published "
    "work only. It does not give the stated specificity in new controls."
)


@dataclass(frozen=True)
class ThresholdRule:
    """How the threshold follows from the scores of the derivation controls."""

    method: Threshold
    specificity: float
    standard_error_margin: float
    """Added to the threshold, in standard errors of the left-out controls' mean."""

    def compute_thresholds(
        self, fitted_scores: Floats, left_out_scores: Floats, groups: NDArray[np.intp] | None = None
    ) -> Floats:
        """Return (...) thresholds from the derivation controls' scores (..., controls).

        A new control has a uniformly distributed rank among m left-out controls, so it exceeds the
        k-th highest with probability k / (m + 1). The controls of each of `groups` have a total
        weight of 1.
        """
        m, false_positive_rate = fitted_scores.shape[-1], 1 - self.specificity
        if self.method == "published":
            return np.sort(fitted_scores)[..., -1 - min(m - 1, int(false_positive_rate * m + 1e-9))]
        weights = np.ones(m) if groups is None else 1 / np.bincount(groups)[groups]
        m, order = round(weights.sum()), np.argsort(-left_out_scores)
        weights_above = np.cumsum(weights[order], axis=-1) - weights[order]
        ranks = np.sum(
            1 + weights_above <= false_positive_rate * (m + 1) + 1e-9, axis=-1, keepdims=True
        )
        indices = np.take_along_axis(order, np.maximum(ranks - 1, 0), axis=-1)
        thresholds = np.take_along_axis(left_out_scores, indices, axis=-1)[..., 0]
        standard_deviations = left_out_scores.std(axis=-1, ddof=1)
        if not ranks.any():
            half_widths = (
                stdtrit(m - 1, self.specificity) * np.sqrt(1 + 1 / m) * standard_deviations
            )
            thresholds = np.maximum(thresholds, left_out_scores.mean(axis=-1) + half_widths)
        return thresholds + self.standard_error_margin * standard_deviations / np.sqrt(m)

    def warn_if_inexact(self, control_count: int) -> None:
        """Warn if the threshold does not give `specificity` for every distribution of scores."""
        required_count = int(np.ceil(1 / (1 - self.specificity) - 1e-9)) - 1
        if self.method == "published":
            emit_warning(_PUBLISHED_THRESHOLD_WARNING)
        elif control_count < required_count:
            emit_warning(
                f"A specificity of {100 * self.specificity:g}% requires {required_count:,} "
                f"controls (each group counts once). With {control_count}, the threshold assumes "
                "that their scores are normally distributed."
            )
