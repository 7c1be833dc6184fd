import sys
import warnings

import hdf5storage
import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

from covary import InputError, read_table
from covary.core import memory

EXPECTED_TABLE = pd.DataFrame(
    {"age": [31.5, np.nan, 44, 50], "sex": ["F", "M", "M", "F"], "iq": [100.0, 101, 87, 120]},
    pd.Index(["007", "008", "010", "011"], name="eid"),
)


def build_matlab_variables(table):
    flat_table = table.reset_index()
    return {
        n: c.to_numpy(float if c.dtype == float else object)[:, None] for n, c in flat_table.items()
    }


def write_matlab_73(table, path):
    with warnings.catch_warnings(action="ignore"):
        hdf5storage.savemat(str(path), build_matlab_variables(table), store_python_metadata=False)


WRITERS = {
    "t.xlsx": lambda t, path: t.to_excel(path),
    "offset.xlsx": lambda t, path: t.to_excel(path, startrow=3, startcol=2),
    "t.parquet": lambda t, path: t.to_parquet(path),
    "t.sav": lambda t, path: pyreadstat.write_sav(t.reset_index(), path),
    "t.dta": lambda t, path: t.to_stata(path),
    "t.mat": lambda t, path: savemat(path, build_matlab_variables(t)),
    "struct.mat": lambda t, path: savemat(path, {"people": build_matlab_variables(t)}),
    "hdf5.mat": write_matlab_73,
    "t.npy": lambda t, path: np.save(path, t.to_records(True, {"sex": "U1"}, "U3")),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_table(name):
    WRITERS[name](EXPECTED_TABLE, name)
    pd.testing.assert_frame_equal(read_table(name), EXPECTED_TABLE, check_like=True)
    pd.testing.assert_frame_equal(read_table(name, ["IQ", "a*"]), EXPECTED_TABLE[["iq", "age"]])


@pytest.mark.parametrize("name", [*WRITERS, "t.csv.gz"])
def test_corrupt_file_raises_with_its_name(name, tmp_path):
    WRITERS.get(name, pd.DataFrame.to_csv)(EXPECTED_TABLE, name)
    valid_content = (tmp_path / name).read_bytes()
    for content in (b"", b"not this format at all" * 20, valid_content[: len(valid_content) // 2]):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            read_table(name)


def test_workbook_with_titles_blank_rows_and_several_sheets():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Visit 1")
    for row in (
        ["Our study"],
        [],
        ["ID", "Age\n(years)", "IQ"],
        [7, 31.5, "100"],
        [],
        [8, "n/a", 99],
    ):
        sheet.append(row)
    workbook.save("book.xlsx")
    assert len(read_table("book.xlsx")) == 2
    workbook.copy_worksheet(sheet)
    workbook.save("book.xlsx")
    with pytest.raises(InputError, match=r"several sheets.*'Visit 1'"):
        read_table("book.xlsx")
    table = read_table("book.xlsx#visit 1")
    assert table.fillna(0).to_dict() == {
        "Age (years)": {"7": 31.5, "8": 0},
        "IQ": {"7": 100, "8": 99},
    }
    sheet["B6"] = "89+"
    workbook.save("book.xlsx")
    with pytest.raises(InputError, match=r"'89\+' in 1 row \(see row 6\)"):
        read_table("book.xlsx", "age*", sheet="Visit 1")


def test_labels_and_missing_values_of_spss():
    table = pd.DataFrame(
        {"id": [1.0, 2, 3], "hand": [1.0, 2, 3], "mood": [1.0, 3, 8], "iq": [90.0, 0, 99]}
    )
    labels = {"hand": {1: "left", 2: "right", 3: "both"}, "mood": {1: "low", 8: "Don't know"}}
    pyreadstat.write_sav(table, "t.sav", variable_value_labels=labels, missing_ranges={"iq": [0]})
    with pytest.raises(InputError, match='holds 8 in 1 row, labelled "Don\'t know"'):
        read_table("t.sav", "mood")
    actual = read_table("t.sav", missing="mood=8")
    assert actual["hand"].to_dict() == {"1": "left", "2": "right", "3": "both"}
    assert_array_equal(actual[["mood", "iq"]], [[1, 90], [3, np.nan], [np.nan, 99]])
    assert read_table("t.sav", "hand", labels=False)["hand"].tolist() == [1, 2, 3]


def test_numpy_and_matlab_matrices(rng):
    x, y = rng.standard_normal((6, 3)), rng.standard_normal((4, 2))
    np.save("x.npy", x)
    assert_array_equal(read_table("x.npy"), x)
    savemat("two.mat", {"X": x, "Y": y})
    with pytest.raises(InputError, match="'X 6 x 3', 'Y 4 x 2'"):
        read_table("two.mat")
    assert_array_equal(read_table("two.mat#Y"), y)
    savemat("both.mat", {"ids": np.array([f"s{i}" for i in range(6)], dtype=object), "X": x})
    assert read_table("both.mat").loc["s2", "X_3"] == x[2, 2]
    np.save("pickled.npy", np.array([{}], dtype=object))
    with pytest.raises(InputError, match=r"pickled\.npy cannot be read"):
        read_table("pickled.npy")


def test_missing_library_raises_with_install_command(monkeypatch):
    EXPECTED_TABLE.to_parquet("t.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(
        InputError, match=r"^To read t.parquet, run: pip install 'covary\[formats\]'$"
    ):
        read_table("t.parquet")


def test_table_exceeding_memory_raises_with_estimate(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**8)
    np.lib.format.open_memmap("big.npy", "w+", np.int8, (100_000, 100)).flush()
    with pytest.raises(InputError, match=r"about 320 MB of memory, but there is only 100 MB"):
        read_table("big.npy")
    assert read_table("big.npy", "7").shape == (100_000, 1)


def test_parquet_range_index_is_read_as_ids():
    EXPECTED_TABLE.set_axis(pd.RangeIndex(101, 105, name="eid")).to_parquet("t.parquet")
    assert read_table("t.parquet", "iq")["iq"].to_dict() == {
        "101": 100,
        "102": 101,
        "103": 87,
        "104": 120,
    }


def test_matlab_structs_and_cell_arrays(rng):
    x, ids = rng.standard_normal((4, 2)), EXPECTED_TABLE.index.to_numpy(object)
    savemat("t.mat", {"id": ids, "lh": {"x": x}, "rh": {"x": -x}, "names": ids[:2]})
    assert read_table("t.mat").loc["008", "rh.x_2"] == -x[1, 1]
    savemat("t.mat", {"cells": np.array([["id", "iq"], ["a", 1.5], ["b", 2.5]], dtype=object)})
    assert read_table("t.mat")["iq"].to_dict() == {"a": 1.5, "b": 2.5}
