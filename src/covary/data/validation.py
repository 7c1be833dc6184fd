"""Align and validate the arguments of `Views`, and convert them to numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import suggest_name
from covary.data.alignment.row_ids import get_subjects
from covary.data.alignment.subjects import (
    as_table,
    build_array_columns,
    flatten_features,
    is_indexed,
    match_subjects,
)
from covary.data.columns.categories import encode_one_hot
from covary.data.columns.column_types import as_numbers, convert_confounds
from covary.data.columns.missing_codes import check_missing_codes, check_table_codes
from covary.data.columns.missing_values import CONFOUNDS_TITLE
from covary.data.per_view import broadcast_to_views
from covary.data.spatial.spaces import get_table_space


class InputTables:
    """The input tables in a common subject order, keyed by the titles that error messages use."""

    def __init__(
        self,
        views: Mapping[str, Any],
        confounds: Any,
        metadata: Mapping[str, Any],
        categorical: Any,
        check_codes: bool,
    ) -> None:
        if not isinstance(views, Mapping) or not views or {type(v) for v in views} - {str, np.str_}:
            raise InputError("Give the views by name, as in Views({'brain': X, 'behavior': Y}).")
        self._views, self._check_codes = views, check_codes
        self._titles = {view: f"View {view!r}" for view in views}
        self._confound_titles: dict[str, str] = {}
        raw_tables = {self._titles[view]: flatten_features(table) for view, table in views.items()}
        for view, table in broadcast_to_views("confounds", confounds, list(views)).items():
            if table is not None:
                title = f"confounds[{view!r}]" if isinstance(confounds, Mapping) else "confounds"
                self._confound_titles[view], raw_tables[title] = title, table
        raw_tables |= {name: table for name, table in metadata.items() if table is not None}
        if isinstance(groups := raw_tables.get("groups"), pd.MultiIndex):
            raw_tables["groups"] = pd.Series(get_subjects(groups), groups)
        tables = {title: as_table(table, title) for title, table in raw_tables.items()}
        self._tables, self.index = match_subjects(tables, self._titles.values())
        names = [categorical] if isinstance(categorical, str) else categorical
        self._categorical = [] if names is None else list(names)
        self._check_categorical()
        self.spaces = {
            v: space for v, table in views.items() if (space := get_table_space(table)) is not None
        }

    def _check_categorical(self) -> None:
        if not self._categorical:
            return
        tables = list(filter(is_indexed, (self._tables[title] for title in self._titles.values())))
        tables += [self._tables[title] for title in self._confound_titles.values()]
        valid_names = [name for table in tables for name in pd.DataFrame(table).columns]
        for name in self._categorical:
            if name not in valid_names:
                hint = (
                    suggest_name(name, valid_names) if valid_names else "No confounds were given."
                )
                raise InputError(
                    f"categorical names {name!r}, which is not a confound or feature. {hint}"
                )

    def build_features(self, view: str) -> tuple[NDArray[np.float64], pd.Index]:
        """Return the values of `view`, shaped (subjects, features), and their column names."""
        title = self._titles[view]
        table = encode_one_hot(self._tables[title], self._categorical, title)
        if table.shape[1] == 0:
            raise InputError(f"{title} has no columns.")
        values = as_numbers(table, title)
        if not is_indexed(table):
            return values, build_array_columns(self._views[view], table)
        if self._check_codes and view not in self.spaces:
            check_missing_codes(values, table.columns, title, id_name=table.index.names[0])
        return values, table.columns

    def build_confounds(self) -> dict[str, pd.DataFrame]:
        """Return the confounds by view. Views with equal confounds share one frame."""
        frames: dict[str, pd.DataFrame] = {}
        for title in dict.fromkeys(self._confound_titles.values()):
            if self._tables[title].shape[1]:
                frame = convert_confounds(self._tables[title], self._categorical).set_axis(
                    self.index
                )
                frames[title] = next(filter(frame.equals, frames.values()), frame)
                if self._check_codes:
                    check_table_codes(frame, CONFOUNDS_TITLE)
        return {
            view: frames[title] for view, title in self._confound_titles.items() if title in frames
        }

    def resolve_formulas(self, formula: Any, confounded_views: list[str]) -> dict[str, str]:
        """Return the formulas by view. A single formula applies to every view that has
        confounds.
        """
        views = (
            confounded_views if isinstance(formula, str) and confounded_views else list(self._views)
        )
        formula_by_view = {
            view: text
            for view, text in broadcast_to_views("formula", formula, views).items()
            if text
        }
        for view, terms in formula_by_view.items():
            if not isinstance(terms, str) or view not in confounded_views:
                raise InputError(f"The formula of {view!r} must be a string, and needs confounds.")
        return formula_by_view

    def build_metadata(self, name: str) -> pd.DataFrame | None:
        """Return the table `name`: the groups, strata, labels or reference."""
        if (table := self._tables.get(name)) is None:
            return None
        if name == "groups" and table.shape[1] != 1:
            raise InputError("groups must be one column, with each subject's group.")
        if name == "reference" and self._check_codes and is_indexed(table):
            check_table_codes(table, "The reference")
        return pd.DataFrame(table).set_axis(self.index)
