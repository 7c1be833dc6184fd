"""Markers with their performance, in the derivation study or in a new cohort."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest, norm, pearsonr

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.data.views import Views
from covary.markers.base import Marker
from covary.markers.comparison import MarkerComparison, compute_agreement, compute_error_rates
from covary.markers.pattern import PatternMarker
from covary.markers.roc import RocResult, compute_roc
from covary.markers.univariate import UnivariateMarker


@dataclass(frozen=True)
class MarkerSummary:
    """Both markers, derived in all subjects, and their comparison in split samples."""

    pattern: PatternMarker
    best_feature: UnivariateMarker
    comparison: MarkerComparison
    data: Views

    @property
    def features(self) -> pd.DataFrame:
        """By feature: `pattern`, its bootstrap `z`, and the univariate `t`."""
        columns = (self.pattern.pattern_, self.pattern.z_map_, self.best_feature.t_map_)
        return pd.concat([column for column in columns if column is not None], axis=1)

    @property
    def scores(self) -> pd.DataFrame:
        """By subject: the label, and each marker's fitted and leave-one-out score."""
        columns = {"label": self.comparison.example["label"]}
        for name, marker in (("pattern", self.pattern), ("best_feature", self.best_feature)):
            columns |= {name: marker.scores_, f"{name}_left_out": marker.left_out_scores_}
        return pd.DataFrame(columns).rename_axis("subject").reset_index()

    @property
    def roc_curves(self) -> dict[str, RocResult]:
        """By marker, the curve of the leave-one-out scores. Empty for a continuous label."""
        markers = {"pattern": self.pattern, "best feature": self.best_feature}
        return {name: marker.roc_ for name, marker in markers.items() if marker.roc_}

    def compute_left_out_measures(self) -> dict[str, float]:
        """Return the `agreement` (AUC or r) and error rates of the pattern's leave-one-out
        scores.
        """
        marker = self.pattern
        outcome, scores = self.comparison.outcome, marker.left_out_scores_.to_numpy()[None]
        measures = {
            "agreement": compute_agreement(scores, outcome.values[None], bool(outcome.classes))
        }
        if marker.threshold_ is not None:
            measures |= compute_error_rates(
                scores, outcome.values[None], np.array([marker.threshold_])
            )
        return {name: float(values[0]) for name, values in measures.items()}


@dataclass(frozen=True)
class ScoredCohort:
    """A cohort that a fitted marker was applied to."""

    marker: Marker
    data: Views
    table: pd.DataFrame
    """By subject: the columns of `Marker.tabulate_predictions`, and any `label`."""
    measures: pd.DataFrame
    """`measure, estimate, low, high`, with 95% limits, for those that the labels allow."""
    roc: RocResult | None


def score_cohort(marker: Marker, data: Views) -> ScoredCohort:
    """Score all scans. The measures use the new ones that have a label and a prediction."""
    table = marker.tabulate_predictions(data)
    rows: dict[str, tuple[float, ...]] = {}
    roc = None
    if data.labels is not None:
        table["label"] = marker.conform_labels(data.labels.iloc[:, 0])
        if (is_overlap := marker.find_derivation_rows(data)).any():
            emit_warning(
                f"Excluded {format_count(int(is_overlap.sum()), 'scan')} from the measures "
                f"({format_list(data.index[is_overlap], 3)}), because they or their relatives were "
                "in the derivation sample."
            )
        is_scored = ~is_overlap & table[["label", "predicted"]].notna().all(axis=1).to_numpy()
        scored_table = table[is_scored]
        if marker.threshold_ is not None:
            rows = _compute_class_rates(scored_table, marker)
        else:
            rows = _correlate_within_levels(scored_table)
        if data.has_multirow_groups():  # these limits are for independent scans
            rows = {name: (values[0], np.nan, np.nan) for name, values in rows.items()}
        is_patient = (scored_table["label"] == marker.patients_).to_numpy(bool)
        if min(is_patient.sum(), np.sum(~is_patient)) > 1:
            groups = data.group_codes()[is_scored]
            roc = compute_roc(scored_table["score"].to_numpy(), is_patient, groups, False)
            rows = {"auc": (roc.auc, roc.low, roc.high)} | rows
    measures = [(name, *values) for name, values in rows.items()]
    columns = ["measure", "estimate", "low", "high"]
    return ScoredCohort(marker, data, table, pd.DataFrame(measures, columns=columns), roc)


def _correlate_within_levels(table: pd.DataFrame) -> dict[str, tuple[float, ...]]:
    """Correlate `score` with `label`, with Fisher's interval, after centring each unseen level.

    Otherwise new sites that differ in both their scans and their labels would produce a
    correlation.
    """
    values = table[["score", "label"]].astype(float)
    by_level = values.groupby(np.asarray(table.get("unseen_level", np.zeros(len(table)))))
    residual_dof = len(table) - by_level.ngroups - 2
    if residual_dof < 1 or by_level["label"].nunique().max() < 2:
        return {}
    r = pearsonr(*(values - by_level.transform("mean")).to_numpy().T).statistic
    half_width = np.tanh(norm.ppf(0.975) / np.sqrt(residual_dof)) * np.array([-1, 1])
    return {"r": (r, *((r + half_width) / (1 + r * half_width)))}


def _compute_class_rates(table: pd.DataFrame, marker: Marker) -> dict[str, tuple[float, ...]]:
    rows = {}
    for name, label in (("sensitivity", marker.patients_), ("specificity", marker.controls_)):
        if len(predicted := table["predicted"][table["label"] == label]):
            test = binomtest(int((predicted == label).sum()), len(predicted))
            rows[name] = (test.statistic, *test.proportion_ci())
    return rows


def roc_curve(marker: Marker, X: Any, y: Any = None) -> RocResult:
    """Return the ROC curve of a fitted marker in new scans, and its AUC with a 95% interval.

    Scans of the derivation sample are excluded; their curve is `marker.roc_`.

    Parameters
    ----------
    X, y
        Scans x features and their labels, or a `Views` with both.

    Examples
    --------
    >>> import covary
    >>> rng, patient = np.random.default_rng(0), np.arange(200) % 2
    >>> scans = rng.normal(size=(200, 20)) + 0.4 * patient[:, None]
    >>> marker = covary.PatternMarker().fit(scans[:100], patient[:100])
    >>> roc_curve(marker, scans[100:], patient[100:]).low > 0.7
    True
    """
    if not isinstance(marker, Marker) or getattr(marker, "threshold_", None) is None:
        raise InputError("roc_curve requires a marker that was fitted to two groups.")
    data = X if isinstance(X, Views) else Views({marker.view_: X}, labels=y)
    if (roc := score_cohort(marker, data).roc) is None:
        raise InputError(
            "roc_curve requires at least 2 patients and 2 controls that have a label and a "
            "prediction, and were not in the derivation sample."
        )
    return roc
