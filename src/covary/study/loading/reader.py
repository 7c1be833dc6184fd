"""Read a study's files into `Views`, and record the excluded subjects."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.data.alignment.visits import GroupOrigin
from covary.data.characteristics import collect_characteristics, resolve_grouping
from covary.data.columns.column_types import find_copied_columns
from covary.data.views import Views
from covary.io.subjects.exclusions import ExclusionReason
from covary.io.subjects.subject_ids import is_id_name, read_displayed_cells
from covary.io.tables.formats import open_table
from covary.resampling.surrogates import SURROGATE_SCHEMES
from covary.study.loading.assembly import InputRequirements, JoinedColumns
from covary.study.loading.coordinates import attach_coordinates
from covary.study.loading.descriptions import read_study_variables
from covary.study.loading.outcomes import attach_characteristics, read_outcomes
from covary.study.loading.visit_levels import relate_study_visits
from covary.study.model_sections import MarkerSettings
from covary.study.schema import Sensitivity, Study


@dataclass(frozen=True)
class StudyData:
    """A study's included subjects, its exclusions, and descriptions of how it was read."""

    data: Views
    excluded_data: Views
    """The excluded subjects, with the values that they have."""
    exclusions: dict[ExclusionReason, list[str]]
    """Subjects by reason. One subject may lack several columns."""
    recoded: list[str]
    file_descriptions: list[str]
    """A sentence on how each file was read."""
    warning_messages: list[str]
    """Messages about what was skipped or assumed in the files."""
    variables_by_table: dict[str, list[str]]
    """For each table that `exclusions` may name, the views and the other columns read from it."""
    outcomes: pd.DataFrame | None = None
    """The columns of [outcomes] for the included subjects."""

    @property
    def excluded(self) -> dict[str, list[str]]:
        """The `exclusions` by the text of each reason."""
        return {reason.text: ids for reason, ids in self.exclusions.items()}

    @property
    def n_excluded(self) -> int:
        """The number of excluded subjects."""
        return len(set().union(*self.exclusions.values()))


