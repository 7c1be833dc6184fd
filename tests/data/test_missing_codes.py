"""Missing codes are detected in every reader, and real values are not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from covary import CovaryWarning, InputError, Views, read_table
from covary.data.columns.missing_codes import find_missing_codes


@pytest.fixture
def write_column(tmp_path):
    def write_file(name, values, id_name="subject"):
        index = pd.Index([f"s{number}" for number in range(len(values))], name=id_name)
        pd.DataFrame({name: values}, index).to_csv(tmp_path / "t.csv")
        return tmp_path / "t.csv"

    return write_file


@pytest.mark.parametrize(
    ("name", "scale", "codes"),
    [
        ("CDGLOBAL", [0, 0.5, 1, 2], [-4, -1]),
        ("PTGENDER", [1, 2], [-4]),
        ("smoker", [0, 1], [-3]),
        ("f.2443.0.0", [0, 1], [-1]),
        ("p1200_i0", [1, 2, 3], [-3, -1]),
        ("education", range(8, 21), [-2, -1]),
        ("income", range(1, 11), [777, 999]),
        ("sleep_minutes", range(0, 1441, 30), [777, 999]),
        ("mood", range(5), [444, 555, 888]),
        ("agreement", range(1, 6), [9]),
        ("ever_smoked", [1, 2], [7, 9]),
        ("stroke", [0, 1], [9, 99]),
        ("weight", range(400, 1100, 7), [9995, 9996, 9999]),
    ],
)
def test_all_codes_of_a_column_are_named(write_column, name, scale, codes):
    values = np.append(np.resize(scale, 100), np.repeat(codes, 3)).astype(float)
    path, pattern = write_column(name, values), " and ".join(f"{c} in 3 rows" for c in codes)
    with pytest.raises(InputError, match=f"'{name}', holds {pattern},"):
        read_table(path, name)
    with pytest.raises(InputError, match=f"'{name}', holds {pattern},"):
        Views({"a": pd.Series(values, name=name)})
    expected = np.where(np.arange(len(values)) < 100, values, np.nan)
    assert_array_equal(read_table(path, name, missing=codes)[name], expected)


@pytest.mark.parametrize("levels", [[1, 2], ["Male", "Female"]])
def test_negative_code_is_not_a_category(write_column, levels):
    with pytest.raises(InputError, match="holds -4 in 1 row"):
        read_table(write_column("sex", [*levels * 10, -4]), "sex", categorical="sex")


ORDINARY_COLUMNS = {
    "score": lambda rng, n: np.append(rng.normal(size=n).round(1), -4),
    "errors": lambda rng, n: rng.poisson(rng.uniform(0.3, 20), n),
    "rt_ms": lambda rng, n: np.append(rng.lognormal(6.1, 0.15, n).round(), 999),
    "duration": lambda rng, n: np.append(rng.lognormal(6.6, 0.3, n).round(), 999),
    "iq": lambda rng, n: rng.normal(100, 15, n).round(),
    "percentile": lambda rng, n: rng.integers(1, 100, n),
    "rating": lambda rng, n: rng.integers(-3, 4, n),
    "balance": lambda rng, n: rng.normal(0, rng.uniform(1, 8), n).round(),
    "mmse_change": lambda rng, n: rng.normal(6, 3, n).round(),
    "contrast": lambda rng, n: rng.choice([-3, -1, 1, 3], n),
}


@pytest.mark.parametrize("name", ORDINARY_COLUMNS)
def test_false_alarm_rate_on_ordinary_columns(rng, name):
    columns = (ORDINARY_COLUMNS[name](rng, n) for n in rng.integers(60, 500, 200))
    assert sum(bool(find_missing_codes(column.astype(float), name)) for column in columns) <= 1


@pytest.mark.parametrize(
    ("id_name", "name"),
    [
        ("rh.aparc.a2009s.area", "rh_S_interm_prim-Jensen_area"),
        ("lh.aparc.volume", "entorhinal"),
        ("Measure:volume", "Left-Hippocampus"),
        ("subject", "lh_insula_thickness"),
        ("subject", "Lh Insula Thickness"),
        ("subject", "Left Hippocampus"),
        ("subject", "smri_thick_cdk_cuneuslh"),
        ("subject", "smri_vol_scs_hpuslh"),
        ("Measure:volume", "3rd-Ventricle"),
        ("Measure:volume", "TotalGrayVol"),
        ("SubjID", "Lhippo"),
        ("RID", "ST24TA"),
    ],
)
def test_freesurfer_zero_is_missing(write_column, id_name, name):
    values = np.append(np.linspace(2, 3, 20).round(2), 0)
    path = write_column(name, values, id_name)
    with pytest.warns(CovaryWarning, match="0 was read as missing in 1 cell"):
        assert_array_equal(read_table(path)[name], [*values[:-1], np.nan])
    assert_array_equal(read_table(path, replace={f"{name}=0": 0})[name], values)
    with pytest.raises(InputError, match=f"'{name}', holds 0 in 1 row"):
        Views({"a": pd.read_csv(path, index_col=0)})


@pytest.mark.parametrize(
    ("id_name", "name", "values"),
    [
        ("Measure:volume", "Left-vessel", [0, 30, 31, 35]),
        ("Measure:volume", "Right-Inf-Lat-Vent", [0, 1, 5, 267]),
        ("lh.aparc.foldind", "lh_cuneus_foldind", [0, 30, 31, 35]),
        ("lh.aparc.thickness", "is_patient", [0, 1, 1, 1]),
        ("lh.aparc.volume", "lh_unknown_volume", [0, 0, 0, 0]),
        ("subject", "lh_insula_volume", [0, 3, 250, 4000]),
        ("subject", "lh_insula_thickness", [0, -0.1, 0.1, 0.1]),
    ],
)
def test_measured_zero_is_retained(write_column, id_name, name, values):
    table = read_table(write_column(name, values * 5, id_name))
    assert_array_equal(Views({"a": table})["a"][name], values * 5)


@pytest.mark.parametrize(
    ("id_name", "name", "scale", "codes"),
    [
        ("subject", "AV45", np.linspace(0.8, 2, 50), [-1]),
        ("subject", "CDGLOBAL", [0, 0.5, 1, 2], [-1]),
        ("RID", "FAQFINAN", range(6), [-1]),
        ("PTID", "GDSATIS", [0, 1], [-1]),
        ("eid", "n_1920_0_0", [0, 1], [-1]),
        ("subject", "delta_power", np.linspace(2, 90, 50), [-1, -1, -1]),
        ("subject", "diff_score", range(18, 31), [-4, -4, -4]),
        ("subject", "ms_duration", range(12, 40), [99]),
    ],
)
def test_single_code_is_detected(write_column, id_name, name, scale, codes):
    path = write_column(name, np.append(np.resize(scale, 100), codes), id_name)
    with pytest.raises(InputError, match=f"holds {codes[0]} in {len(codes)} row"):
        read_table(path, name)
    with pytest.raises(InputError, match=f"holds {codes[0]} in {len(codes)} row"):
        Views({"a": pd.read_csv(path, index_col=0)})


@pytest.mark.parametrize("values", [[-1, 0, 1], [-1, *[1] * 9], [-2, -1, *range(9)]])
def test_signed_scale_in_cohort_table_is_retained(write_column, values):
    assert_array_equal(read_table(write_column("x", values * 9, "RID"), "x")["x"], values * 9)


def compute_detection_rate(columns):
    return np.mean([bool(find_missing_codes(column.astype(float), "x")) for column in columns])


@pytest.mark.parametrize("row_count", [20, 50, 100])
def test_integer_tail_that_reaches_minus_1_is_retained(rng, row_count):
    columns = (rng.normal(2 * sd, sd, row_count).round() for sd in rng.uniform(1, 8, 300))
    assert compute_detection_rate(columns) < 0.08


@pytest.mark.parametrize(
    "draw_scores",
    [
        lambda rng: rng.integers(0, 21, 100),
        lambda rng: rng.integers(1, 11, 100),
        lambda rng: rng.negative_binomial(1.5, 0.15, 100),
        lambda rng: rng.normal(14, 3, 100).round(),
    ],
)
def test_minus_1_below_an_integer_scale_is_detected(rng, draw_scores):
    assert compute_detection_rate(np.append(draw_scores(rng), [-1, -1]) for _ in range(100)) > 0.9


def test_9_in_the_tail_of_a_count_is_retained(rng):
    sizes = zip(rng.uniform(1.3, 4, 1000), rng.integers(20, 500, 1000), strict=True)
    columns = (rng.negative_binomial(1, 1 / mean, row_count) for mean, row_count in sizes)
    assert compute_detection_rate(columns) <= 0.002
