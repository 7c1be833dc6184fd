"""Encode labels or a reference as the guide columns of a supervised fit."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.diagnostics import skip_in_resample
from covary.core.errors import InputError, prefix_errors
from covary.core.formatting import format_list
from covary.data.columns.column_types import convert_confounds, find_copied_columns
from covary.data.columns.labels import encode_labels
from covary.data.views import Views
from covary.linalg.regression import residualize_and_normalize
from covary.preprocessing.confounds.absorption import center_scores
from covary.preprocessing.confounds.coding import ConfoundCoding
from covary.preprocessing.layout import code_confounds
from covary.samples.basis import build_indicators, build_orthonormal_basis


def encode_label_groups(data: Views, caller_name: str) -> NDArray[np.intp]:
    """Return each subject's group code. Raise InputError if the labels resemble scores or ids."""
    codes = encode_labels(data.labels, caller_name)
    _check_group_count(codes, data)
    return codes


@skip_in_resample
def _check_group_count(codes: NDArray[np.intp], data: Views) -> None:
    if not 2 <= codes.max() + 1 <= len(data) / 3:
        raise InputError(
            f"The labels must be two or more groups, but they have {codes.max() + 1:,} different "
            f"values in {len(data):,} subjects."
        )


def build_label_guide(data: Views, caller_name: str) -> dict[str, Floats]:
    """Return by view an orthonormal basis of the residualised indicators of the labels."""
    codes = encode_label_groups(data, caller_name)
    if data.labels is not None and data.labels.dtypes.iloc[0].kind in "fiub":
        _check_for_copies(data.labels.to_numpy(dtype=float), data, "The column of labels")
    return _build_residual_bases(build_indicators(codes), data, "The labels are")


def build_reference_guide(data: Views, caller_name: str) -> dict[str, Floats]:
    """Return by view an orthonormal basis of the residualised reference. Text is categorical."""
    if data.reference is None or not data.reference.shape[1]:
        raise InputError(
            f"{caller_name} needs a reference: Views(..., reference=...), or a section [reference]."
        )
    table, numbers = data.reference, data.reference.select_dtypes("number")
    values = numbers.to_numpy(dtype=float)
    _check_for_copies(values, data, "The reference")
    if len(numbers.columns) < len(table.columns):
        with prefix_errors("The reference is encoded like confounds"):
            categorical = convert_confounds(table.drop(columns=numbers.columns), ())
            values = np.hstack(
                [values, ConfoundCoding.from_confounds(categorical).encode_confounds(categorical)]
            )
    _check_reference_width(values, table.columns, data)
    return _build_residual_bases(values, data, "The reference is")


@skip_in_resample
def _check_reference_width(values: Floats, names: pd.Index, data: Views) -> None:
    if values.shape[1] > len(data) / 3:
        raise InputError(
            f"The reference {format_list(names)} has {values.shape[1]:,} columns or levels, "
            f"which is too many for {len(data):,} subjects."
        )


@skip_in_resample
def _check_for_copies(values: Floats, data: Views, title: str) -> None:
    for view in data.names:
        if any(copies := find_copied_columns(values, data.arrays[view])):
            raise InputError(
                f"{title} is also a feature of {view!r} "
                f"({format_list(data.columns[view][copies])}), so the view always correlates with "
                "it. Exclude it from the view."
            )


def _build_residual_bases(values: Floats, data: Views, message_prefix: str) -> dict[str, Floats]:
    """Return by view an orthonormal basis of `values` after its confounds are regressed out."""
    (block_names, _, blocks), bases, n = code_confounds(data), {}, len(data)
    for block_name, view in {block_names.get(view): view for view in data.names}.items():
        confounds = build_orthonormal_basis([] if block_name is None else [blocks[block_name]], n)
        residuals = residualize_and_normalize(center_scores(data, view, values), confounds)[0]
        bases[block_name] = build_orthonormal_basis([residuals] if residuals.any() else [], n)[
            :, 1:
        ]
    _check_nonconstant(list(bases.values()), data, message_prefix)
    return {view: bases[block_names.get(view)] for view in data.names}


@skip_in_resample
def _check_nonconstant(bases: list[Floats], data: Views, message_prefix: str) -> None:
    if not any(basis.size for basis in bases):
        confound_clause = " once the confounds are removed" * bool(data.confounds)
        raise InputError(
            f"{message_prefix} constant{confound_clause}, and so cannot guide the fit."
        )
