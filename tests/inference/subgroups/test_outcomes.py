"""`outcome_test`, against ordinary least squares."""

import numpy as np
import pandas as pd
import pytest

import covary

MODEL = covary.PLS(1, prepare=covary.Prepare(expand_confounds=False))
OPTIONS = {"n_resamples": 199, "random_state": 0, "n_jobs": 1}


def simulate_study(count=300):
    rng = np.random.default_rng(0)
    index = pd.Index([f"s{number}" for number in range(count)])
    factor, age = rng.normal(size=(2, count, 1))
    views = {v: pd.DataFrame(factor + age + rng.normal(size=(count, 3)), index) for v in "xy"}
    outcomes = {
        "later": factor[:, 0] + rng.normal(size=count),
        "aged": 2 * age[:, 0] + rng.normal(size=count),
        "diagnosis": np.where(factor[:, 0] + rng.normal(size=count) > 0.5, "patient", "control"),
        "subtype": rng.integers(3, size=count),
    }
    confounds = pd.DataFrame({"age": age[:, 0]}, index)
    return covary.Views(views, confounds=confounds), pd.DataFrame(outcomes, index)


def test_effects_equal_least_squares_in_the_subjects_with_the_outcome():
    data, outcomes = simulate_study()
    outcomes = outcomes.iloc[:40:-1]
    result = covary.outcome_test(MODEL, data, outcomes, categorical=["subtype"], **OPTIONS)
    table = result.to_frame().query("view == 'x'")
    assert table["level"].fillna("").tolist() == ["", "", "patient", "0", "1", "2"]
    assert (table["p"] < 0.05).tolist() == [True, False, True, False, False, False]
    assert (table["n"] == 259).all()
    score, is_patient = (
        result.scores["x"].loc[outcomes.index, 1],
        outcomes["diagnosis"] == "patient",
    )
    design = np.column_stack([is_patient, np.ones(259), data.confounds["x"].loc[outcomes.index]])
    slopes, (squares,), *_ = np.linalg.lstsq(design, score)
    d, row = slopes[0] / np.sqrt(squares / 256), table.iloc[2]
    t = d / np.sqrt(np.linalg.inv(design.T @ design)[0, 0])
    assert (row["d"], row["r"]) == pytest.approx((d, t / np.sqrt(t**2 + 256)))
    assert row["n_level"] == is_patient.sum()
    normal_error = np.sqrt((d / t) ** 2 + d**2 / 512)
    assert row["d_high"] - row["d_low"] == pytest.approx(3.92 * normal_error, rel=0.12)
    width = np.arctanh(table["r_high"]) - np.arctanh(table["r_low"])
    np.testing.assert_allclose(width, 3.92 / np.sqrt(255), rtol=0.2)
    assert np.isnan(table["d"].iloc[0])


def test_repeated_rows_do_not_narrow_the_intervals():
    data, outcomes = simulate_study(100)
    rows = np.arange(100).repeat(3)
    views = {view: values[rows] for view, values in data.arrays.items()}
    repeated = covary.Views(views, confounds=data.confounds["x"].to_numpy()[rows], groups=rows)
    values = outcomes["aged"].to_numpy()
    tables = [
        covary.outcome_test(MODEL, data, values, **OPTIONS).table,
        covary.outcome_test(MODEL, repeated, {"aged": values[rows]}, **OPTIONS).table,
    ]
    np.testing.assert_allclose(*(table["r_high"] - table["r_low"] for table in tables), rtol=0.15)


def test_confounds_of_one_name_in_each_view_are_both_removed():
    data, outcomes = simulate_study()
    other = pd.DataFrame({"age": np.random.default_rng(1).normal(size=300)}, data.index)
    data = covary.Views(
        {v: data[v] for v in "xy"}, confounds={"x": other, "y": data.confounds["x"]}
    )
    assert covary.outcome_test(MODEL, data, outcomes["aged"], **OPTIONS).table["p"].min() > 0.05


@pytest.mark.parametrize(
    ("build_outcomes", "message"),
    [
        (
            lambda data: (5 - 2 * data["y"][1][20:]).rename("iq"),
            "'iq' is the feature 1 of view 'y'",
        ),
        (lambda data: data.confounds["x"], "'age' equals a confound"),
        (lambda data: pd.Series(data.index, data.index), "300 levels"),
        (lambda data: np.ones(300), "fewer than two distinct"),
        (lambda data: np.arange(299.0), "299"),
        (lambda data: pd.Series(np.arange(300.0)), "row numbers"),
        (lambda data: np.append(np.arange(299.0), np.inf), "infinite"),
        (lambda data: np.append(np.arange(295.0), [-9999] * 5), "-9999"),
    ],
)
def test_invalid_outcomes_are_rejected(build_outcomes, message):
    data, _ = simulate_study()
    with pytest.raises(covary.InputError, match=message):
        covary.outcome_test(MODEL, data, build_outcomes(data), **OPTIONS)
