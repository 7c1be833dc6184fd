"""Join the columns that a study selects by subject."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import take

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list, suggest_name
from covary.data.columns.categories import cells, get_source_column
from covary.data.columns.column_types import is_site_name
from covary.data.columns.labels import find_name_indices
from covary.data.spatial.spaces import Space
from covary.io.columns.type_inference import ColumnParser
from covary.io.subjects.exclusions import ExclusionReason
from covary.io.subjects.joins import join_tables
from covary.io.subjects.subject_index import Role, SubjectIndex
from covary.study.data_sections import Condition, Confounds, Outcomes, Subset, View
from covary.study.loading.column_selection import (
    Column,
    ColumnSelector,
    TableSelection,
    check_id_patterns,
)
from covary.study.loading.positions import check_row_order, find_repeated_subjects
from covary.study.loading.row_selection import build_subject_index, evaluate_condition
from covary.study.loading.scans import ScanSource
from covary.study.schema import Sensitivity, Study


@dataclass(frozen=True)
class InputRequirements:
    """The inputs that a fitted model requires from a new cohort."""

    features: Mapping[str, pd.Index]
    """By view. Other columns are not read, so that their missing values exclude no subject."""
    categorical: pd.Index
    allows_missing: bool = False
    spaces: Mapping[str, Space | None] = field(default_factory=dict)
    design_view: str | None = None
    """The view whose columns are the factors of a design."""
    has_label_cells: bool = False
    """Whether the columns of [labels] are the factors of a design."""


class JoinedColumns:
    """The selected columns, in the order of the joined subjects."""

    def __init__(
        self,
        main_study: Study,
        sensitivity: Sensitivity | None,
        requirements: InputRequirements | None,
        use_cohort_labels: bool,
    ) -> None:
        selector, input_settings = ColumnSelector(main_study), main_study.input
        study = main_study.apply_sensitivity(sensitivity) if sensitivity else main_study
        self.selector = selector
        self.interpreter = ColumnParser(
            input_settings.missing, input_settings.replace, input_settings.decimal
        )
        self._confounds = {
            name: [(s, selector.select_columns(s)) for s in (study.confounds, view.confounds) if s]
            for name, view in study.views.items()
        }
        self.metadata_columns = {
            name: selector.select_columns(source)
            for name, source in (
                ("groups", study.groups),
                ("strata", study.strata),
                ("labels", study.labels or (use_cohort_labels and study.curve.by)),
                ("reference", study.reference),
            )
            if source
        }
        metadata = [
            c for pairs in self._confounds.values() for _, columns in pairs for c in columns
        ]
        metadata += [column for columns in self.metadata_columns.values() for column in columns]
        claimed = selector.find_claimed_columns()
        self.views = {
            n: selector.select_columns(v, claimed)
            for n, v in study.views.items()
            if not v.has_scans
        }
        is_only_input = len(study.views) == 1 and not selector.tables
        self.scans = {
            name: ScanSource(view, input_settings, is_only_input)
            for name, view in study.scan_views.items()
        }
        self._design_view = requirements.design_view if requirements else study.design_view
        self.has_label_cells = bool(study.labels) and (
            requirements.has_label_cells
            if requirements
            else any(model.reads_label_cells for model in study.models)
        )
        self.keeps_missing = study.prepare.missing != "drop"
        self._categorical_features = {
            c
            for name, columns in self.views.items()
            for c in find_categorical_columns(study.views[name], columns)
        }
        self._categorical_features |= set(self.views.get(self._design_view or "", ()))
        for name, expected in requirements.features.items() if requirements else ():
            if name in self.scans or name == self._design_view:
                continue
            self.views[name], categorical = _select_model_features(self.views[name], expected, name)
            self._categorical_features |= categorical
        self._categorical_confounds = requirements.categorical if requirements else pd.Index([])
        selector.check_exclude_patterns()
        for kind, role in (
            ("groups", "groups"),
            ("labels", "labels" if study.labels else "cohorts"),
        ):
            is_crossed = kind == "labels" and self.has_label_cells
            if len(self.metadata_columns.get(kind, ())) > 1 and not is_crossed:
                names = format_list(column.name for column in self.metadata_columns[kind])
                raise InputError(f"The {role} must be one column, but they are {names}. Name one.")

        study_conditions = _list_conditions(main_study.subset, selector)
        self._conditions = study_conditions + _list_conditions(
            sensitivity.subset if sensitivity else None, selector
        )
        metadata += [column for column, _ in self._conditions]
        features = [column for columns in self.views.values() for column in columns]
        origins = list(dict.fromkeys(column.origin for column in features + metadata))
        origins += [source.origin for source in self.scans.values()]
        self._metadata = metadata
        self.load_columns(origins, features, [*metadata, *self._categorical_features])
        check_id_patterns(origins)
        if input_settings.by_position:
            check_row_order(origins)
        roles: dict[TableSelection, Role] = dict.fromkeys(origins, "covariate")
        for section in ("labels", "reference"):
            roles |= {column.origin: "outcome" for column in self.metadata_columns.get(section, ())}
        roles |= {column.origin: "view" for column in features}
        roles |= {source.origin: "view" for source in self.scans.values()}
        # A narrower subset must not change the views' visits, or the rows would get other ids.
        self._indexes = [
            build_subject_index(
                origin,
                self.interpreter,
                study_conditions if role == "view" else self._conditions,
                role,
                input_settings.by_position,
            )
            for origin, role in roles.items()
        ]
        self.joined = joined = join_tables(self._indexes, input_settings.min_overlap)
        self._rows = dict(zip(roles, joined.rows, strict=True))
        self.index = pd.Index(joined.common_ids + joined.other_ids, name="subject")
        self.is_in_all_files = np.arange(len(self.index)) < len(joined.common_ids)
        self._subject_by_id = (
            find_repeated_subjects(origins) if input_settings.by_position else joined.subject_by_id
        )

    def get_first_view_rows(self) -> tuple[SubjectIndex, NDArray[np.intp]]:
        """Return the ids of the first table of a view, and its row for each of `index`, or -1."""
        pairs = zip(self._indexes, self.joined.rows, strict=True)
        return next(pair for pair in pairs if pair[0].role == "view")

    def get_subjects(self) -> pd.DataFrame | None:
        """Return each row's subject if the rows are visits."""
        if not self._subject_by_id:
            return None
        subjects = [self._subject_by_id.get(row_id, row_id) for row_id in self.index]
        return pd.DataFrame({"subject": subjects}, self.index)

    def load_columns(
        self, origins: list[TableSelection], features: list[Column], metadata: list[Column]
    ) -> None:
        """Read `features` as numbers, and `metadata` and the keys of `origins` as text."""
        for table in dict.fromkeys(origin.table for origin in origins):
            table_origins = [origin for origin in origins if origin.table is table]
            text_columns = [column.index for column in metadata if column.table is table]
            text_columns += [
                origin.id_column for origin in table_origins if origin.id_column is not None
            ]
            text_columns += [column for origin in table_origins for column, _ in origin.where]
            text_columns += [column for origin in table_origins for column in origin.visit_columns]
            text_columns += [
                column for origin in table_origins for column in origin.namespace_columns
            ]
            self.interpreter.load_columns(
                table, [c.index for c in features if c.table is table], text_columns
            )

    def describe_files(self) -> Iterator[str]:
        """Yield a description of how each table was read."""
        for index in self._indexes:
            if all(index.table is not source.origin.table for source in self.scans.values()):
                yield _describe_table(index, self.interpreter.get_decimal_mark(index.table))

    def list_variables_by_table(self) -> dict[str, list[str]]:
        """Return the views and other columns of each table, by its name with or without `where`."""
        sources = [(c.origin, view) for view, columns in self.views.items() for c in columns]
        sources += [(source.origin, view) for view, source in self.scans.items()]
        sources += [(column.origin, column.name) for column in self._metadata]
        indexes = dict(zip(self._rows, self._indexes, strict=True))
        variables: dict[str, list[str]] = {}
        for origin, variable in dict.fromkeys(sources):
            for name in (indexes[origin].name, origin.table.name):
                variables.setdefault(name, []).append(variable)
        return {name: list(dict.fromkeys(names)) for name, names in variables.items()}

    def read_scans(
        self, name: str, is_included: NDArray[np.bool_], space: Space | None
    ) -> pd.DataFrame:
        """Read the scans of the view `name` for the subjects in the mask `is_included`."""
        rows = self._rows[self.scans[name].origin]
        return self.scans[name].read_features(
            rows[is_included], self.index[is_included], space, self.keeps_missing
        )

    def iterate_warnings(self) -> Iterator[str]:
        """Yield a message for everything that was skipped or assumed."""
        for table in (index.table for index in self._indexes):
            yield from (f"{table.name}: {message}" for message in table.notes)
        yield from self.joined.notes

    def read_view(self, name: str) -> pd.DataFrame:
        """Return the numeric and categorical columns of the view `name`."""

        def read_column(column: Column) -> Any:
            if column in self._categorical_features:
                return self.read_categories(column)
            return self.interpreter.read_numeric(column.table, column.index)

        table = self.build_frame(self.views[name], read_column)
        return cells(table) if name == self._design_view else table

    def read_outcome(self, section: str) -> pd.DataFrame:
        """Return the columns of [labels] or [reference], as numbers or else as categories."""
        if section == "labels" and self.has_label_cells:
            return cells(self.build_frame(self.metadata_columns[section], self.read_categories))
        return self.build_frame(
            self.metadata_columns[section],
            lambda c: self.interpreter.read_inferred(
                c.table, c.index, allows_categorical_setting=False
            ),
        )

    def read_categories(self, column: Column) -> Any:
        return self.interpreter.read_categorical(column.table, column.index)

    def _align_values(self, column: Column, values: Any, fill_value: Any = None) -> Any:
        rows = self._rows[column.origin]
        if _is_float_array(values) and len(values):  # pandas validates the rows for each column
            return np.where(rows < 0, np.nan, values[rows])
        return take(values, rows, allow_fill=True, fill_value=fill_value)

    def evaluate_conditions(self) -> Iterator[tuple[ExclusionReason, NDArray[np.bool_]]]:
        """Yield each subset condition's exclusion reason, and the mask of subjects that meet it."""
        for column, condition in self._conditions:
            is_met = evaluate_condition(self.interpreter, column.table, column.index, condition)
            reason = ExclusionReason("outside the subset by {}", column.name)
            yield reason, self._align_values(column, is_met, False)

    def get_formula(self, view: str) -> str:
        """Return the formula of the additional confound terms of `view`."""
        return " + ".join(
            section.formula for section, _ in self._confounds[view] if section.formula
        )

    def build_frame(
        self, columns: list[Column], read_column: Callable[[Column], Any]
    ) -> pd.DataFrame:
        """Return `columns` as a data frame. Identical copies, as of eTIV, are included once."""
        values: dict[str, Any] = {}
        column_by_name: dict[str, Column] = {}
        for column in columns:
            aligned = self._align_values(column, read_column(column))
            duplicate = column_by_name.get(column.name.lower())
            if duplicate and _are_equal(aligned, values[duplicate.name], self.is_in_all_files):
                continue
            if duplicate and (column.name in values or duplicate.table is not column.table):
                raise InputError(
                    f"Two different columns are named {column.name!r}, in {duplicate.table.name} "
                    f"and {column.table.name}. Rename one, or exclude them."
                )
            values[column.name], column_by_name[column.name.lower()] = aligned, column
        if values and all(map(_is_float_array, values.values())):  # far faster as one block
            return pd.DataFrame(np.array([*values.values()]).T, self.index, [*values], copy=False)
        return pd.DataFrame(values, self.index)

    def read_confounds(self, view: str) -> pd.DataFrame:
        """Return the confounds that all views share, followed by those specific to `view`."""
        sections = self._confounds[view]
        categorical = {
            c for section, columns in sections for c in find_categorical_columns(section, columns)
        }

        def read_column(column: Column) -> Any:
            if (
                column in categorical
                or find_name_indices(self._categorical_confounds, pd.Index([column.name]))[0] >= 0
            ):
                return self.interpreter.read_categorical(column.table, column.index)
            return self.interpreter.read_inferred(
                column.table, column.index, integers_are_codes=is_site_name(column.name)
            )

        return self.build_frame(
            [column for _, columns in sections for column in columns], read_column
        )