def read_study(
    study: Study,
    sensitivity: Sensitivity | None = None,
    requirements: InputRequirements | None = None,
    use_cohort_labels: bool = False,
    view_count: int = 2,
) -> StudyData:
    """Read and join the files, and keep the subjects that have the values needed.

    With `use_cohort_labels`, the column `by` of [curve] becomes the labels of the data.

    A sensitivity analysis keeps the study's features, and can only narrow its subset.
    """
    _check_sections(study, view_count, is_scoring=requirements is not None)
    if use_cohort_labels and study.labels and study.curve.by:
        raise InputError("With [labels], give the curve's cohorts as [[cohort]] sections.")
    reader = JoinedColumns(study, sensitivity, requirements, use_cohort_labels)
    views = {name: reader.read_view(name) for name in reader.views}
    confounds = {name: reader.read_confounds(name) for name in study.views}
    outcome = {
        name: reader.read_outcome(name) for name in ("labels", "reference") if getattr(study, name)
    }
    metadata = {
        name: reader.build_frame(c, reader.read_categories)
        for name, c in reader.metadata_columns.items()
        if name not in outcome
    }
    allows_missing = requirements.allows_missing if requirements else reader.keeps_missing

    excluded, is_included = dict(reader.joined.excluded), reader.is_in_all_files.copy()
    for reason, is_met in reader.evaluate_conditions():
        if (is_included & ~is_met).any():
            excluded.setdefault(reason, []).extend(reader.index[is_included & ~is_met])
        is_included &= is_met
    incomplete_ids: dict[ExclusionReason, list[str]] = {}
    is_eligible = is_included.copy()[:, None]
    required, template = [*views.values(), *confounds.values()], "no value for {}"
    frames = [(frame, template) for frame in required]
    if allows_missing:  # one observed value per view is then sufficient
        frames = [
            (x.notna().any(axis=1).map({True: 1.0}).to_frame(name), "no value for any column of {}")
            for name, x in views.items()
        ]
    outcome_frames = [] if requirements and not reader.has_label_cells else outcome.values()
    frames += [(frame, template) for frame in (*metadata.values(), *outcome_frames)]
    for frame, template in frames:
        missing = frame.isna().to_numpy(dtype=bool) & is_eligible
        is_included &= ~missing.any(axis=1)
        for index in np.flatnonzero(missing.any(axis=0)):
            reason = ExclusionReason(template, str(frame.columns[index]))
            incomplete_ids[reason] = reader.index[missing[:, index]].tolist()
    scans = {}
    for name in reader.scans if is_included.any() else ():
        scans[name] = table = reader.read_scans(
            name, is_included, requirements.spaces.get(name) if requirements else None
        )
        is_missing = np.isnan(table.to_numpy())
        is_incomplete = is_missing.all(axis=1) if allows_missing else is_missing.any(axis=1)
        if is_incomplete.any():
            reason = ExclusionReason("missing (NaN) values in the scan of {}", name)
            incomplete_ids[reason] = table.index[is_incomplete].tolist()
            is_included &= ~reader.index.isin(table.index[is_incomplete])
    excluded |= dict(sorted(incomplete_ids.items(), key=lambda item: -len(item[1])))
    if is_included.sum() < (1 if requirements else 3):
        summary = "; ".join(
            f"{reason.text}: {len(ids)}" for reason, ids in list(excluded.items())[:6]
        )
        raise InputError(
            f"Only {format_count(int(is_included.sum()), 'subject')} with complete data"
            + (
                f" ({summary}). Leave out the columns with the most missing values, or keep such "
                'subjects with missing = "pairwise" under [prepare].'
                if summary
                else "."
            )
        )
    for frame in views.values():  # drop the levels that only excluded subjects have
        for name, column in frame.select_dtypes("category").items():
            frame[name] = column.where(column.isin(column[is_included]))
    formulas = {name: reader.get_formula(name) for name in study.views}
    placeholder = pd.DataFrame(np.nan, reader.index, ["scan"])  # replaced for included subjects
    subjects = None if "groups" in metadata else reader.get_subjects()
    data = Views(
        {name: views.get(name, placeholder) for name in study.views},
        confounds=confounds,
        formula=formulas,
        check_codes=False,
        **{"groups": subjects} | metadata | outcome,
    )
    if subjects is not None:
        data.group_origin = GroupOrigin.IDS
    included = attach_coordinates(data[is_included].with_tables(scans), study, len(data))
    if not (requirements or sensitivity):
        included = attach_characteristics(reader, study, included)
    included.variables = data.variables = read_study_variables(study, reader.selector, included)
    if study.tables.by and not (requirements or sensitivity):  # fail before any resampling
        resolve_grouping(included, collect_characteristics(included), study.tables.by)
    changes = reader.interpreter.rules.describe_changes()
    changes += reader.interpreter.describe_absent_regions()
    for pair in combinations(views, 2):
        _check_no_shared_columns(included, *pair)
    files, remarks = list(reader.describe_files()), list(dict.fromkeys(reader.iterate_warnings()))
    files += reader.joined.notes
    files += [reader.scans[name].describe_scans(table) for name, table in scans.items()]
    excluded_data = data[~is_included].without(scans)
    if setting := study.input.relate_visits:
        included, absent_ids = relate_study_visits(included, setting, reader.get_subjects())
        # The values of excluded visits are not comparable with deviations or changes.
        excluded, excluded_data = excluded | absent_ids, excluded_data[:0]
    outcomes = None
    if study.outcomes and not (requirements or sensitivity):
        outcomes = read_outcomes(reader, study, study.outcomes, included.index)
    sources = reader.list_variables_by_table()
    return StudyData(included, excluded_data, excluded, changes, files, remarks, sources, outcomes)


