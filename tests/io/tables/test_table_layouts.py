"""The layouts of FreeSurfer and FSL, and files that are too large."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from covary import CCA, InputError, Views, read_table, resources
from covary.fmri.design import read_design_table
from covary.io.recordings.reader import read_recording
from covary.io.tables import delimited, raw_table


@pytest.mark.parametrize(
    ("id_name", "regions", "separator"),
    [
        ("Measure:volume", ["Left-Putamen", "5th-Ventricle", "CSF"], ","),
        ("rh.aparc.area", ["cuneus", "insula", "eTIV"], " "),
        ("lh.Yeo7.thickness", ["lh_7Networks_1_thickness", "lh_7Networks_2_thickness"], ";"),
    ],
)
@pytest.mark.parametrize("subjects", [["bert", "ernie", "elmo"], ["1003", "1001", "1002"]])
def test_transposed_freesurfer_table(tmp_path, rng, id_name, regions, separator, subjects):
    values = rng.uniform(2, 3, (3, len(regions))).round(2)
    expected = pd.DataFrame(values, pd.Index(subjects, name=id_name), regions)
    for layout in (expected, expected.T):
        layout.to_csv(tmp_path / "t.txt", sep=separator, index_label=id_name)
        pd.testing.assert_frame_equal(read_table(tmp_path / "t.txt"), expected)


@pytest.mark.parametrize("name", ["design.mat", "design.grp"])
def test_fsl_matrix_with_spaces_and_crlf(tmp_path, name):
    expected = np.column_stack([np.arange(1, 13), np.arange(12) % 2])
    lines = ["/NumWaves 2", "/NumPoints 12", "/Matrix", *(f"{a} {b} " for a, b in expected)]
    (tmp_path / name).write_text("\n".join(lines), newline="\r\n")
    assert_array_equal(read_table(tmp_path / name, ["1", "2"]), expected)
    (tmp_path / name).write_text("\n".join(lines[:-1]))
    with pytest.raises(InputError, match="declares /NumPoints 12, but its matrix has 11 rows"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("newline", [b"\n", b"\r"])
def test_gzipped_rows_are_counted_before_parsing(tmp_path, monkeypatch, newline):
    for module in (raw_table, delimited):
        monkeypatch.setattr(module, "MAX_ROW_COUNT", 5_000)
    # Parsing would report the short third line first.
    lines = [b"a,b", b"1,2", b"1", *[b"1,2"] * 6_000]
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(newline.join(lines)))
    with pytest.raises(InputError, match="over the limit of 5,000 rows"):
        read_table(tmp_path / "t.csv.gz")


def test_memory_budget_applies_to_gzipped_text(tmp_path):
    header = ",".join(f"item_{number}" for number in range(100))
    text = header + "\n" + ("1," * 99 + "2\n") * 40_000
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
    with resources(memory="100MB"), pytest.raises(InputError, match="about 128 MB of memory"):
        read_table(tmp_path / "t.csv.gz", id=False)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("order", [[4, 3, 2, 1, 0], [1, 0, 2, 4, 3], [4, 0, 1, 2, 3]])
def test_transposed_freesurfer_table_with_moved_and_extra_columns(tmp_path, rng, name, order):
    subjects = pd.Index(["1001", "1002", "1003"], name="Measure:volume")
    expected = pd.DataFrame(rng.uniform(2, 3, (3, 2)).round(2), subjects, ["Left-Putamen", "CSF"])
    table = expected.T.reset_index(names=subjects.name).assign(QC=["checked", None]).iloc[:, order]
    (table.to_csv if name == "t.csv" else table.to_excel)(tmp_path / name, index=False)
    pd.testing.assert_frame_equal(read_table(tmp_path / name).sort_index(), expected)


def test_spaces_in_column_names_match_underscores(tmp_path, rng):
    names = ["memory_a", "memory_b", "full_iq"]
    expected = pd.DataFrame(rng.normal(size=(30, 3)).round(2), columns=names)
    expected.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(
        tmp_path / "t.csv", index=False
    )
    table = read_table(tmp_path / "t.csv", ["full_iq", "memory_*"], id=False)
    assert_array_equal(table, expected[["full_iq", "memory_a", "memory_b"]])
    other = rng.normal(size=(30, 2))
    model = CCA().fit(Views({"a": expected, "b": other}))
    scores = (model.transform(Views({"a": frame, "b": other})) for frame in (table, expected))
    assert_array_equal(*scores)


@pytest.mark.parametrize("units", ["mm,mm3,1/s", "-,-,", "[s],%,n/a", "µV,µV,µV"])
def test_units_row_in_a_table_without_ids(tmp_path, rng, units):
    expected = pd.DataFrame(rng.normal(size=(12, 3)).round(3), columns=list("xyz"))
    rows = expected.to_csv(header=False, index=False)
    (path := tmp_path / "t.csv").write_text(f"x,y,z\n{units}\n{rows}", "utf-8")
    for actual in (read_recording(path), read_design_table(path, "the confounds")):
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    "lines",
    [
        ["x,y", "n/a,n/a", "1,2"],
        ["x,y", "(0.5),(0.25)", "1,2"],
        ["x,y", "inf,#DIV/0!", "1,2"],
        ["x,y", "-,-", "-,-"],
        ["x,y", "anna,refused", "ben,2"],
        ["id,y", "pilot,refused", "1,2"],
    ],
)
@pytest.mark.filterwarnings("ignore:Ambiguous columns")
def test_first_row_with_irregular_values_is_not_a_units_row(tmp_path, lines):
    (tmp_path / "t.csv").write_text("\n".join([*lines, f"{lines[2][0]}3,4"]))
    assert len(read_table(tmp_path / "t.csv", id=False)) == 3
