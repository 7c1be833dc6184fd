"""Design matrices from BIDS events and confounds."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import collect_warnings, emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.validation import import_optional
from covary.data.columns.missing_codes import check_table_codes
from covary.fmri.timing import get_repetition_time, measure_jitter
from covary.io.columns.numbers import COMMA_NUMBER, parse_number
from covary.io.columns.selection import select_names
from covary.io.files import is_path
from covary.io.subjects.summary_rows import find_summary_rows
from covary.io.tables.raw_table import is_missing_marker
from covary.io.tables.reader import read_raw_columns, read_table

HRF_MODELS = tuple(
    f"{shape}{suffix}"
    for shape in ("glover", "spm")
    for suffix in ("", " + derivative", " + derivative + dispersion")
)
_EVENT_COLUMNS, _INTERCEPT_NAME = ("onset", "duration", "trial_type", "modulation"), "constant"
_INDEX_COLUMN_PATTERN = re.compile(r"Unnamed: 0|index|(frame_)?times?", re.IGNORECASE)
_FINE_INTERVAL = 0.25
"""In seconds: the resolution of the design from which irregularly timed volumes are sampled."""
_NUISANCE_COLUMN_PATTERN = re.compile(r"constant|intercept|drift_\d+|(trans|rot)_[xyz].*|reg\d+")
_MAX_ZERO_DISTANCE = 4
"""In SDs from a confound's mean: the limit for replacing a missing first value with 0."""


def _normalize_name(name: str) -> str:
    """Return BIDS's spelling of an events column, such as `Trial Type`, and other names as is."""
    bids_name = re.sub(r"[ -]", "_", name.lower())
    return bids_name if bids_name in _EVENT_COLUMNS else name


def _has_decimal_commas(cells: pd.Series) -> bool:
    """Return whether `cells` use decimal commas. Times and motion have no thousands marks."""
    if not cells.str.contains(",", regex=False).any():
        return False
    return all(
        is_missing_marker(c) or c.lstrip("+-").isdecimal() or COMMA_NUMBER.fullmatch(c)
        for c in cells
    )


def read_design_table(source: Any, role: str) -> pd.DataFrame:
    """Return a file, a data frame or an array as a table. `role` names it in errors."""
    if is_path(source):
        # Discard warnings about unused columns. The other columns are validated later.
        with collect_warnings():
            table = read_table(source, id=False, decimal=".")
            for name, cells in read_raw_columns(source, list(table)).items():
                if _normalize_name(name) == "trial_type":
                    table[name] = cells.mask(cells.str.lower().isin(["", "n/a"]))
                elif _has_decimal_commas(cells):
                    table[name] = np.array([parse_number(cell, ",", True) for cell in cells], float)
        return table
    try:
        return pd.DataFrame(source).rename(columns=str).reset_index(drop=True)
    except (ValueError, TypeError):
        raise InputError(f"Expected {role} as a table or a file, not {source!r:.60}.") from None


def is_events_table(table: pd.DataFrame) -> bool:
    """Return whether `table` lists BIDS events rather than a design matrix."""
    return "onset" in table.columns.str.lower()


def _convert_to_numbers(
    table: pd.DataFrame, role: str, optional_columns: tuple[str, ...] = ()
) -> pd.DataFrame:
    if table.columns.has_duplicates:
        raise InputError(
            f"Column {format_list(table.columns[table.columns.duplicated()])} of {role} repeats."
        )
    table = table.apply(
        lambda values: values.dt.total_seconds() if values.dtype.kind == "m" else values
    )
    numbers = table.apply(pd.to_numeric, errors="coerce").astype(float)
    is_omitted = table.isna().to_numpy() & table.columns.isin(optional_columns)
    for row, column in np.argwhere(~np.isfinite(numbers.to_numpy()) & ~is_omitted)[:1]:
        cell = table.iloc[row, column]
        raise InputError(
            f"Column {table.columns[column]!r} of {role} needs numbers, but has "
            f"{'nothing' if pd.isna(cell) else repr(str(cell))} in row {table.index[row] + 1}."
        )
    return numbers


def _drop_summary_event(events: pd.DataFrame) -> pd.DataFrame:
    """Drop a last row such as "Total" if its onset is the sum or the mean of the other onsets."""
    label, onsets = events["trial_type"].iloc[-1], events["onset"].to_numpy()
    is_summary = (
        len(events) > 3
        and label not in events["trial_type"].iloc[:-1].tolist()
        and find_summary_rows(["event", label])
        and np.isclose(onsets[-1], [onsets[:-1].sum(), onsets[:-1].mean()], rtol=1e-3).any()
    )
    if not is_summary:
        return events
    emit_warning(f"Left out the row {label!r}, which summarises the other events.")
    return events.iloc[:-1]


