"""The group comparison and the outcome test of an analysis, and their tables and maps."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from covary.core.diagnostics import collect_warnings
from covary.core.errors import InputError
from covary.core.scheme_names import Scheme
from covary.data.time_series import as_series
from covary.data.views import Views
from covary.estimators.base import LinearModel
from covary.fitting.wrappers import clone_with_modes
from covary.inference.subgroups.comparison import compare_groups
from covary.inference.subgroups.outcome_tables import Outcomes
from covary.inference.subgroups.outcomes import relate_scores_to_outcomes, validate_outcomes
from covary.inference.subgroups.samples import build_group_samples
from covary.io.images.writing import serialize_maps
from covary.resampling.surrogates import SURROGATE_SCHEMES
from covary.summary.results import AnalysisSummary


@dataclass(frozen=True)
class SubgroupPlan:
    """The validated inputs of the two tests, which run once the significant modes are known."""

    model: LinearModel
    data: Views
    compares_groups: bool
    outcomes: Outcomes | None

    @classmethod
    def from_inputs(
        cls,
        model: LinearModel,
        data: Views,
        compares_groups: bool,
        outcomes: Any,
        scheme: Scheme = "auto",
    ) -> Self:
        """Raise InputError if a requested test cannot run, before any resampling."""
        if compares_groups is False and outcomes is None:
            return cls(model, data, False, None)
        if not isinstance(compares_groups, bool):
            raise InputError(
                f"compare_groups must be True or False, not {compares_groups!r}. The groups are "
                "read from the labels of the data."
            )
        if scheme != "auto":  # it declares whether the rows are independent
            data = as_series(data) if scheme in SURROGATE_SCHEMES else copy(data)
            data.is_row_order_checked = True
        if compares_groups:
            with collect_warnings():  # the comparison gives them again
                build_group_samples(model, data, mode_count=1)
        encoded = None if outcomes is None else validate_outcomes(model, data, outcomes)
        return cls(model, data, compares_groups, encoded)

    def run_tests(
        self,
        analysis: AnalysisSummary,
        bootstrap_count: int | None,
        flip_count: int,
        n_jobs: int | None,
    ) -> dict[str, Any]:
        """Return the fields of `analysis` for the tests of its significant modes, or of mode 1."""
        mode_count, results = max(1, analysis.n_significant), dict[str, Any]()
        if self.compares_groups:
            results["group_comparison"] = compare_groups(
                clone_with_modes(self.model, mode_count),
                self.data,
                n_resamples=bootstrap_count or None,
                random_state=analysis.seed,
                n_jobs=n_jobs,
            )
        if self.outcomes is not None:
            scores = {view: table.iloc[:, :mode_count] for view, table in analysis.held_out.items()}
            results["outcomes"] = relate_scores_to_outcomes(
                self.model, self.data, scores, self.outcomes, flip_count, analysis.seed, n_jobs
            )
        return results


def build_subgroup_tables(
    analysis: AnalysisSummary, listed_views: list[str]
) -> dict[str, pd.DataFrame]:
    """Return the tables by file stem. Only `listed_views` have a row for each feature."""
    tables = {} if analysis.outcomes is None else {"outcomes": analysis.outcomes.to_frame()}
    if (result := analysis.group_comparison) is not None:
        names = {"first": result.names[0], "second": result.names[1]}
        features = result.features
        tables["groups"] = result.to_frame().assign(**names)
        tables["group_correlations"] = result.correlations
        tables["group_features"] = features[features["view"].isin(listed_views)]
    return tables


def encode_group_maps(analysis: AnalysisSummary, view_stems: dict[str, str]) -> dict[str, bytes]:
    """Return the map files of the differences in cross-loading between the groups."""
    files = dict[str, bytes]()
    if (result := analysis.group_comparison) is None:
        return files
    for view, space in result.spaces.items():
        z, p = result.get_maps(view)
        for mode in z.columns:
            maps = {"z": z[mode], "p": p[mode]}
            files |= serialize_maps(f"{view_stems[view]}_groups_mode{mode}", maps, space)
    return files
