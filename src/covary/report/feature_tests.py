"""The report's cluster tables, and its comparison of the feature test with the univariate test."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from covary import plot
from covary.core.correction_names import CORRECTION_DESCRIPTIONS
from covary.data.columns.descriptions import Variables
from covary.data.spatial.clusters import format_cluster_regions
from covary.nulls.distribution import ALPHA
from covary.plot.maps import get_map_figure_size
from covary.plot.style import format_label
from covary.report.figures import render_svg, use_report_style
from covary.summary.results import AnalysisSummary

_MAX_CLUSTER_COUNT, _MAX_PAIR_COUNT, _MAX_MAP_COUNT = 8, 10, 4


def _summarize_clusters(table: pd.DataFrame, variables: Variables) -> dict[str, Any]:
    """Return the rows of one map's largest clusters with display names, and the cluster count."""
    rows = table[table["cluster"] <= _MAX_CLUSTER_COUNT].dropna(axis=1, how="all")
    for name in rows.columns.intersection(["feature", "region"]):
        rows[name] = rows[name].map(variables.get_name, na_action="ignore")
    rows = format_cluster_regions(rows, variables.get_name)
    return {"rows": rows.to_dict("records"), "count": int(table["cluster"].max())}


def _compare_view(analysis: AnalysisSummary, view: str) -> dict[str, Any]:
    """Return the numbers of features of `view` that each test declares significant."""
    assert analysis.univariate is not None
    p_values = analysis.univariate.get_maps(view)[1].to_numpy()
    is_univariate = (p_values < ALPHA).any(axis=1)
    is_multivariate = np.zeros(len(p_values), bool)
    if analysis.feature_test is not None:
        is_multivariate = (analysis.feature_test.p_values[view].to_numpy() < ALPHA).any(axis=1)
    masks = {
        "tested": ~np.isnan(p_values).all(axis=1),
        "both": is_univariate & is_multivariate,
        "multivariate": is_multivariate & ~is_univariate,
        "univariate": is_univariate & ~is_multivariate,
    }
    return {"view": view, **{name: int(mask.sum()) for name, mask in masks.items()}}


def _list_plotted_maps(analysis: AnalysisSummary) -> list[tuple[str, Any]]:
    """Return the view and the variable of the univariate maps with most significant features."""
    if (result := analysis.univariate) is None:
        return []
    return [
        (view, variable)
        for view in result.spaces
        for variable, count in result.count_significant(view).nlargest(_MAX_MAP_COUNT).items()
        if count
    ]


def draw_univariate_maps(analysis: AnalysisSummary) -> dict[str, bytes]:
    """Return the SVG figures of the thresholded t maps, by file stem."""
    figures = {}
    for number, (view, variable) in enumerate(_list_plotted_maps(analysis), 1):
        assert analysis.univariate is not None
        values, space = (
            analysis.univariate.threshold_maps(view)[variable],
            analysis.data.spaces[view],
        )
        names = (format_label(n, 24) for n in analysis.data.variables.get_names([view, variable]))
        title = "{}: t for {}, where significant".format(*names)
        with use_report_style():
            figures[f"map_univariate_{number}"] = render_svg(
                partial(plot.feature_map, values, space, title=title), *get_map_figure_size(space)
            )
    return figures


def summarize_feature_tests(analysis: AnalysisSummary) -> dict[str, Any]:
    """Return the template variables of the cluster tables and of the univariate section."""
    values: dict[str, Any] = {"corrections": CORRECTION_DESCRIPTIONS, "univariate": None}
    table, variables = analysis.cluster_records, analysis.data.variables
    values["mode_clusters"] = {
        key: _summarize_clusters(rows, variables)
        for key, rows in (() if table is None else table.groupby(["view", "mode"]))
    }
    if (result := analysis.univariate) is None or not result.p_values.count().sum():
        return values
    table = analysis.univariate_cluster_records
    values["univariate"] = {
        "significant_count": int((result.p_values < ALPHA).to_numpy().sum()),
        "pair_count": int(result.p_values.count().sum()),
        "largest_r": result.correlations.abs().max(axis=None),
        "views": [_compare_view(analysis, view) for view in result.views],
        "pairs": result.find_strongest_pairs(_MAX_PAIR_COUNT)
        .query("p < @ALPHA")
        .to_dict("records"),
        "maps": [
            {
                "variable": variable,
                "clusters": None
                if table is None
                else _summarize_clusters(table[table["variable"].isin([variable])], variables),
            }
            for _, variable in _list_plotted_maps(analysis)
        ],
    }
    return values