def _validate_events(table: pd.DataFrame, run_duration: float, t_r: float) -> pd.DataFrame:
    """Return the events that start within the run, with numeric times and normalised types."""
    table = table.rename(columns=_normalize_name)
    if "duration" not in table:
        raise InputError(
            f"The events have no column 'duration', only {format_list(table.columns)}."
        )
    if "trial_type" not in table:
        for name in (
            n for n, column in table.items() if column.dtype.kind == "O" and column.nunique() > 1
        ):
            if name not in _EVENT_COLUMNS:
                raise InputError(
                    f"The events have no column 'trial_type'. If it is {name!r}, rename that; if "
                    "all are one condition, add it."
                )
    trial_types = table["trial_type"] if "trial_type" in table else pd.Series("task", table.index)
    if trial_types.isna().any():
        emit_warning("Events without a trial_type were left out.")
    table = table.loc[
        trial_types.notna(), [c for c in table if c in _EVENT_COLUMNS and c != "trial_type"]
    ]
    table = _convert_to_numbers(table, "the events", optional_columns=("onset", "duration"))
    if missing_count := table["onset"].isna().sum():
        emit_warning(f"Left out {format_count(missing_count, 'event')} without an onset.")
    events = table.dropna(subset="onset")
    if missing_count := events["duration"].isna().sum():
        emit_warning(
            f"Modelled {format_count(missing_count, 'event')} without a duration as impulses."
        )
    events = events.fillna({"duration": 0.0})
    events["trial_type"] = trial_types[events.index].map(
        lambda value: f"{value:.15g}" if isinstance(value, float) else " ".join(str(value).split())
    )
    if not len(events):
        raise InputError("No event has both an onset and a trial_type.")
    events["trial_type"] = events["trial_type"].str.normalize("NFC")
    events = _drop_summary_event(events)
    if (min_duration := events["duration"].min()) < 0:
        raise InputError(
            f"An event has the duration {min_duration:g}, but durations cannot be negative."
        )
    if (max_duration := events["duration"].max()) > 1.5 * run_duration:
        raise InputError(
            f"An event lasts {max_duration:g} s, but the run lasts {run_duration:g} s. "
            "Are durations in seconds?"
        )
    if (is_after_end := events["onset"] >= run_duration).any():
        message = (
            f"{format_count(is_after_end.sum(), 'event')} of {len(events)}, up to "
            f"{events['onset'].max():g} s, would start after the run's end at {run_duration:g} s"
        )
        if is_after_end.mean() > 0.1:
            raise InputError(
                f"{message}. Are onsets in seconds, and is the repetition time {t_r:g} s?"
            )
        emit_warning(f"{message}, and were left out.")
    spellings = events["trial_type"].drop_duplicates()
    keys = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if (is_repeated := keys.duplicated(keep=False)).any():
        raise InputError(
            f"The trial types {format_list(spellings[is_repeated])} differ only in letter case, "
            "letter width or a final period. Spell each condition in one way."
        )
    return events[~is_after_end]


def build_design_matrix(
    table: pd.DataFrame, frame_times: Floats, hrf_model: str, high_pass: float
) -> pd.DataFrame:
    """Return the condition, cosine drift and constant regressors, sampled at `frame_times`."""
    first_level = import_optional("nilearn.glm.first_level", "images", "To model events")
    t_r = get_repetition_time(frame_times)
    events = _validate_events(table, len(frame_times) * t_r, t_r)
    if reserved_names := [
        c for c in events["trial_type"] if re.fullmatch(r"constant|drift_\d+", c)
    ]:
        raise InputError(
            f"The trial type {reserved_names[0]!r} is the name of a drift term. Rename it."
        )
    if high_pass * t_r >= 0.4:
        raise InputError(
            f"high_pass is in Hz and must be below {0.4 / t_r:.3g} for a repetition time of "
            f"{t_r:g} s, but got {high_pass:g}."
        )
    # nilearn distorts the response unless its frame times are evenly spaced.
    is_regular = measure_jitter(frame_times) < 0.01
    sample_count = len(frame_times) if is_regular else 2 + int(np.ptp(frame_times) / _FINE_INTERVAL)
    sample_times = np.linspace(frame_times[0], frame_times[-1], sample_count)
    with warnings.catch_warnings(action="ignore"):  # nilearn warns of zero durations, among others
        design = first_level.make_first_level_design_matrix(
            frame_times if is_regular else sample_times,
            events,
            hrf_model=hrf_model,
            drift_model="cosine" if high_pass else None,
            high_pass=high_pass,
            min_onset=min(-24, max(-120, events["onset"].min() - frame_times[0])),
            oversampling=50 if is_regular else 10,
        )
    if is_regular:
        return design
    columns = {name: np.interp(frame_times, sample_times, design[name]) for name in design}
    return pd.DataFrame(columns, frame_times)