def _select_model_features(
    columns: list[Column], expected: pd.Index, view: str
) -> tuple[list[Column], set[Column]]:
    """Return the `columns` that a model was fitted with, and those that were categorical."""
    if isinstance(expected, pd.RangeIndex):  # unnamed features are matched by position
        return columns, set()
    names = pd.Index([column.name for column in columns]).unique()
    sources = pd.Index([get_source_column(name) or name for name in expected])
    is_indicator = (find_name_indices(names, expected) < 0) & (sources != expected)
    expected = sources.where(is_indicator, expected)
    indices = find_name_indices(names, expected)
    if len(absent := expected[indices < 0]):
        unused = names.delete(indices[indices >= 0])
        raise InputError(
            f"The model's view {view!r} has the columns {format_list(absent)}, which the study "
            "does not take from "
            f"{format_list(dict.fromkeys(column.table.name for column in columns))}."
            + (f" {suggest_name(absent[0], unused)}" if len(unused) else "")
        )
    selected, categorical = set(names[indices]), set(names[indices[is_indicator]])
    return [c for c in columns if c.name in selected], {c for c in columns if c.name in categorical}


def _list_conditions(
    subset: Subset | None, selector: ColumnSelector
) -> list[tuple[Column, Condition]]:
    if subset is None:
        return []
    return [
        (column, condition)
        for name, condition in subset.where.items()
        for column in selector.select_columns(subset.build_source(name))
    ]


