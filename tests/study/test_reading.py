import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from covary import InputError
from covary.study.loading.reader import read_study
from covary.study.schema import Study


def read_example_study(brain=None, behavior=None, confounds=None, **settings):
    source = {"files": "people.tsv"}
    views = {
        "brain": {"files": "brain.csv"} | (brain or {}),
        "behavior": source | {"columns": ["iq", "memory_*"]} | (behavior or {}),
    }
    confounds = source | {"columns": ["age", "sex", "site"]} | (confounds or {})
    return read_study(
        Study.from_settings({"views": views, "confounds": confounds, **settings}, "study")
    )


def write_modified_table(people, column, rows, value):
    modified = people.astype({column: object})
    modified.iloc[rows, modified.columns.get_loc(column)] = value
    modified.to_csv("people.tsv", sep="\t")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(
    separators=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", " .", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from(
        ["", "\n\n", "Thickness\n", "Thickness, wave 1\n", "# exported today, by the lab\n"]
    ),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    missing_text=st.sampled_from(["n/a", "NA", ".", "NaN"]),
)
def test_common_text_dialects_give_equal_data(
    tables, separators, encoding, newline, preamble, quoting, missing_text
):
    brain = tables[0].copy()
    brain.iloc[5, 1] = np.nan
    text = (
        preamble
        + brain.to_csv(
            sep=separators[0], decimal=separators[1], quoting=quoting, na_rep=missing_text
        )
        + "\n"
    )
    Path("brain.csv").write_bytes(text.replace("\n", newline).encode(encoding))
    reading = read_example_study()
    assert reading.data["brain"].equals(brain.dropna())
    assert reading.excluded == {"no value for parietal": ["005"]}


def test_join_coding_and_exclusions(tables):
    brain, people = tables
    brain.iloc[2:].to_csv("brain.csv")
    people.iloc[10:20, 4] = people["sex"].iloc[10:20].str.lower() + " "
    write_modified_table(people, "iq", [1, 7], "-9999.0")
    reading = read_example_study(
        input={"missing": [-9999]}, confounds={"columns": ["AGE", "Sex", "site"]}
    )
    assert reading.excluded == {"not in brain.csv": ["000", "001"], "no value for iq": ["007"]}
    confounds = reading.data.confounds["brain"]
    assert_array_equal(confounds["age"], people["age"].drop(["000", "001", "007"]))
    assert [len(confounds[name].cat.categories) for name in ("sex", "site")] == [2, 3]
    assert reading.recoded == ["The value -9999 was read as missing in 2 cells of 'iq'."]


def test_replace_rules_map_or_retain_values(tables):
    write_modified_table(tables[1], "age", [0, 1, 2], ["89+", "999", "old"])
    data = read_example_study(input={"replace": {"89+": 89.5, "999": 999, "OLD": "90"}}).data
    assert data.confounds["brain"]["age"].iloc[:3].tolist() == [89.5, 999, 90]


@pytest.mark.parametrize("cell", ["1,234.5", "1 234.5", "1'234.5", "\uff11234\uff0e5"])
def test_thousands_separators(tables, cell):
    write_modified_table(tables[1], "iq", [0], cell)
    assert read_example_study().data["behavior"]["iq"].iloc[0] == 1234.5


@pytest.mark.parametrize("spelling", ["F.", "\uff26"])
def test_respelled_category_adds_no_level(tables, spelling):
    write_modified_table(tables[1], "sex", [0], spelling)
    sex = read_example_study().data.confounds["brain"]["sex"]
    assert (sex.iloc[0], list(sex.cat.categories)) == ("F", ["F", "M"])


def test_decimal_setting_resolves_ambiguous_mark(tables):
    tables[0].assign(frontal="1,234").round(3).to_csv("brain.csv")
    assert read_example_study(input={"decimal": "."}).data["brain"]["frontal"].iloc[0] == 1234


def test_missing_code_applies_to_one_column(tables):
    write_modified_table(tables[1].assign(iq=np.arange(100) + 50), "age", [3], 99)
    reading = read_example_study(input={"missing": ["Age=99", "-1"]})
    assert reading.excluded == {"no value for age": ["003"]}
    assert reading.recoded[-1] == "The rules for '-1' matched no cell."


def test_amounts_with_units_are_not_categories(tables):
    people = tables[1]
    people.assign(age=[f"{20 + i % 8}y" for i in range(100)]).to_csv("people.tsv", sep="\t")
    with pytest.raises(InputError, match="column 'age', holds text"):
        read_example_study()


