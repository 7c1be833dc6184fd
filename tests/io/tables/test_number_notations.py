"""Accounting negatives and thousands separators are read only where the file determines them."""

import pandas as pd
import pytest

from covary import InputError, read_table


def read_column(directory, cells, other_cell):
    table = pd.DataFrame({"subject": list("abcd"[: len(cells)]), "x": cells, "y": other_cell})
    table.to_csv(directory / "t.csv", sep=";", index=False)
    return read_table(directory / "t.csv", "x")["x"].tolist()


@pytest.mark.parametrize(
    ("cells", "other_cell", "expected"),
    [
        (["(1.5)", "(0.1)", "0.2", "2"], "1", [-1.5, -0.1, 0.2, 2]),
        (["1,5-", "0,1-", "0,2", "2"], "1", [-1.5, -0.1, 0.2, 2]),
        (["(1,234.5)", "( 3 )", "20", "900"], "1", [-1234.5, -3, 20, 900]),
        (["(4.5)", "(6.25)"], "1", [-4.5, -6.25]),
        (["(1)", "(2)"], "1", ["(1)", "(2)"]),
        (["4,601.6", "4,574"], "1", [4601.6, 4574]),
        (["1,204,601", "984,574"], "1", [1204601, 984574]),
        (["4,601", "4,574"], "2.5", [4601, 4574]),
        (["4.601,6", "4.574"], "1", [4601.6, 4574]),
        (["1.012", "986"], "2,5", [1012, 986]),
    ],
)
def test_notation_is_determined_by_other_cells(tmp_path, cells, other_cell, expected):
    assert read_column(tmp_path, cells, other_cell) == expected


@pytest.mark.parametrize(
    ("cells", "other_cell", "message"),
    [
        (["(95)", "88", "104", "120"], "1", "leading minus sign"),
        (["(0.1)", "-0.4", "0.1", "2"], "1", "leading minus sign"),
        (["4,601", "4,574"], "1", "decimal mark"),
        (["4,601", "4.5", "3"], "2.5", "decimal mark"),
        (["2.564", "2.159"], "2,5", "decimal mark"),
    ],
)
def test_ambiguous_notation_raises(tmp_path, cells, other_cell, message):
    with pytest.raises(InputError, match=message):
        read_column(tmp_path, cells, other_cell)
