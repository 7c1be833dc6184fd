"""Match different spellings of the same category or column."""

import re
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
"""For the letters and digits that East Asian input methods produce."""


def normalize_value(cell: object) -> str:
    """Return a key that ignores case, padding and number format, so that -9999.0 equals -9999."""
    text = str(cell).strip().lower().replace("−", "-")
    is_exact = len(text) <= 15  # a longer numeral, such as a family's id, would lose digits
    return repr(float(text)) if is_exact and NUMBER.fullmatch(text) else text


def normalize_label(cell: object) -> str:
    """Return a category's key: `m.` equals `M` and `1.0` equals `1`, but `1.10` is not `1.1`."""
    key = normalize_value(cell)
    if key.endswith(".0"):
        return key
    text = normalize("NFC", str(cell)).translate(FULL_WIDTH_TO_ASCII).lower()
    text = " ".join(text.split())  # also for no-break spaces, tabs and line breaks
    return text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text


def find_name_indices(available: pd.Index, requested: pd.Index) -> NDArray[np.intp]:
    """Return the index of each `requested` name in `available`, or -1.

    A name without an exact match takes its normalised match, if that is unique.
    """
    indices = available.get_indexer(requested)
    if (indices < 0).any():
        index_by_key: dict[str, int] = {}
        for index, key in enumerate(map(_normalize_name, available)):
            index_by_key[key] = -1 if key in index_by_key else index
        indices[indices < 0] = [
            index_by_key.get(_normalize_name(name), -1) for name in requested[indices < 0]
        ]
    return indices


def _normalize_name(name: object) -> str:
    return normalize_label(name).replace(" ", "_")


def encode_labels(labels: pd.DataFrame | None, method_name: str) -> NDArray[np.intp]:
    """Return each subject's label, numbered from 0, for the supervised method `method_name`."""
    if labels is None or labels.shape[1] != 1:
        raise InputError(
            f"{method_name} needs one column of labels: Views(..., labels=...), or a section "
            "[labels]."
        )
    codes = pd.factorize(labels.iloc[:, 0])[0]
    if (codes < 0).any():
        raise InputError(
            f"There is no label for {format_list(labels.index[codes < 0])}. Drop them."
        )
    return codes