def check_by_position(study: Study) -> None:
    """Raise InputError unless `by_position` is set: a join by id would sort times as text."""
    if not study.input.by_position:
        raise InputError(
            "Time series are read in the order of their rows, so set by_position = true under "
            "[input], or --by-position."
        )


def _check_sections(study: Study, view_count: int, is_scoring: bool) -> None:
    """Raise InputError if a required section is absent, or a section would be ignored."""
    count, method = len(study.views), study.model.method
    if count > 1 and study.marker != MarkerSettings():
        raise InputError("[marker] is for `covary marker`, which takes one view.")
    is_time_series = any(
        model.estimator_class().get_tags().is_time_series for model in study.models
    )
    if is_time_series or study.inference.scheme in SURROGATE_SCHEMES:
        check_by_position(study)
    if is_scoring:
        return
    if count == 1 and study.input.relate_visits in ("between", "within"):
        raise InputError('With one view, relate_visits must be "change" or a list of two visits.')
    if count != view_count and not (
        2 == view_count < count and study.model.estimator_class.max_view_count is None
    ):
        hint = " With one view and [labels], use `covary marker`." * (count == 1)
        hint += f" The method 'multiset' takes more, unlike {method!r}." * (count > 2)
        raise InputError(f"A study needs two views, but this one has {count}.{hint}")
    if count > 1 and bool(study.labels) != study.uses_labels:
        raise InputError(
            "[labels] goes with the methods 'discriminant', 'supervised_local', 'behavioral_pls' "
            "and 'multiblock_pls', with `discrimination`, with `lasso`, with `compare_groups`, and "
            "with `covary marker`, which takes one view. Each of them needs it, and nothing else "
            "uses it."
        )
    if bool(study.reference) != any(model.method == "reference" for model in study.models):
        raise InputError("[reference] and the method 'reference' each need the other.")


def _check_no_shared_columns(data: Views, first: str, second: str) -> None:
    """Raise InputError if both views have a column, such as the eTIV of FreeSurfer's tables."""
    if any(copies := find_copied_columns(data.arrays[first], data.arrays[second])):
        raise InputError(
            f"The columns {format_list(data.columns[second][copies])} are in both {first!r} and "
            f"{second!r}, which would give a correlation of 1. List `columns` for each view, or "
            "exclude these."
        )


def read_permutations(path: Path, subjects: pd.Index) -> NDArray[np.intp]:
    """Return row orders (permutations, subjects) from a column of ids and one per permutation.

    The ids are in the only column that is named like an id, else in the only one without repeats,
    and else in the first. Another column without any id, such as one of remarks, is skipped.
    """
    table = open_table(path)
    table.load_columns(text_columns=range(len(table.header)))
    cells = (read_displayed_cells(table, index) for index in range(len(table.header)))
    ids = np.column_stack([subjects.get_indexer(column) for column in cells])
    columns = [
        index
        for index, name in enumerate(table.header)
        if index == 0 or is_id_name(name) or (ids[:, index] >= 0).any()
    ]
    named_columns = [index for index in columns if is_id_name(table.header[index])]
    # A spin test repeats regions in nearly every column. A repeat in a few columns is a mistake.
    distinct_columns = [index for index in columns if len(set(ids[:, index])) == len(ids)]
    has_repeats = len(columns) - len(distinct_columns) > max(1, len(columns) / 2)
    candidates = (named_columns, distinct_columns if has_repeats else [], columns[:1])
    id_column = next(indices[0] for indices in candidates if len(indices) == 1)
    invalid_columns = [
        index
        for index in columns
        if not np.array_equal(np.sort(ids[:, index]), np.arange(len(subjects)))
        and (index == id_column or not has_repeats or (ids[:, index] < 0).any())
    ]
    if invalid_columns:
        raise InputError(
            f"{table.name}, column {table.header[invalid_columns[0]]!r}, must hold each of the "
            f"{len(subjects)} included subjects once, and no others. scores.csv of an earlier run "
            "lists them."
        )
    columns.remove(id_column)
    return ids[np.argsort(ids[:, id_column])][:, columns].T
