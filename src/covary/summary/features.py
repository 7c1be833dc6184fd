"""The tables and maps of an analysis that have a value for each feature."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import pad_modes
from covary.core.errors import InputError
from covary.core.results import Result, build_feature_table
from covary.core.validation import validate_choice, validate_count
from covary.data.spatial.clusters import format_cluster_regions
from covary.data.spatial.images import to_image
from covary.data.views import Views
from covary.estimators.base import LinearModel
from covary.fitting.mode_arrays import QUANTITIES
from covary.inference.dropped_features import DROPPED, find_dropped_features
from covary.inference.feature_test import FeatureTestResult
from covary.inference.stability.bootstrap import BootstrapResult
from covary.inference.stability.subspaces import SUBSPACE_QUANTITIES
from covary.inference.univariate import UnivariateResult
from covary.nulls.distribution import ALPHA


class FeatureSummary(Result):
    """The base class of `AnalysisSummary` that combines the results for each feature."""

    model: LinearModel
    data: Views
    noise: NDArray[np.float64]
    bootstrap: BootstrapResult | None
    feature_test: FeatureTestResult | None
    univariate: UnivariateResult | None
    flipped_modes: tuple[int, ...]

    @property
    def modes(self) -> pd.DataFrame:
        """One row per mode, with its `verdict`."""
        raise NotImplementedError

    @property
    def n_detailed(self) -> int:
        """The number of modes that have a noise level and stability checks."""
        return self.noise.shape[1]

    def _apply_signs(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table`, which has a column for each mode, with `flipped_modes` negated."""
        if not self.flipped_modes:
            return table
        return table * np.where(table.columns.isin(self.flipped_modes), -1, 1) + 0.0

    def get_pattern(self, view: str, quantity: str) -> pd.DataFrame:
        """Return a view's "weight", "loading" or "cross_loading" table, features x modes."""
        validate_choice("view", view, self.data.names)
        return self._apply_signs(getattr(self.model, f"{quantity}s_")[view])

    def get_feature_names(self, view: str) -> pd.Index:
        """Return the rows of a view's weights, which a design may have for each cell."""
        has_cells = self.model.get_tags().has_cells
        return self.model.weights_[view].index if has_cells else self.data.columns[view]

    def find_dropped_features(self, view: str) -> NDArray[np.bool_]:
        """Return the mask of a view's features that were filtered out or are constant."""
        return find_dropped_features(self.model, view)

    @property
    def features(self) -> pd.DataFrame:
        """One row per view, feature and mode. Interpret only those of significant modes.

        A feature that was not analysed has the verdict "dropped", a weight of 0 and no other value.
        """
        return self.features_of(self.data.names)

    def features_of(self, views: Sequence[str]) -> pd.DataFrame:
        """Return the rows of `features` that belong to `views`."""
        mode_count, values = self.model.n_components_, {}
        pad_with_nan = partial(pad_modes, mode_count=mode_count, fill_value=np.nan)
        names = {view: self.get_feature_names(view) for view in self.data.names}
        for view, features in ((view, names[view]) for view in views):
            view_values = {q: self.get_pattern(view, q).to_numpy() for q in QUANTITIES}
            if self.model.get_tags().is_nonlinear:
                view_values["nonlinear_loading"] = self.curved(view).to_numpy()
            if self.feature_test is not None:
                view_values["p"] = pad_with_nan(self.feature_test.p_values[view].to_numpy())
            else:
                view_values["p"] = pad_with_nan(np.empty((len(features), 0)))
            for quantity in QUANTITIES if self.bootstrap else ():
                for name, array in self.intervals(view, quantity).items():
                    view_values[f"{quantity}_{name}"] = pad_with_nan(array)
            by_mode = [self.get_subspace_values(view, mode) for mode in range(1, mode_count + 1)]
            for name in max(by_mode, key=len):
                missing = np.full(len(features), np.nan)
                view_values[name] = np.column_stack(
                    [columns.get(name, missing) for columns in by_mode]
                )
            if self.bootstrap and self.bootstrap.selected:
                view_values["selected"] = pad_with_nan(self.bootstrap.selected[view].to_numpy())
            values[view] = view_values
        table = build_feature_table(names, values)
        is_dropped = np.concatenate(
            [np.tile(self.find_dropped_features(v), mode_count) for v in views]
        )
        table.loc[is_dropped, table.columns.drop(["view", "feature", "mode", "weight"])] = np.nan
        verdicts = np.where(
            is_dropped, DROPPED, self.modes["verdict"].to_numpy()[table["mode"] - 1]
        )
        table.insert(table.columns.get_loc("p"), "verdict", verdicts)
        return table

    def get_tied_modes(self, mode: int) -> tuple[int, ...]:
        """Return the modes that share a bootstrap subspace with `mode`, including it, or ()."""
        return self.bootstrap.get_tied_modes(mode) if self.bootstrap else ()

    def get_subspace_values(self, view: str, mode: int) -> dict[str, pd.Series]:
        """Return a tied mode's `subspace_weight` and `subspace_loading`, with `_low` and
        `_high`.
        """
        if self.bootstrap is None or not (modes := self.get_tied_modes(mode)):
            return {}
        return {
            f"subspace_{quantity}_{name}".removesuffix("_estimate"): column
            for quantity in SUBSPACE_QUANTITIES
            for name, column in self.bootstrap.subspaces[modes][quantity, view].items()
        }

    def curved(self, view: str) -> pd.DataFrame:
        """Return a view's `nonlinear_loadings_`, which only a nonlinear model has."""
        validate_choice("view", view, self.data.names)
        if not (loadings := getattr(self.model, "nonlinear_loadings_", None)):
            raise InputError("Nonlinear loadings require a kernel or a deep model.")
        return loadings[view]

    def map_values(self, view: str, mode: int = 1) -> dict[str, pd.Series]:
        """Return the values of `maps`, each as a series indexed by feature."""
        validate_choice("view", view, self.data.names)
        validate_count("mode", mode, maximum=self.model.n_components_)
        values = {q: self.get_pattern(view, q)[mode] for q in QUANTITIES}
        values |= (
            {"nonlinear_loading": self.curved(view)[mode]}
            if self.model.get_tags().is_nonlinear
            else {}
        )
        if self.bootstrap is not None and mode <= self.n_detailed:
            values |= {
                f"{q}_ratio": self._apply_signs(self.bootstrap.ratios(view, q))[mode]
                for q in QUANTITIES
            }
            values |= (
                {"selected": selected[view][mode]} if (selected := self.bootstrap.selected) else {}
            )
            values |= self.get_subspace_values(view, mode)
        if self.feature_test is not None and mode in (p := self.feature_test.p_values[view]):
            p_values = p[mode].fillna(1.0)  # a dropped feature is drawn as those outside the mask
            values |= {"p": p_values, "logp": 0 - np.log10(p_values)}
            z = self._apply_signs(self.feature_test.statistics[view])[mode]
            values |= {"z": z, "z_thresholded": z.where(p_values < ALPHA, 0.0)}
        return values

    def maps(self, view: str, mode: int = 1) -> dict[str, Any]:
        """Return a mode's weights, loadings, bootstrap ratios and p-values as images."""
        return {
            name: to_image(values.rename(name), self.data, view, fill=float(name == "p"))
            for name, values in self.map_values(view, mode).items()
        }

    @cached_property
    def cluster_records(self) -> pd.DataFrame | None:
        """`clusters`, with `regions` as pairs of a name and a fraction."""
        table = None if self.feature_test is None else self.feature_test.collect_cluster_records()
        if table is not None:
            table.loc[table["mode"].isin(self.flipped_modes), "statistic"] *= -1
        return table

    @cached_property
    def univariate_cluster_records(self) -> pd.DataFrame | None:
        """The same records for the univariate test."""
        return None if self.univariate is None else self.univariate.collect_cluster_records()

    @cached_property
    def clusters(self) -> pd.DataFrame | None:
        """The clusters and peaks of the feature test, or None if it has no view with adjacency."""
        table = self.cluster_records
        return None if table is None else format_cluster_regions(table)

    @cached_property
    def univariate_clusters(self) -> pd.DataFrame | None:
        """The same table for the univariate test."""
        table = self.univariate_cluster_records
        return None if table is None else format_cluster_regions(table)

    def intervals(self, view: str, quantity: str) -> dict[str, NDArray[np.float64]]:
        """Return the bootstrap's `low`, `high`, `se` and `ratio`, each features x first modes."""
        if self.bootstrap is None:
            return {}
        tables = self.bootstrap.intervals[quantity, view]
        low, high, ratio = (
            self._apply_signs(tables[name]).to_numpy() for name in ("low", "high", "ratio")
        )
        low, high = np.minimum(low, high), np.maximum(low, high)
        return {"low": low, "high": high, "se": tables["se"].to_numpy(), "ratio": ratio}
