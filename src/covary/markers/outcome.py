"""The outcome that a marker predicts: patients against controls, or a continuous score."""

import re
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name
from covary.core.validation import validate_choice
from covary.data.columns.labels import normalize_label

Target = Literal["auto", "groups", "score"]

_CONTROL_PATTERN = re.compile(
    r"(healthy|normal)?(controls?|volunteers?)|healthy|normal|ctrl|ctl|con|hc|hv|nc|cn|td|tdc|no"
    r"|false|negative|0\.0|-1\.0"
)
_PATIENT_PATTERN = re.compile(r"patients?|cases?|disease|yes|true|positive")
_MIN_CLASS_SIZE, _MIN_SUBJECT_COUNT, _MAX_CODE_COUNT = 3, 6, 4


@dataclass(frozen=True)
class Outcome:
    """One number per subject. For groups it is 1 for patients and 0 for controls."""

    values: Floats
    classes: list[Any] | None
    """The controls' label and the patients', or None for a score."""
    name: str | None

    @classmethod
    def from_labels(cls, labels: pd.DataFrame | None, patients: object, target: Target) -> Self:
        """Parse `labels`. Raise InputError if they could be either classes or a score."""
        validate_choice("target", target, ["auto", "groups", "score"])
        if labels is None or labels.shape[1] != 1:
            raise InputError("A marker needs one column of labels: two groups, or a score.")
        column = labels.iloc[:, 0].astype(object).infer_objects()
        name = column.name if isinstance(column.name, str) else None
        levels = pd.Index(column.unique()).tolist()
        levels = [
            int(level) if isinstance(level, float) and level.is_integer() else level
            for level in levels
        ]
        if len(levels) == 2 and target != "score":
            classes = _order_classes(levels, patients)
            values = (column == classes[1]).to_numpy(dtype=float)
            if min(values.sum(), len(values) - values.sum()) < _MIN_CLASS_SIZE:
                raise InputError(f"Each group needs at least {_MIN_CLASS_SIZE} subjects.")
            return cls(values, classes, name)
        is_numeric = column.dtype.kind in "fiu" and labels.dtypes.iloc[0] != "category"
        is_coded = is_numeric and len(levels) <= _MAX_CODE_COUNT and not np.any(column % 1)
        is_categorical = (
            target == "groups" or patients is not None or (is_coded and target == "auto")
        )
        if is_categorical or not is_numeric or len(levels) < 2:
            raise InputError(
                f"A marker separates two groups, but the labels have {len(levels):,} "
                f"({format_list(levels)}). Keep the subjects of two"
                + (", or set target to 'score' if they are continuous." if is_numeric else ".")
            )
        if len(column) < _MIN_SUBJECT_COUNT:
            raise InputError(f"A marker of a score needs at least {_MIN_SUBJECT_COUNT} subjects.")
        return cls(column.to_numpy(dtype=float), None, name)

    @property
    def reference(self) -> Floats:
        """1 for the subjects whose mean score is 0: the controls, or all for a continuous score."""
        return 1 - self.values if self.classes else np.ones(len(self.values))


def _order_classes(levels: list[Any], patients: object) -> list[Any]:
    """Return the controls' label, then the patients'."""
    keys = [normalize_label(level) for level in levels]
    if patients is not None:
        if patients not in levels and normalize_label(patients) not in keys:
            hint = suggest_name(patients, levels)
            raise InputError(f"patients is {patients!r}, which no subject has. {hint}")
        is_patient_first = (
            levels[0] == patients if patients in levels else keys[0] == normalize_label(patients)
        )
        return levels[::-1] if is_patient_first else levels
    words = [re.sub(r"[ _]", "", key) for key in keys]
    signs = [
        bool(_PATIENT_PATTERN.fullmatch(word)) - bool(_CONTROL_PATTERN.fullmatch(word))
        for word in words
    ]
    if signs[0] == signs[1]:
        raise InputError(
            f"The labels {format_list(levels)} do not say who the patients are, and the threshold "
            f"depends on that. Set patients to their label, as in patients = {levels[0]!r}."
        )
    return levels if signs[1] > signs[0] else levels[::-1]
