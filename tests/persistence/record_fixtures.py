"""Write the missing model files of a format, and record what each one contains and computes.

Run it from tests/ with the covary that writes that format, and name the new cases:

    python -m persistence.record_fixtures FORMAT_DIRECTORY [CASE ...]

Existing files and their expected values are never replaced.
"""

import inspect
import json
import re
import sys
from collections.abc import Mapping

import numpy as np
import pandas as pd
from persistence.model_cases import CASES, FIXTURES, compute_outputs, fit_case

import covary


def find_documented_attributes():
    """Return the names in the Attributes sections of the estimators' docstrings."""
    classes = {base for estimator, _ in CASES.values() for base in type(estimator).__mro__}
    sections = [inspect.cleandoc(base.__doc__ or "").partition("Attributes\n-") for base in classes]
    headings = [line for *_, text in sections for line in re.findall(r"^[a-z][^:\n]*", text, re.M)]
    return set(re.findall(r"\b[a-z]\w*_\b", " ".join(headings)))


def flatten_value(value):
    """Return the labels and numbers in `value` as one list."""
    if isinstance(value, pd.DataFrame | pd.Series):
        return flatten_value([*([*axis.names, *axis] for axis in value.axes), value.to_numpy()])
    if isinstance(value, Mapping):
        return flatten_value(list(value.items()))
    if isinstance(value, np.ndarray | np.generic | pd.Index):
        return flatten_value(value.tolist())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_value(item)]
    if hasattr(value, "weights_"):
        return flatten_value([type(value).__name__, value.weights_])
    return [float(f"{value:.11g}") if isinstance(value, float) else str(value)]


def describe_model(model, name, attribute_names):
    """Return the flattened attributes and outputs of the fitted `model` of case `name`."""
    values = {attribute: getattr(model, attribute) for attribute in attribute_names}
    values |= compute_outputs(model, name)
    return {key: flatten_value(value) for key, value in values.items()}


def record_fixtures(directory, names):
    directory.mkdir(exist_ok=True)
    for name in names:
        if not (path := directory / f"{name}.covary").exists():
            covary.save(fit_case(name), path)
        if not (expected_path := path.with_suffix(".json")).exists():
            model = covary.load(path)
            attribute_names = sorted(a for a in find_documented_attributes() if hasattr(model, a))
            description = describe_model(model, name, attribute_names)
            expected_path.write_text(json.dumps(description) + "\n")


if __name__ == "__main__":
    record_fixtures(FIXTURES / sys.argv[1], sys.argv[2:])
