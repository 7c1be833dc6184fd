"""The result of `compare_groups`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.formatting import format_enumeration
from covary.core.results import build_feature_table, build_mode_index
from covary.data.spatial.spaces import Space
from covary.inference.map_results import MapResult
from covary.nulls.corrections import apply_fallback_procedure
from covary.nulls.distribution import ALPHA


@dataclass(frozen=True, repr=False, eq=False)
class GroupComparisonResult(MapResult):
    """The outcome of `compare_groups`. Modes have the order and signs of the first group's fit."""

    names: tuple[str, str]
    """The two groups. Every difference is the first minus the second."""
    titles: tuple[str, str]
    """Their names for display. A code such as 1 or True is prefixed with the labels' name."""
    p_values: dict[str, Floats]
    """For "strength" and "pattern": one two-sided p per mode, without a correction over modes."""
    correlations: pd.DataFrame
    """`mode, group, n, r_train, r_common, r_holdout, r_holdout_low, r_holdout_high`.

    `r_train` uses the group's weights, and `r_common` the weights of both groups together. Both are
    biased upwards. The limits are a 95% confidence interval of the held-out correlation.
    """
    similarities: Floats
    """By mode, the cosine of the groups' weights, as a mean over the views."""
    weights: dict[str, dict[str, pd.DataFrame]]
    """By group and view, features x modes, with unit norm."""
    cross_loadings: dict[str, dict[str, pd.DataFrame]]
    """Likewise, each feature's correlation with the other view's variate under common weights."""
    feature_statistics: dict[str, pd.DataFrame]
    """By view, features x modes: Fisher's z statistic of the difference in cross-loading."""
    feature_p_values: dict[str, pd.DataFrame]
    """By view, features x modes. They are corrected over all features, views and modes."""
    n_resamples: int
    seed: int
    spaces: dict[str, Space]

    map_name: ClassVar[str] = "mode"

    def get_maps(self, view: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        return self.feature_statistics[view], self.feature_p_values[view]

    def to_frame(self) -> pd.DataFrame:
        """Return by mode each group's held-out r, the similarity of the weights, and the p-values.

        The columns that end in `_corrected` control the family-wise error over the modes.
        """
        held_out = self.correlations["r_holdout"].to_numpy().reshape(-1, 2)
        columns = {"r_holdout_first": held_out[:, 0], "r_holdout_second": held_out[:, 1]}
        columns["similarity"] = self.similarities
        for name, p in self.p_values.items():
            columns |= {f"p_{name}": p, f"p_{name}_corrected": apply_fallback_procedure(p)}
        return pd.DataFrame(columns, build_mode_index(len(held_out))).reset_index()

    @property
    def features(self) -> pd.DataFrame:
        """By view, feature and mode: both groups' weights and cross-loadings, and `z` and `p`."""
        tables = {
            "weight_first": self.weights[self.names[0]],
            "weight_second": self.weights[self.names[1]],
            "cross_loading_first": self.cross_loadings[self.names[0]],
            "cross_loading_second": self.cross_loadings[self.names[1]],
            "z": self.feature_statistics,
            "p": self.feature_p_values,
        }
        features = {view: table.index for view, table in self.feature_p_values.items()}
        return build_feature_table(
            features,
            {v: {name: np.asarray(x[v]) for name, x in tables.items()} for v in features},
        )

    def describe_outcome(self) -> str:
        """Return a sentence, without its period, on the differences that are significant."""
        table, clauses = self.to_frame(), []
        for name in self.p_values:
            modes = table["mode"][table[f"p_{name}_corrected"] < ALPHA].astype(str).tolist()
            if modes:
                clauses.append(
                    f"the {name} of mode{'s' * (len(modes) > 1)} {format_enumeration(modes)}"
                )
        groups = " and ".join(self.titles)
        if not clauses:
            return f"The groups {groups} do not differ significantly in strength or pattern"
        return f"The groups {groups} differ in {' and in '.join(clauses)}"

    def _build_display_table(self) -> pd.DataFrame:
        table = self.to_frame()
        return table if len(table) > 1 else table.loc[:, ~table.columns.str.endswith("_corrected")]

    def _format_title(self) -> str:
        first, second = (
            f"{row.group!r} (n = {row.n:,})" for row in self.correlations.head(2).itertuples()
        )
        return (
            f"Group comparison: {first} against {second}, {self.n_resamples:,} bootstrap samples "
            f"(seed {self.seed})"
        )