def _describe_table(index: SubjectIndex, decimal_mark: str) -> str:
    table, all_rows = index.table, format_count(len(index.ids), "row")
    rows = all_rows if len(index.rows) == len(index.ids) else f"{len(index.rows):,} of {all_rows}"
    ids = "rows by position"
    if index.id_name is not None:
        example = format_list(filter(None, (index.ids[row] for row in index.rows[-1:])))
        id_column = repr(index.id_name) if index.id_name else "the first column"
        ids = f"ids such as {example} in {id_column}"
    if index.visit_names:
        ids += f"; visits in {format_list(index.visit_names)}"
    kind = table.format_name + " and decimal commas" * (decimal_mark == ",")
    sentence = f"{index.name}: {kind}; {rows}, {format_count(len(table.header), 'column')}; {ids}."
    return " ".join([sentence, *table.notes])


def _is_float_array(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == np.float64


def _are_equal(a: Any, b: Any, rows: NDArray[np.bool_]) -> bool:
    return pd.Series(a[rows]).equals(pd.Series(b[rows]))


def find_categorical_columns(
    section: Confounds | Outcomes | View, columns: list[Column]
) -> list[Column]:
    by_name = {column.name.lower(): column for column in columns}
    for name in section.categorical:
        if name.lower() not in by_name:
            hint = suggest_name(name, (column.name for column in columns))
            raise InputError(f"categorical names {name!r}, which is not in that section. {hint}")
    return [by_name[name.lower()] for name in section.categorical]
