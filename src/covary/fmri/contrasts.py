"""Contrasts of the columns of a design."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name


def parse_contrast(contrast: Any, columns: pd.Index) -> pd.Series:
    """Return the non-zero weights of `contrast`, indexed by the design's `columns`.

    `contrast` is a column name, an expression such as "face - house", a mapping or a vector.
    """
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    if isinstance(contrast, int | np.integer | str) and str(contrast) in columns:
        contrast = {contrast: 1.0}
    if isinstance(contrast, str):
        try:
            parsed = LinearConstraints.from_spec(contrast, variable_names=list(columns))
            (weights,), (constant_term,) = parsed.constraint_matrix, parsed.constraint_values
        except KeyError as error:
            raise _build_unknown_column_error(error.args[0], columns) from None
        except (FormulaicError, RuntimeError, ValueError, ArithmeticError, TypeError):
            weights, constant_term = None, 1
        if constant_term:
            raise InputError(
                f"The contrast {contrast!r} is not a weighted sum of columns, such as "
                "'face - house' or '(a + b) / 2 - c'. Put a name with spaces or signs, or a "
                "number, in `backticks`."
            )
        contrast = weights
    try:
        is_mapping = isinstance(contrast, Mapping | pd.Series)
        column_weights = pd.Series(
            contrast if is_mapping else list(contrast), None if is_mapping else columns, float
        )
    except (ValueError, TypeError):
        raise InputError(
            f"A contrast is a name, a sum of names, a dict, or {len(columns)} weights for "
            f"{format_list(columns)}; not {contrast!r:.60}."
        ) from None
    for name in (column_weights := column_weights.rename(str)).index.difference(columns):
        raise _build_unknown_column_error(name, columns)
    if not (np.isfinite(column_weights).all() and column_weights.any()):
        raise InputError("The weights of a contrast must be finite and not all zero.")
    return column_weights[column_weights != 0]


def _build_unknown_column_error(name: str, columns: pd.Index) -> InputError:
    return InputError(f"The design has no column {name!r}. {suggest_name(name, columns)}")
