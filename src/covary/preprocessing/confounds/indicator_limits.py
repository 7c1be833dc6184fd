"""Limit the indicator columns of a confound, whose regression takes cubic time in their number."""

from covary.core.errors import InputError
from covary.data.confound_terms import get_absorbed_name
from covary.data.views import Views
from covary.preprocessing.confounds.formula import is_in_formula

MAX_LEVEL_COUNT = 2_000
"""For a single regression on the indicators."""
MAX_REFITTED_LEVEL_COUNT = 1_000
"""If each resample repeats the regression, or a formula is evaluated once for each level."""


def check_level_count(
    name: object, level_count: int, formula: str | None, absorbed_name: object, is_refitted: bool
) -> None:
    """Raise InputError if the confound `name` has too many levels to be coded by indicators."""
    is_formula_term = is_in_formula(name, formula)
    limit = MAX_REFITTED_LEVEL_COUNT if is_refitted or is_formula_term else MAX_LEVEL_COUNT
    if level_count <= limit:
        return
    if is_formula_term:
        cause = "the formula refers to it. Remove it from the formula, and keep it as a confound."
    elif absorbed_name is not None:
        cause = (
            f"only one confound can be absorbed, which is {absorbed_name!r}. If {name!r} is "
            f"constant within each level of {absorbed_name!r}, remove it: the fit is the same."
        )
    else:
        cause = (
            "these settings cannot absorb it. That requires a distribution other than "
            "'rank_residuals' and, for this computation, levels that can be resampled whole: the "
            "default scheme, no time series, and no `groups` that cut across the levels."
        )
    raise InputError(
        f"The confound {name!r} has more than {limit:,} levels, which is the limit for indicator "
        f"columns. It needs these columns because {cause}"
    )


def check_refitted_levels(data: Views) -> None:
    """Raise InputError if `data` need too many indicator columns to be refitted in resamples."""
    for view, frame in data.confounds.items():
        absorbed_name = get_absorbed_name(data.get_terms(view))
        for name, column in frame.items():
            if name != absorbed_name and column.dtype == "category":
                formula = data.formulas.get(view)
                check_level_count(name, column.nunique(), formula, absorbed_name, is_refitted=True)
