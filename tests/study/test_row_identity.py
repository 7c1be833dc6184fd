"""Rows are joined by subject and visit, and no error hint would pair different subjects."""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from covary import InputError
from covary.cli.arguments import parse_id_columns, parse_source
from covary.study.loading.reader import read_study
from covary.study.schema import Study

SUBJECTS = [f"sub-{number:02d}" for number in range(12)]
VIEWS = {"a": {"files": "a.csv"}, "b": {"files": "b.csv"}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_long_table(visit_name="session_id", visits=("ses-1", "ses-2"), subject_name="subject"):
    """Return a table whose `value` is 10 * the subject's number + the visit's number."""
    rows = [
        (subject, visit, 10.0 * subject_number + visit_number)
        for subject_number, subject in enumerate(SUBJECTS)
        for visit_number, visit in enumerate(visits)
    ]
    return pd.DataFrame(rows, columns=[subject_name, visit_name, "value"])


def write_views(first, second):
    """Write a.csv, and b.csv in another order with 0.5 added to `value`."""
    first.to_csv("a.csv", index=False)
    second = second.assign(value=second["value"] + 0.5)
    second.sample(frac=1, random_state=0).to_csv("b.csv", index=False)


def read_files(views=VIEWS, **settings):
    return read_study(Study.from_settings({"views": views, **settings}, "study"))


def assert_aligned(data, row_count):
    assert len(data) == row_count
    assert_array_equal(data.arrays["a"] + 0.5, data.arrays["b"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            ("eventname", ["baseline_year_1", "2_year"]),
            ("EventName", ["Baseline_Year_1", "2_year"]),
        ),
        (("VISCODE", ["bl", "m06", "m12"]), ("VISCODE2", ["bl", "m06", "m12"])),
        (("session_id", ["ses-01", "ses-02"]), ("visit", [1, 2])),
        (("session_id", ["ses-year1", "ses-year2"]), ("redcap_event_name", ["year_1", "year_2"])),
    ],
)
def test_long_tables_join_by_visit_and_group_by_subject(first, second):
    write_views(make_long_table(*first), make_long_table(*second))
    data = read_files().data
    assert_aligned(data, 12 * len(first[1]))
    assert_array_equal(data.group_codes(), data.arrays["a"][:, 0] // 10)


@pytest.mark.parametrize("seed", range(10))
def test_join_of_random_visits_equals_pandas_merge(seed):
    table = make_long_table(visits=["bl", "m06", "m12"], visit_name="VISCODE")
    first, second = (table.sample(frac=0.8, random_state=2 * seed + n) for n in range(2))
    write_views(first, second)
    expected = first.merge(second)
    reading = read_files()
    assert_aligned(reading.data, len(expected))
    assert set(reading.data.index) == set(expected["subject"] + "_" + expected["VISCODE"])
    assert reading.n_excluded == len(first.merge(second, how="outer")) - len(expected)


def test_id_list_names_unrecognised_visit_columns():
    table = make_long_table("occasion", ["pre", "post"], "person")
    write_views(table, table)
    with pytest.raises(InputError, match="list the subject's and the visit's column as `id`"):
        read_files(
            {name: view | {"columns": "value"} for name, view in VIEWS.items()},
            input={"id": "person"},
        )
    data = read_files(input={"id": parse_id_columns("person,occasion")}).data
    assert_aligned(data, 24)
    assert len(data.get_group_strata()) == 12


@pytest.mark.parametrize("visit_column", [{}, {"session_id": "ses-1"}])
def test_subject_level_confounds_apply_to_every_visit(visit_column):
    write_views(make_long_table(), make_long_table())
    people = pd.DataFrame({"subject": SUBJECTS, "age": np.arange(12.0) + 20, **visit_column})
    people.to_csv("people.csv", index=False)
    reading = read_files(confounds={"files": "people.csv", "columns": "age"})
    assert_aligned(reading.data, 24)
    assert_array_equal(reading.data.confounds["a"], reading.data.arrays["a"] // 10 + 20)
    assert reading.warning_messages == [
        "people.csv: Each subject's row is used for all of their visits."
    ]


def test_visit_column_is_a_default_confound_but_not_a_default_feature():
    write_views(make_long_table("wave", [1, 2]), make_long_table("wave", [1, 2]))
    make_long_table("wave", [1, 2]).drop(columns="value").to_csv("waves.csv", index=False)
    data = read_files(confounds={"files": "waves.csv"}).data
    assert (list(data.columns["a"]), list(data.confounds["a"])) == (["value"], ["wave"])


def test_view_without_visits_is_repeated_only_on_request():
    table = make_long_table()
    write_views(table, table[::2].drop(columns="session_id"))
    with pytest.raises(
        InputError, match=r'does not say to which visit(?s:.*)"subject", "session_id"'
    ):
        read_files()
    data = read_files(input={"id": ["subject", "session_id"]}).data
    assert_array_equal(data.arrays["a"] // 10, data.arrays["b"] // 10)
    assert (len(data), len(data.get_group_strata())) == (24, 12)


def test_view_with_one_row_per_subject_selects_its_visit():
    table = make_long_table()
    write_views(table, table.sample(frac=1, random_state=1).drop_duplicates("subject"))
    data = read_files().data
    assert_aligned(data, 12)
    assert (list(data.index), data.groups) == (SUBJECTS, None)


def test_rows_of_different_visits_are_excluded_unless_id_is_the_subject_alone():
    table = make_long_table()
    write_views(table[::2], table.iloc[[1, 3, *range(4, 24, 2)]])
    reading = read_files()
    assert_aligned(reading.data, 10)
    assert reading.excluded == {"not in b.csv at the same visit": SUBJECTS[:2]}
    views = {name: view | {"columns": "value"} for name, view in VIEWS.items()}
    assert len(read_files(views, input={"id": parse_id_columns("subject,")}).data) == 12


def test_files_of_two_single_visits_join_by_subject():
    table = make_long_table()
    write_views(table[::2], table[1::2])
    reading = read_files()
    assert_array_equal(reading.data.arrays["a"] + 1.5, reading.data.arrays["b"])
    assert "joined by subject alone" in reading.warning_messages[0]


def test_long_tables_with_unrelated_visit_labels_raise():
    write_views(make_long_table(), make_long_table("eventname", ["baseline", "year 2"]))
    with pytest.raises(
        InputError, match=r"same visit for 0 of their 12.*'session_id'.*'eventname'"
    ):
        read_files()


def test_sensitivity_subset_keeps_the_ids_of_visits():
    write_views(make_long_table(), make_long_table())
    subset = {"files": "a.csv", "where": {"session_id": "ses-2"}}
    study = Study.from_settings(
        {"views": VIEWS, "sensitivity": [{"name": "later", "subset": subset}]}, ""
    )
    data = read_study(study, study.sensitivity[0]).data
    assert_aligned(data, 12)
    assert list(data.index) == [f"{subject}_ses-2" for subject in SUBJECTS]


@pytest.mark.parametrize(
    ("template", "settings"), [("{}_{}", {}), ("/fs/{}_{}.long", {"id_pattern": "sub-[0-9]+"})]
)
def test_session_inside_an_id_joins_a_visit_column(template, settings):
    table = make_long_table()
    ids = list(map(template.format, table["subject"], table["session_id"]))
    write_views(table.assign(subject=ids).drop(columns="session_id"), table)
    assert_aligned(read_files(input=settings).data, 24)


@pytest.mark.parametrize("step", [1, 3])
def test_scans_join_a_long_table_by_session(step):
    table = make_long_table()
    table.to_csv("b.csv", index=False)
    for subject, session, value in table[::step].itertuples(index=False):
        image = nib.Nifti1Image(np.full((2, 2, 2), value + 0.5, "f4"), np.eye(4))
        image.to_filename(f"{subject}_{session}_gm.nii")
    data = read_files(VIEWS | {"a": {"files": "*_gm.nii"}}).data
    assert len(data) == 24 // step
    assert_allclose(data.arrays["a"][:, 0], data.arrays["b"][:, 0] + 0.5)


def test_join_by_position_checks_visits_and_groups_subjects():
    table = make_long_table("visit", [1, 2])
    table.to_csv("a.csv", index=False)
    table.assign(value=table["value"] + 0.5).to_csv("b.csv", index=False)
    data = read_files(input={"by_position": True}).data
    assert_aligned(data, 24)
    assert_array_equal(data.group_codes(), np.arange(24) // 2)
    table.assign(visit=3 - table["visit"]).to_csv("b.csv", index=False)
    with pytest.raises(InputError, match=r"differ in 'visit' \(see line 2\)"):
        read_files(input={"by_position": True})


def test_join_by_position_compares_differently_spelled_ids():
    table = make_long_table()[::2].drop(columns="session_id")
    write_views(table, table.assign(subject=table["subject"].str[4:]))
    with pytest.raises(InputError, match="different orders"):
        read_files(input={"by_position": True})


def test_adni_tables_never_join_by_row_number():
    table = pd.DataFrame({"RID": range(2, 14), "PTID": SUBJECTS, "value": np.arange(12.0)})
    first, second = (rows.assign(ID=range(1, 13)) for rows in (table, table[::-1]))
    write_views(first, second)
    assert_aligned(read_files().data, 12)
    views = {name: view | {"columns": "value"} for name, view in VIEWS.items()}
    with pytest.raises(InputError, match="would pair rows whose 'RID' differs"):
        read_files(views, input={"id": "ID"})
    write_views(first[["ID", "value"]], second)
    with pytest.raises(InputError, match="'ID', which numbers its rows"):
        read_files()


@pytest.mark.parametrize(
    ("first_ids", "second_ids", "unsafe_option"),
    [
        ({"subject": "patient{:02d}"}, {"subject": "control{:02d}"}, "--id-pattern"),
        ({"id": "{}", "subject": "s{}"}, {"subject": "s{}"}, "--id=id"),
        ({"row": "{}"}, {"subject": "s{}"}, "--id=row"),
        ({"record_id": "{}"}, {"subject": "{}0"}, "--min-overlap"),
    ],
)
def test_error_hints_do_not_pair_different_subjects(first_ids, second_ids, unsafe_option):
    tables = [
        pd.DataFrame({name: [form.format(n) for n in range(1, 13)] for name, form in ids.items()})
        for ids in (first_ids, second_ids)
    ]
    write_views(*(table.assign(value=np.arange(12.0)) for table in tables))
    with pytest.raises(InputError, match=r"a\.csv") as raised:
        read_files()
    assert unsafe_option not in str(raised.value)


def test_parcid_only_tables_get_the_default_names_only_together(rng):
    values = rng.normal(2.5, 0.2, (2, 12, 2)).round(3)
    for hemisphere, matrix in zip(("lh", "rh"), values, strict=True):
        table = pd.DataFrame(matrix, SUBJECTS, ["G_cuneus", "S_central"]).assign(eTIV=range(5, 17))
        table.to_csv(f"{hemisphere}.csv", index_label=f"{hemisphere}.aparc.a2009s.thickness")
    pd.DataFrame({"subject": SUBJECTS, "iq": rng.normal(size=12)}).to_csv("b.csv", index=False)
    brain = read_files(VIEWS | {"a": {"files": ["lh.csv", "rh.csv"]}}).data["a"]
    assert_array_equal(brain["rh_S_central_thickness"], values[1, :, 1])
    assert (brain.shape[1], brain.columns[2]) == (5, "eTIV")
    assert read_files(VIEWS | {"a": {"files": "lh.csv"}}).data.columns["a"][0] == "G_cuneus"


def test_check_reads_symlinks_and_reports_visits(covary):
    write_views(make_long_table(), make_long_table())
    pd.read_csv("b.csv").to_parquet("MD5E-s12--9f")
    Path("b.parquet").symlink_to("MD5E-s12--9f")
    Path("study.toml").write_text('views.a.files = "a.csv"\nviews.b.files = "b.parquet"\n')
    assert re.search(r"b\.parquet: Parquet.*visits in 'session_id'", covary("check", "study.toml"))


@pytest.mark.parametrize(
    ("spec", "name", "section"),
    [
        ("k=v/10:30/a.csv:x,y", None, {"files": ["k=v/10:30/a.csv"], "columns": ["x", "y"]}),
        ("brain=k=v/10:30/a.csv", "brain", {"files": ["k=v/10:30/a.csv"]}),
        ("k=v/10:30/*.csv", None, {"files": ["k=v/10:30/*.csv"]}),
        ("k=absent.csv:x:y", "k", {"files": ["absent.csv"], "columns": ["x:y"]}),
    ],
)
def test_paths_can_contain_separators(spec, name, section):
    Path("k=v/10:30").mkdir(parents=True)
    Path("k=v/10:30/a.csv").touch()
    assert parse_source(spec) == (name, section)
