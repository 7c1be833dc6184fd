"""Tables that write the same subject or visit in different ways are joined correctly."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from covary import InputError
from covary.study.loading.reader import read_study
from covary.study.schema import Study

NUMBERS, VISITS = np.repeat(np.arange(10, 22), 2), np.tile([1, 2], 12)
SITE_AND_SUBJECT = {"id": ["site", "subject"]}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_table(**templates):
    """Return 12 subjects with two visits. A template takes the subject's and the visit's number."""
    columns = {name: list(map(text.format, NUMBERS, VISITS)) for name, text in templates.items()}
    return pd.DataFrame(columns).assign(value=10.0 * NUMBERS + VISITS)


def join_files(first, second, labels=None, **settings):
    """Read `first`, as an SPSS file if it has `labels`, and `second` with 0.5 added."""
    if labels:
        pyreadstat.write_sav(first, "a.sav", variable_value_labels={"visit": labels})
    else:
        first.to_csv("a.csv", index=False)
    if not settings.get("input", {}).get("by_position"):
        second = second.sample(frac=1, random_state=0)
    second.assign(value=second["value"] + 0.5).to_csv("b.csv", index=False)
    views = {"a": {"files": "a.sav" if labels else "a.csv"}, "b": {"files": "b.csv"}}
    return read_study(Study.from_settings({"views": views, **settings}, "study"))


def assert_joined(data, row_count, subject_count):
    assert data.arrays["a"].shape == (row_count, 1)
    assert_array_equal(data.arrays["a"] + 0.5, data.arrays["b"])
    assert (row_count if data.groups is None else len(data.get_group_strata())) == subject_count


@pytest.mark.parametrize(
    ("long_id", "columns"),
    [
        ("sub-{0}_ses-{1}.long.sub-{0}", {"subject": "sub-{0}", "session_id": "ses-{1}"}),
        ("sub-{0}_ses-{1}.long.sub-{0}_base", {"subject": "sub-{0}_ses-{1}"}),
        ("S{0}_tp{1}.long.S{0}_template", {"subject": "S{0}", "visit": "{1}"}),
        ("OAS_{0}_MR{1}.long.OAS_{0}", {"subject": "OAS_{0}_MR{1}", "visit": "{1}"}),
        ("x{1}{0}.long.P{0}", {"subject": "x{1}{0}.long.P{0}"}),
    ],
)
def test_freesurfer_longitudinal_ids(long_id, columns):
    first = make_table(**{"lh.aparc.thickness": long_id})
    assert_joined(join_files(first, make_table(**columns)).data, 24, 12)


def test_longitudinal_template_matches_subject_level_confounds():
    pd.DataFrame({"subject": [f"P{n}" for n in NUMBERS[::2]], "age": NUMBERS[::2]}).to_csv(
        "people.csv", index=False
    )
    tables = make_table(subject="x{1}{0}.long.P{0}"), make_table(subject="x{1}{0}")
    data = join_files(*tables, confounds={"files": "people.csv"}).data
    assert_joined(data, 24, 12)
    assert_array_equal(data.confounds["a"], data.arrays["a"] // 10)


@pytest.mark.parametrize("by_position", [False, True])
def test_subjects_numbered_within_sites_are_different_people(by_position):
    table = make_table(site="{1}", subject="{0}")
    confounds = {"files": "a.csv", "columns": "site"}
    settings = SITE_AND_SUBJECT | {"by_position": by_position}
    data = join_files(table, table, input=settings, confounds=confounds).data
    assert_joined(data, 24, 24)
    assert_array_equal(data.confounds["a"].astype(int), data.arrays["a"] % 10)


def test_compound_ids_have_visits():
    table = make_table(visit="{1}").assign(site=NUMBERS % 2, subject=NUMBERS // 2)
    assert_joined(join_files(table, table, input=SITE_AND_SUBJECT).data, 24, 12)


def test_file_without_the_site_needs_unambiguous_ids():
    table = make_table(site="c{1}", subject="{0}")
    compound_table = make_table(subject="c{1}_{0}")
    assert_joined(join_files(table, compound_table, input=SITE_AND_SUBJECT).data, 24, 24)
    subject_table = table[::2].drop(columns="site")
    assert_joined(join_files(table[::2], subject_table, input=SITE_AND_SUBJECT).data, 12, 12)
    with pytest.raises(InputError, match=r"b\.csv does not say to which site or family"):
        join_files(table, subject_table, input=SITE_AND_SUBJECT)


@pytest.mark.parametrize("template", ["SUB-{0}", "Sub {0}", "sub_{0}"])
def test_ids_in_another_case_or_with_other_separators(template):
    reading = join_files(make_table(subject="sub-{0}")[::2], make_table(subject=template)[::2])
    assert_joined(reading.data, 12, 12)
    assert reading.warning_messages == [
        f"b.csv: Ids such as {template.format(10)!r} were read as 'sub-10'."
    ]


def test_case_sensitive_ids_are_not_respelled():
    first, second = make_table(subject="ab{0}")[::2], make_table(subject="AB{0}")[::2]
    first.loc[2, "subject"] = "aB10"
    with pytest.raises(InputError, match="Write the ids the same way"):
        join_files(first, second)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Baseline", "Follow-up"], None),
        (["pre", "post"], None),
        (["Visit 1", "Visit 2"], None),
        (["bl", "m06", "m12"], None),
        (["post", "pre"], "same visit for 0"),
        (["month 12", "month 6"], "same visit for 0"),
        (["Wave 2", "Wave 3"], "either the codes or the value labels"),
    ],
)
def test_labelled_visits_match_numeric_visits(labels, message):
    table, labels = make_table(subject="S{0}").assign(visit=VISITS), dict(enumerate(labels, 1))
    if message is None:
        assert_joined(join_files(table, table, labels).data, 24, 12)
    else:
        with pytest.raises(InputError, match=message):
            join_files(table, table, labels)
