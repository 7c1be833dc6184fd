"""The tables that only some kinds of model have."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from covary.data.views import Views
from covary.inference.dropped_features import find_dropped_features, mask_rows


def _melt_table(table: pd.DataFrame, value_name: str) -> pd.DataFrame:
    return table.melt(value_name=value_name, ignore_index=False)


def _build_long_table(
    tables: Mapping[Any, pd.DataFrame], keys: list[str], row_name: str, value_name: str
) -> pd.DataFrame:
    """Return a long-format table with one row for each cell of each of `tables`."""
    parts = {
        key: _melt_table(table.set_axis(table.index.to_flat_index().rename(row_name)), value_name)
        for key, table in tables.items()
    }
    return pd.concat(parts, names=keys).reset_index()


def build_model_tables(
    model: Any, data: Views, listed_views: Collection[str]
) -> dict[str, pd.DataFrame]:
    """Return the model-specific tables by file stem. Feature tables cover only `listed_views`."""
    tables, fitted = {}, getattr(model, "best_estimator_", model)

    def build_feature_table(name: str, value: str) -> pd.DataFrame:
        by_view = {
            view: mask_rows(getattr(fitted, name)[view], find_dropped_features(fitted, view))
            for view in listed_views
        }
        return _build_long_table(by_view, ["view"], "feature", value)

    if fitted is not model:
        tables["tuning"] = model.tuning_
    if weights := getattr(fitted, "visit_weights_", None):
        tables["visits"] = _build_long_table(weights, ["view"], "feature", "weight")
    if hasattr(fitted, "active_"):
        tables["factors"] = fitted.factor_table()
        if listed_views and len(fitted.active_):
            standard_deviations = build_feature_table("factor_loadings_sd_", "sd")["sd"]
            tables["factor_loadings"] = build_feature_table("factor_loadings_", "mean").assign(
                sd=standard_deviations
            )
    if axes := getattr(fitted, "axis_weights_", None):
        axis_tables = {
            (v, a): table for v, view_axes in axes.items() for a, table in enumerate(view_axes, 1)
        }
        tables["axis_weights"] = _build_long_table(
            axis_tables, ["view", "axis"], "position", "weight"
        )
    if hasattr(fitted, "filters_"):
        tables["filters"] = _melt_table(fitted.filters_, "weight").reset_index()
        tables["correlogram"] = _melt_table(fitted.correlogram_, "r").reset_index()
    if hasattr(fitted, "ica_maps_"):
        tables["ica_scores"] = _build_long_table(
            fitted.ica_scores(data), ["view"], "subject", "score"
        )
        tables |= {"ica_maps": build_feature_table("ica_maps_", "value")} if listed_views else {}
    return tables