def _drop_text_columns(
    table: pd.DataFrame, role: str, must_be_constant: bool = False
) -> pd.DataFrame:
    """Return `table` without its annotations: the columns that have text and no number."""
    is_text = np.array(
        [
            column.dtype.kind == "O"
            and column.notna().any()
            and not (must_be_constant and column.nunique(dropna=False) > 1)
            and not column.astype(str).str.match(r"\W*\d|(?i:true|false)$").any()
            for _, column in table.items()
        ],
        bool,
    )
    if is_text.all():  # `_convert_to_numbers` reports the first cell
        return table
    if is_text.any():
        emit_warning(f"Ignored the text in column {format_list(table.columns[is_text])} of {role}.")
    return table.loc[:, ~is_text]


def select_confounds(tables: list[pd.DataFrame], columns: Any) -> list[pd.DataFrame]:
    """Return the columns of each table that match the names or patterns in `columns`.

    A run may lack some of them, such as the indicators of outlier volumes.
    """
    if columns is None:
        return [_drop_text_columns(table, "the confounds") for table in tables]
    valid_names = list(dict.fromkeys(name for table in tables for name in table))
    names = select_names(
        [columns] if isinstance(columns, str) else columns, valid_names, "confound"
    )
    return [table[[name for name in names if name in table]] for table in tables]


def _prepare_confounds(table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy()
    # Temporal derivatives are undefined for the first volume. Where 0 would be an outlier, as in a
    # tissue's signal, it would keep the column from being regressed out of the other volumes.
    numbers = table.select_dtypes("number")
    is_far_from_zero = numbers.mean().abs() > _MAX_ZERO_DISTANCE * numbers.std()
    table.iloc[:1] = table.iloc[:1].fillna(numbers.mean()[is_far_from_zero]).fillna(0.0)
    hint = "If it means missing, fill it in or leave the column out. If not, rescale the column."
    check_table_codes(table, "The confounds", hint)
    return table.rename(columns=lambda name: f"confound {name}")


def complete_design(
    design: pd.DataFrame, confounds: pd.DataFrame | None, volume_count: int
) -> tuple[pd.DataFrame, list[str]]:
    """Return `design` with `confounds` and an intercept, and the names of its task columns."""
    if design.shape[1] > 1 and _INDEX_COLUMN_PATTERN.fullmatch(
        design.columns[0]
    ):  # a saved data frame's index
        design = design.iloc[:, 1:]
    # Text that varies may name conditions, so it remains and raises an error below.
    design = _drop_text_columns(design, "the design", must_be_constant=True)
    table_by_role = {"the design": design}
    if confounds is not None and confounds.shape[1]:
        table_by_role["the confounds"] = _prepare_confounds(confounds)
    for role, table in table_by_role.items():
        if len(table) != volume_count:
            raise InputError(
                f"There are {volume_count} volumes, but {len(table)} rows in {role}."
                + " Events need a column 'onset'." * (table is design)
            )
    matrix = pd.concat(
        [_convert_to_numbers(t.reset_index(drop=True), role) for role, t in table_by_role.items()],
        axis=1,
    )
    values = matrix.to_numpy() / (np.abs(matrix.to_numpy()).max(axis=0) + 1e-300)
    if np.abs(values @ np.linalg.lstsq(values, np.ones(volume_count))[0] - 1).max() > 1e-6:
        matrix.insert(
            matrix.shape[1], _INTERCEPT_NAME if _INTERCEPT_NAME not in matrix else "(constant)", 1.0
        )
    return matrix, [
        name
        for name in design
        if not _NUISANCE_COLUMN_PATTERN.fullmatch(name) and np.ptp(design[name]) > 0
    ]