def test_reference_error_does_not_suggest_categorical(tables):
    write_modified_table(tables[1], "family", [3], "oops")
    with pytest.raises(InputError, match="--categorical"):
        read_example_study(confounds={"columns": ["family"]})
    with pytest.raises(InputError, match=r"'oops'(?s:.*)categories, write them all as words.$"):
        read_example_study(
            reference={"files": "people.tsv", "columns": "family"}, model={"method": "reference"}
        )


def test_column_shared_by_both_views_raises(tables):
    brain, people = tables
    brain.assign(copy=people["iq"]).to_csv("brain.csv")
    with pytest.raises(InputError, match="'iq' are in both"):
        read_example_study()


def test_by_position_raises_if_ids_conflict(tables):
    with pytest.raises(InputError, match="different orders"):
        read_example_study(input={"by_position": True})
    tables[0].rename_axis("number").to_csv("brain.csv")
    with pytest.raises(InputError, match="'number', looks like subject ids"):
        read_example_study(input={"by_position": True})


def test_default_columns_omit_those_of_other_sections(tables):
    data = read_example_study(
        behavior={"columns": None}, groups={"files": "people.tsv", "columns": "family"}
    ).data
    assert list(data.columns["behavior"]) == ["iq", "memory_a", "memory_b"]
    assert len(data.get_group_strata()) == 50


def test_a_sensitivity_analysis_keeps_the_features_and_narrows_the_subset(tables):
    people = {"files": "people.tsv"}
    narrower = people | {"where": {"age": {"max": 60}}}
    settings = {
        "views": {"brain": {"files": "brain.csv"}, "behavior": people},
        "confounds": people | {"columns": ["sex", "site"]},
        "subset": people | {"where": {"age": {"min": 40}, "family": {"min": 0}}},
        "sensitivity": [{"name": "raw", "no_confounds": True, "subset": narrower}],
    }
    study = Study.from_settings(settings, "study")
    data = read_study(study, study.sensitivity[0]).data
    assert list(data.columns["behavior"]) == ["iq", "memory_a", "memory_b"]
    assert list(data.index) == list(tables[1].query("40 <= age <= 60").index)
    assert not data.confounds


def test_duplicate_column_is_merged_only_if_equal(tables):
    brain, view = tables[0], {"files": ["brain.csv", "more.csv"]}
    brain[["frontal"]].assign(insula=brain["parietal"] ** 2).iloc[::-1].to_csv("more.csv")
    assert list(read_example_study(view).data.columns["brain"]) == [*brain.columns, "insula"]
    (brain[["frontal"]] + 1).to_csv("more.csv")
    with pytest.raises(InputError, match=r"'frontal', in brain\.csv and more\.csv"):
        read_example_study(view)


def test_files_without_ids_are_joined_only_on_request(tables):
    brain, people = tables
    brain.to_csv("brain.csv", index=False)
    people.to_csv("people.tsv", sep="\t")
    with pytest.raises(InputError, match="no evident column of subject ids"):
        read_example_study()
    data = read_example_study(input={"by_position": True}).data
    assert_array_equal(data["brain"], brain)
    assert_array_equal(data["behavior"]["iq"], people["iq"])


def test_row_names_from_r_and_pandas(tables):
    brain, people = (table.rename(index="s{}".format) for table in tables)
    people.reset_index().to_csv("people.tsv", sep="\t")
    for label in ("", False):
        brain.to_csv("brain.csv", index_label=label)
        assert read_example_study().data["brain"].equals(brain)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("age", "89+", 'replace = { "89+" = 89 }'),
        ("iq", "89+", "people.tsv, column 'iq', holds text where numbers are expected: '89+' in 2"),
        ("iq", "inf", "'inf' in 2 rows"),
        ("iq", "(1.5)", "If it is a negative number, save the file with a leading minus sign"),
        ("iq", "1_2", "'1_2' in 2 rows"),
        ("iq", "1,234", 'decimal = ","'),
        ("iq", -9999, "column 'iq', holds -9999 in 2 rows"),
        ("age", 999, 'missing = ["age=999"]'),
        ("site", -9, 'missing = ["site=-9"]'),
        ("sex", "?", 'missing = ["?"]'),
        ("iq", "1e999", "'1e999' in 2 rows"),
        ("family", -999, 'missing = ["-999"]'),
    ],
)
def test_ambiguous_values_raise(tables, column, value, message):
    write_modified_table(tables[1], column, [3, 4], value)
    with pytest.raises(InputError, match=re.escape(message)):
        read_example_study(groups={"files": "people.tsv", "columns": "family"})


