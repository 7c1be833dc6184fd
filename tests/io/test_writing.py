"""The encoding of output tables as CSV."""

import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from covary.io import writing


def test_floats_are_written_exactly(monkeypatch, rng):
    monkeypatch.setattr(writing, "_CHUNK_CELL_COUNT", 100)
    values = rng.normal(size=(300, 2)) * 10.0 ** rng.integers(-300, 300, (300, 2))
    values[:3] = [[np.nan, np.inf], [-np.inf, 5e-324], [1e-5, 1e16]]
    table = pd.DataFrame({"a": values[:, 0], "name": "x, y", "b": values[:, 1]})
    header, *rows = csv.reader(writing.encode_csv(table).decode().splitlines())
    assert header == ["a", "name", "b"]
    assert_array_equal([[float(a or "nan"), float(b)] for a, _, b in rows], values)


@pytest.mark.parametrize("rows", [slice(0), slice(None)])
@pytest.mark.parametrize("columns", [slice(1), slice(1, 3), slice(None)])
def test_layout_equals_that_of_pandas(rows, columns):
    table = pd.DataFrame(
        {
            "float": [-0.5, np.nan, 2.0],
            "text": ['a "b"', None, "NaN"],
            "count": pd.array([1, None, 3], "Int64"),
            "single": np.float32([0.1, 0.2, np.nan]),
            "flag": [True, False, True],
            "level": pd.Categorical(["x", None, "y"]),
            "mixed": np.array([1, 1.0, True], object),
            "lines": ["a\nb", "a,b", ""],
            "date": pd.to_datetime(["2020-01-01", None, "2020-01-01"]),
            "other": [np.inf, 1.0, 0.1],
        },
        index=[7, 7, 1],
    )
    table = table.rename(columns={"other": "float"}).iloc[rows, columns]
    assert writing.encode_csv(table).decode() == table.to_csv(index=False, lineterminator="\n")


def test_formulas_are_escaped_in_a_copy():
    table = pd.DataFrame({"=name": ["=1+1", "-2"], "value": [-1e-9, 1.5]})
    assert writing.encode_csv(table) == b"'=name,value\n'=1+1,-1e-9\n-2,1.5\n"
    assert table.iloc[0, 0] == "=1+1"
