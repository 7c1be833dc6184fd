import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from covary import CCA, InputError, Views


@pytest.fixture
def frames(xy):
    ids = [f"s{i}" for i in range(100)]
    return pd.DataFrame(xy[0], ids, list("abcd")), pd.DataFrame(xy[1], ids, list("uvw"))


def test_all_tables_are_matched_by_index(frames, rng):
    x, y = frames
    age = pd.Series(rng.normal(size=100), x.index, name="age")
    extra = pd.concat([age, pd.Series({"other": 1.0}, name="age")]).iloc[::-1]
    data = Views({"x": x, "y": y.sample(frac=1, random_state=0)}, confounds=extra, groups=extra)
    assert data["y"].equals(y)
    assert_array_equal(data.confounds["x"]["age"], age)
    assert_array_equal(data.groups["age"], age)
    assert_allclose(CCA().fit(x, y.iloc[::-1]).correlations_, CCA().fit(x, y).correlations_)
    assert list(data[(age > 0).iloc[::-1]].index) == list(age.index[age > 0])


def test_unmatched_subjects_are_named(frames):
    x, y = frames
    with pytest.raises(InputError, match=r"'y' lacks 1 subject \('s0'\)"):
        Views({"x": x, "y": y.iloc[1:]})
    with pytest.raises(InputError, match=r"'x' lacks 1 subject \('s0'\)"):
        Views({"x": x.iloc[1:], "y": y})
    with pytest.raises(InputError, match="repeats the subjects 's1'"):
        Views({"x": x, "y": y.rename(index={"s0": "s1"})})
    with pytest.raises(InputError, match="groups has no index"):
        Views({"x": x, "y": y.iloc[::-1]}, groups=np.arange(100))
    with pytest.raises(InputError, match=r"100 rows but .* has 99"):
        CCA().fit(x.to_numpy(), y.to_numpy()[1:])


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_missing_and_infinite_values_are_located(frames, invalid_value):
    x, y = frames
    y.loc["s7", "v"] = invalid_value
    with pytest.raises(InputError, match=r"'y', column 'v'.*'s7'.*dropna"):
        CCA().fit(Views({"x": x, "y": y}))
    with pytest.raises(InputError, match=r"confounds, column 'v'.*'s7'"):
        CCA().fit(Views({"x": x, "y": y[["u"]]}, confounds=y[["v"]]))


def test_dropna_checks_features_confounds_and_groups(frames):
    x, y = frames
    x = x.astype("Float64")
    x.iloc[0, 0] = pd.NA
    site = ["a", None] + ["a", "b"] * 49
    family = [1, 1, np.nan, *range(97)]
    assert list(Views({"x": x, "y": y}, confounds=site, groups=family).dropna().index) == list(
        x.index[3:]
    )


def test_text_in_numeric_feature_or_confound_raises(frames):
    x, y = frames
    age = pd.Series([*range(99), "89+"], x.index, name="age")
    with pytest.raises(InputError, match=r"'y', column 'age', holds text \('89\+'\)"):
        Views({"x": x, "y": age})
    with pytest.raises(InputError, match=r"'age' looks like numbers.*'89\+'"):
        Views({"x": x, "y": y}, confounds=age.astype(str))


def test_categorical_confounds_are_inferred(xy):
    codes = np.arange(100) % 4
    table = pd.DataFrame({"SITE_ID": codes, "composite": codes, "arm": codes, "sex": codes > 1})
    table["scanner_age"] = codes + 0.5
    dtypes = Views({"x": xy[0]}, confounds=table, categorical=["arm"]).confounds["x"].dtypes
    assert list(dtypes.index[dtypes == "category"]) == ["SITE_ID", "arm", "sex"]
    with pytest.raises(InputError, match="Did you mean 'arm'"):
        Views({"x": xy[0]}, confounds=table, categorical=["armm"])


@pytest.mark.parametrize(
    ("views", "options", "message"),
    [
        ([np.ones((5, 2))] * 2, {}, "by name"),
        ({"a": np.ones(5)}, {"confounds": np.ones((5, 2, 2))}, "one row per subject"),
        ({"a": np.ones((5, 0))}, {}, "no columns"),
        ({"a": np.ones((5, 2), complex)}, {}, "complex"),
        ({"a": pd.DataFrame(np.ones((5, 2)), columns=["p", "p"])}, {}, "several columns named 'p'"),
        ({"brain": np.ones((5, 2))}, {"confounds": {"brian": np.ones(5)}}, "Did you mean 'brain'"),
    ],
)
def test_invalid_input_raises(views, options, message):
    with pytest.raises(InputError, match=message):
        Views(views, **options)


def test_folds_keep_groups_intact_and_balance_strata(xy):
    family, site = np.arange(100) // 2, np.arange(100) // 50
    data = Views({"x": xy[0], "y": xy[1]}, groups=family, strata=site)
    folds = list(data.splitter().split(data))
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(100))
    for train, test in folds:
        assert not set(family[train]) & set(family[test])
        assert np.bincount(site[test]).tolist() == [10, 10]


def test_without_matches_the_full_view_name(xy):
    assert Views({"mri": xy[0], "fmri": xy[1]}).without("fmri").names == ["mri"]


def test_duplicate_ids_of_unused_subjects_are_ignored():
    ages = pd.Series([1.0, 2, 3, 4], ["none", "b", "none", "a"], name="age")
    data = Views({"x": pd.Series([5.0, 6], ["a", "b"])}, confounds=ages)
    assert data.confounds["x"]["age"].tolist() == [4, 2]