@pytest.mark.parametrize(
    ("format_table", "message"),
    [
        (lambda b: pd.concat([b, b.iloc[:1]]).to_csv(), "several rows for '000' .* lines 2, 102"),
        (lambda b: b.rename(index="sub-{}".format).to_csv(), "no subject in common.*'sub-000'"),
        (
            lambda b: b.rename(index=lambda i: "7" if i == "007" else i).to_csv(),
            "'7' where .* '007'",
        ),
        (lambda b: b.to_csv() + "100,1,2\n", "line 102, has 3 cells"),
        (lambda b: b.to_csv() + "100,1,2,3,4,5\n", "line 102, has 6 cells"),
        (lambda b: b.to_csv(header=False), "has no header"),
        (lambda b: b.iloc[:0].to_csv(), "no rows"),
        (lambda b: b.assign(frontal=np.nan).to_csv(), "no value for frontal: 100"),
        (lambda b: b.to_csv().replace("\n050,", '\n050,"'), "line 52, cannot be read"),
        (lambda b: (100 * b).astype(int).to_csv(header=False), "has no header"),
        (lambda b: b.assign(frontal=["1.012", "986"] * 50).to_csv(), "may separate thousands"),
        (lambda b: "", "is empty"),
        (lambda b: "PK\3\4\0\0\0\0\0\1\0", "not plain text"),
    ],
)
def test_malformed_tables_raise(tables, format_table, message):
    Path("brain.csv").write_text(format_table(tables[0]), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_example_study()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"behavior": {"columns": ["memroy_a"]}}, "Did you mean 'memory_a'"),
        ({"behavior": {"colums": ["iq"]}}, r"in \[views.behavior\].*Did you mean 'columns'"),
        ({"brain": {"files": "brian.csv"}}, "Did you mean 'brain.csv'"),
        ({"brain": {"exclude": "frontl"}}, "Did you mean 'frontal'"),
        ({"brain": {"id": "participant"}}, "Did you mean 'participant_id'"),
        ({"brain": {"files": "people.tsv", "columns": "iq"}}, "'iq' are in both"),
        ({"confounds": {"categorical": "sit"}}, "Did you mean 'site'"),
        ({"inference": {"permutations": "many"}}, "inference.permutations is 'many'"),
        ({"model": {"method": "ica"}}, "'ridge', 'ensemble'"),
    ],
)
def test_invalid_study_settings_raise(tables, settings, message):
    with pytest.raises(InputError, match=message):
        read_example_study(**settings)


def test_subset_other_than_excludes_a_level(tables):
    people = tables[1]
    site = str(people["site"].iloc[0])
    reading = read_example_study(
        subset={"files": "people.tsv", "where": {"site": {"other_than": site}}}
    )
    assert set(reading.data.index) == set(people.index[people["site"].astype(str) != site])


def test_totals_row_is_skipped(tables):
    expected = read_example_study().data["brain"]
    Path("brain.csv").write_text(tables[0].to_csv() + "Total,250,260,270,280\n")
    assert read_example_study().data["brain"].equals(expected)


def read_copies(directory, first, second, first_id=None, second_id=None):
    """Join two tables whose column `value` is equal in corresponding rows, and return the views."""
    views = {}
    for name, table, id_names in (("a", first, first_id), ("b", second, second_id)):
        scaled_table = table.assign(value=table["value"] ** (1 + (name == "b")))
        scaled_table.to_csv(directory / f"{name}.csv", index=False)
        views[name] = {"files": str(directory / f"{name}.csv"), "columns": ["value"]}
        views[name] |= {"id": id_names} if id_names else {}
    data = read_study(Study.from_settings({"views": views}, "study")).data
    assert_array_equal(data.arrays["a"] ** 2, data.arrays["b"])
    return data


def make_runs():
    keys = pd.MultiIndex.from_product([range(101, 113), [1, 2], [1, 2]])
    return keys.to_frame(index=False, name=["subject", "visit", "session"]).assign(value=range(48))


def test_id_lists_in_different_orders_join_by_name(tmp_path):
    ids = ["subject", "visit", "session"], ["subject", "session", "visit"]
    assert len(read_copies(tmp_path, make_runs(), make_runs(), *ids)) == 48


def test_shared_visit_column_is_preferred(tmp_path):
    table = make_runs().query("session == 2")
    first = table.query("visit == 1")[["subject", "session", "visit", "value"]]
    assert len(read_copies(tmp_path, first, table.drop(columns="session"))) == 12


def test_second_nda_id_is_not_a_feature(tables):
    brain = tables[0].rename_axis("subjectkey")
    brain.assign(src_subject_id="NDAR_" + brain.index).to_csv("brain.csv")
    assert list(read_example_study().data["brain"].columns) == list(brain.columns)
