import ast
import csv
import gzip
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from oracles import get_shared_path

from covary import CovaryWarning, InputError, Views, read_table
from covary.io.tables import dialect

property_settings = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200
)


def make_subject_table(seed, n=30):
    rng = np.random.default_rng(seed)
    columns = {
        "größe": rng.normal(170, 10, n).round(2),
        "score": np.where(rng.random(n) < 0.2, np.nan, rng.integers(0, 40, n)),
        "sex": rng.permutation(["F", "M"] * (n // 2)),
        "effect": rng.standard_normal(n) * 1e-5,
        "note": rng.choice(["none", "left, mild", 'a "b" c', "x;y"], n),
    }
    return pd.DataFrame(columns, pd.Index([f"{i:03d}" for i in range(n)], name="subjectkey"))


@pytest.fixture
def read_text_table(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "t.csv", **options)

    return write_and_read


@property_settings
@given(
    seed=st.integers(0, 999),
    separator_and_decimal=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", " .", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from(["", "\n\n", "People\n", "Wave 1, all\n\n", '# a 5" disk, b\n' * 60]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    missing_marker=st.sampled_from(["n/a", "NA", ".", "NaN", "N/A"]),
    variations=st.sets(
        st.sampled_from(["gzip", "blank", "empty", "spaces", "nda", "case", "no_eol"])
    ),
    block_length=st.sampled_from([1, 200, 2**20]),
    columns=st.sampled_from([None, ["effect", "sex"], ["note", "score", "größe"]]),
)
def test_common_dialects_round_trip(
    tmp_path,
    monkeypatch,
    seed,
    separator_and_decimal,
    encoding,
    newline,
    preamble,
    quoting,
    missing_marker,
    variations,
    block_length,
    columns,
):
    monkeypatch.setattr(dialect, "_BLOCK_LENGTH", block_length)
    original, (sep, decimal) = make_subject_table(seed), separator_and_decimal
    table = original.copy()
    if "case" in variations:
        table.iloc[:3, 2] = table["sex"].iloc[:3].str.lower()
    if "spaces" in variations:
        table["sex"] = " " + table["sex"] + "  "
    lines = table.to_csv(
        sep=sep, decimal=decimal, quoting=quoting, na_rep=missing_marker
    ).splitlines()
    lines[9:9] = [""] * ("blank" in variations) + [sep * 5] * ("empty" in variations)
    if "nda" in variations:
        lines.insert(1, sep.join(f'"The {name} of the subject"' for name in "abcdef"))
    text = (preamble + "\n".join(lines) + "\n" * ("no_eol" not in variations)).replace(
        "\n", newline
    )
    path, compress = (
        (tmp_path / "t.txt.gz", gzip.compress)
        if "gzip" in variations
        else (tmp_path / "t.txt", bytes)
    )
    path.write_bytes(compress(text.encode(encoding)))
    expected = original if columns is None else original[columns]
    pd.testing.assert_frame_equal(read_table(path, columns), expected, rtol=1e-14, atol=0)


@property_settings
@given(row=st.integers(0, 2999), has_extra_cell=st.booleans(), is_quoted=st.booleans())
def test_wrong_cell_count_raises_at_any_row(read_text_table, row, has_extra_cell, is_quoted):
    lines = [f'"s{i}",1,"2,5",3' if is_quoted else f"s{i},1,2,3" for i in range(3000)]
    lines[row] = lines[row].replace(",1", ",1,1" if has_extra_cell else "", 1)
    with pytest.raises(InputError, match=f"line {row + 2}, has {5 if has_extra_cell else 3} cells"):
        read_text_table("\n".join(["id,a,b,c", *lines]), columns="a")


def test_aligned_columns_and_cells_over_several_lines(read_text_table):
    table = read_text_table("  id     a   b\n  s1   1.5   2\n s22  10.5  -3  \n")
    assert table.to_dict("index") == {"s1": {"a": 1.5, "b": 2}, "s22": {"a": 10.5, "b": -3}}
    table = read_text_table(
        'id,note,a\ns1,"one\ntwo",1\ns2, "x, y", 2\ns3,5" tall,3\ns4,6" tall,4\n'
    )
    assert table["note"].tolist() == ["one\ntwo", "x, y", '5" tall', '6" tall']
    assert table["a"].tolist() == [1, 2, 3, 4]


def test_text_near_the_end_of_a_large_column_raises(read_text_table):
    lines = [f"s{i},{'89+' if i == 299_000 else 40},1" for i in range(300_000)]
    with pytest.raises(InputError, match=r"'89\+' in 1 row \(see line 299002\)"):
        read_text_table("\n".join(["id,age,b", *lines]), columns="age")


def test_ids_from_file_names_and_other_identifiers(read_text_table):
    text = "scan,family,a\n/d/sub-01_T1w.nii,007,1\n/d/sub-02_T1w.nii,12345678901234567,2\n"
    table = read_text_table(text, id_pattern=r"sub-(\d+)")
    assert table["family"].to_dict() == {"01": "007", "02": "12345678901234567"}
    with pytest.raises(InputError, match="matches none of the ids"):
        read_text_table(text, id_pattern="ses-.")


def test_replace_distinguishes_missing_markers(read_text_table):
    table = read_text_table(
        "id,region,a\ns1,NA,1\ns2,,n/a\ns3,EU,\n", replace={"NA": "America", "n/a": 0}
    )
    assert table.fillna(-1).to_numpy().tolist() == [["America", 1], [-1, 0], ["EU", -1]]


def test_ambiguous_header_raises(read_text_table):
    text = "region,2020,2021\nnorth,5.5,1.5\nsouth,7.5,2.5\n"
    with pytest.raises(InputError, match="pass header=True"):
        read_text_table(text)
    assert list(read_text_table(text, header=True).columns) == ["2020", "2021"]
    assert len(read_text_table(text, header=False)) == 3


@pytest.mark.parametrize("cells", [["89+"], ["-9999"], ["unknown"] * 18, ["999"]])
def test_ambiguous_column_is_rejected_before_analysis(read_text_table, cells):
    ages = [*map(str, range(40, 70 - len(cells))), *cells]
    text = "id,age,a\n" + "".join(f"s{i},{age},{i % 7}\n" for i, age in enumerate(ages))
    with pytest.raises(InputError, match=f"t.csv, column 'age'.*{re.escape(cells[0])}"):
        read_text_table(text, columns="age")
    with pytest.warns(CovaryWarning, match="Ambiguous columns were left unchanged.*'age'"):
        table = read_text_table(text)
    for arguments in (
        {"views": {"x": table}},
        {"views": {"x": table["a"]}, "confounds": table["age"]},
    ):
        with pytest.raises(InputError, match=re.escape(cells[0])):
            Views(**arguments)
    assert read_text_table(text, missing=cells[0])["age"].isna().sum() == len(cells)


HEADERLESS_FILES = ("moest.txt", "literal.txt", "Atlas136.txt", "ids.txt")


def test_published_tables_match_pandas_with_explicit_options():
    files = [f for f in get_shared_path("data").rglob("*") if f.suffix in (".csv", ".tsv", ".txt")]
    files = [file for file in files if "LICENSE" not in file.name]
    assert len(files) > 50
    for file in files:
        sep = {".csv": ",", ".tsv": "\t"}.get(file.suffix, "|" if "Atlas" in file.name else r"\s+")
        options = {"sep": ",", "skiprows": 4} if "OpenBCI" in file.name else {"sep": sep}
        header = None if file.name.endswith(HEADERLESS_FILES) else 0
        options |= {"keep_default_na": False, "na_values": ["", "n/a", "NA"]}
        expected = pd.read_csv(file, header=header, skipinitialspace=True, **options)
        if ".aparc_table" in file.name:  # FreeSurfer's zeros
            expected = expected.replace(0, np.nan)
        with warnings.catch_warnings(action="ignore", category=CovaryWarning):
            table = read_table(file)
        table = table if isinstance(table.index, pd.RangeIndex) else table.reset_index()
        assert table.shape == expected.shape, file
        for (name, actual_column), (expected_name, expected_column) in zip(
            table.items(), expected.items(), strict=True
        ):
            assert header is None or name == expected_name or "Unnamed" in name, file
            if expected_column.dtype.kind in "if":
                np.testing.assert_allclose(
                    actual_column.astype(float), expected_column, 1e-14, err_msg=str(file)
                )
            else:
                a, b = (
                    c.str.strip().str.lower().fillna("") for c in (actual_column, expected_column)
                )
                assert_array_equal(a, b, f"{file} {name}")


DATA_ROWS = "".join(f"s{i},{20 + i % 7},{90 + i}.5\n" for i in range(30))


@pytest.mark.parametrize(
    "text",
    [
        "Project:,ABC\nDate:,2024\nsubject,age,iq\n" + DATA_ROWS,
        "id,age,iq\nid,years,points\n" + DATA_ROWS + "# end of file\n",
        "Our table of all subjects\nid age iq\n" + DATA_ROWS.replace(",", " "),
        "# by tool\nid age iq\n" + DATA_ROWS.replace(",", " "),
        "# id age iq\n" + DATA_ROWS.replace(",", " "),
        "ID,,age,,iq\n" + DATA_ROWS.replace(",", ",,").replace("s5,", "s5,x"),
        "name,,age,,iq\n" + DATA_ROWS.replace(",", ",,"),
        "Title,,,,\n,,id,age,iq\n" + "".join(f",,{line}\n" for line in DATA_ROWS.split()),
        "id,age,iq,note\n" + DATA_ROWS.replace("\n", ',"Meds:\nASA, statin, B12, D3, iron"\n'),
        "id,age,iq\n" + DATA_ROWS.replace(",2", ",02"),
    ],
)
def test_irregular_preambles_preserve_all_rows(read_text_table, text):
    expected = read_text_table("id,age,iq\n" + DATA_ROWS).rename_axis(None)
    pd.testing.assert_frame_equal(
        read_text_table(text, columns=["age", "iq"]).rename_axis(None), expected
    )


def test_multirow_absent_and_explicit_headers(read_text_table):
    assert list(read_text_table("ID,Hippocampus,\n,left,right\n" + DATA_ROWS)) == [
        "Hippocampus left",
        "Hippocampus right",
    ]
    assert list(read_text_table("sex\tsite\nsub-1\tM\tA\nsub-2\tF\tB\n").index) == [
        "sub-1",
        "sub-2",
    ]
    assert len(read_text_table("subjectkey,sex\nThe GUID,Sex at birth\nN1,F\nN2,M\n")) == 2
    assert (
        len(read_text_table("name,group,iq\nann,patient,NA\n" + DATA_ROWS.replace(",2", ",g")))
        == 31
    )
    assert len(read_text_table("s99,,\n".replace(",,", ",,3.5") + DATA_ROWS, header=False)) == 31
    assert list(read_text_table("a,b,c\nd,e,f\n" + DATA_ROWS, header=2)) == ["e", "f"]
    for first_row in (",21,3.5\n", "s99,89+,3.5\n"):
        with pytest.raises(InputError, match=r"header=False|89"):
            read_text_table(first_row + DATA_ROWS, columns="2")


def test_possible_integer_ids_require_the_id_argument(read_text_table):
    text = "person,a\n" + "".join(f"{1000 + 7 * i % 30},{i}.5\n" for i in range(30))
    with pytest.raises(InputError, match="Pass id='person'"):
        read_text_table(text, columns="a")
    assert read_text_table(text, columns="a", id="person").index[1] == "1007"
    assert read_text_table(text, columns="a", id=False).index[1] == 1


def test_summary_rows_are_skipped_and_repeated_subjects_are_grouped(read_text_table):
    with pytest.warns(CovaryWarning, match="Skipped 2 rows .* line 32"):
        assert len(read_text_table("id,age,iq\n" + DATA_ROWS + "Mean,1,2\nN,30,30\n")) == 30
    table = read_text_table("id,age,iq\n" + DATA_ROWS + DATA_ROWS)
    assert len(Views({"a": table["age"], "b": table["iq"]}).get_group_strata()) == len(table) // 2


@pytest.mark.parametrize("codes", [[88, 99], [555, 999], [-9999.9], [-818, -3], [-9], [">=90"]])
def test_suggested_missing_rule_masks_only_the_codes(read_text_table, codes):
    cells = [*[0, 1, 2, 3] * 6, *codes]
    text = "id,item,change\n" + "".join(f"s{i},{c},{i - 12}\n" for i, c in enumerate(cells))
    with pytest.raises(InputError, match="column 'item'") as raised:
        read_text_table(text, columns="*")
    missing = ast.literal_eval(re.search(r"missing=(\[.*?\])", str(raised.value))[1])
    assert read_text_table(text, columns="*", missing=missing).isna().sum().tolist() == [
        len(codes),
        0,
    ]


def test_markdown_fence_is_skipped(read_text_table):
    assert read_text_table("```csv\nid,age,iq\n" + DATA_ROWS + "```\n").equals(
        read_text_table("id,age,iq\n" + DATA_ROWS)
    )


@pytest.mark.parametrize("column_count", [4, 130])
@pytest.mark.parametrize(("separator", "decimal"), [",.", ";,"])
def test_blocks_equal_a_cell_by_cell_parse(
    tmp_path, monkeypatch, rng, column_count, separator, decimal
):
    monkeypatch.setattr(dialect, "_BLOCK_LENGTH", 200 * column_count)
    expected = pd.DataFrame(rng.normal(size=(700, column_count))).add_prefix("v")
    expected = expected.mask(rng.random(expected.shape) < 0.1)
    expected.loc[650, "v1"], expected.loc[300:, "v2"] = -1.5, 1.0
    cells = expected.map(lambda value: repr(value).replace(".", decimal))
    cells.loc[650, "v1"], cells.loc[300:, "v2"] = f"−1{decimal}5", "TRUE"
    for table in (expected, cells):
        table.insert(2, "note", ["a", f"b{separator} c", "d"] * 233 + ["two\nlines"])
        table.index = pd.Index([f"{row:04d}" for row in range(700)], name="subject")
    text = cells.to_csv(sep=separator, lineterminator="\n").replace("\n0400", "\n\n0400")
    (path := tmp_path / "t.csv").write_text(text, "utf-8")
    pd.testing.assert_frame_equal(read_table(path), expected, check_exact=True)
    actual = read_table(path, ["v3", "v0"])
    pd.testing.assert_frame_equal(actual, expected[["v3", "v0"]], check_exact=True)
    assert read_table(path, ["v2"], missing=["TRUE"])["v2"].iloc[300:].isna().all()


def test_utf8_after_an_ascii_sample_is_decoded(tmp_path, monkeypatch):
    text = "subject,site\n" + "".join(f"s{number},Paris\n" for number in range(20))
    monkeypatch.setattr("covary.io.tables.decoding._SAMPLE_BYTES", len(text))
    (path := tmp_path / "table.csv").write_text(text + "s20,Malmö\n", "utf-8")
    assert read_table(path)["site"].iloc[-1] == "Malmö"
