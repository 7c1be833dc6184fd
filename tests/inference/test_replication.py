import numpy as np
import pandas as pd
import pytest
from error_rates import STUDY_COUNT, assert_calibrated
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.calibration.inference import measure_rejection_rate
from covary import CCA, PLS, CovaryWarning, InputError, Prepare, Views, replicate, simulate


def compute_residuals(values, design):
    return values - design @ np.linalg.lstsq(design, values)[0]


def test_exchangeable_data_give_pearsons_r_and_one_sided_p():
    data = simulate(700, (4, 3), [0.25], random_state=3).data
    model = CCA().fit(data[:500])
    result = replicate(model, data[500:], n_resamples=20_000, random_state=0)
    u, v = (scores.to_numpy() for scores in model.variates(data[500:]).values())
    expected = stats.pearsonr(u, v, alternative="greater")
    assert_allclose(result.correlations, expected.statistic)
    assert_allclose(result.p_uncorrected, expected.pvalue, atol=0.012)
    assert result.p_values[0] == pytest.approx(result.p_uncorrected[0] / 0.8)
    assert_allclose(result.interval, stats.pearsonr(u, v).confidence_interval(), atol=0.03)


def simulate_cohort(rng, sites, n=150):
    confounds = pd.DataFrame({"age": rng.uniform(20, 80, n), "Site": rng.choice(sites, n)})
    design = np.column_stack(
        [pd.get_dummies(confounds["Site"]), confounds["age"], confounds["age"] ** 2]
    )
    design = design.astype(float) / design.astype(float).std(axis=0)
    factor = rng.standard_normal((n, 1))
    x, y = (
        pd.DataFrame(
            factor + rng.standard_normal((n, 3)) + design @ rng.normal(size=(len(sites) + 2, 3)),
            columns=list(names),
        )
        for names in ("abc", "def")
    )
    return {"x": x, "y": y}, confounds, design


def test_new_sites_and_the_models_formula_are_removed(rng):
    views, confounds, _ = simulate_cohort(rng, ["p", "q"])
    model = PLS(2).fit(Views(views, confounds=confounds, formula="I(age**2)"))
    views, confounds, design = simulate_cohort(rng, ["r", "s", "t"])
    with pytest.warns(CovaryWarning, match="Not seen in training"):
        result = replicate(model, Views(views, confounds=confounds), n_resamples=99)
    u, v = (compute_residuals(scores.to_numpy(), design) for scores in result.scores.values())
    assert_allclose(result.correlations, stats.pearsonr(u, v).statistic)


def test_columns_and_levels_match_in_any_order_case_and_type(rng):
    views, confounds, _ = simulate_cohort(rng, [1, 2])
    confounds["sex"] = rng.choice(["F", "M"], 150)
    model = CCA().fit(Views(views, confounds=confounds)[:100])
    expected = replicate(model, Views(views, confounds=confounds)[100:], random_state=0)
    renamed_views = {
        v: t.rename(columns=str.upper).iloc[:, ::-1].assign(more=1.0) for v, t in views.items()
    }
    confounds = confounds.assign(
        sex=confounds["sex"].str.lower(), Site=confounds["Site"].astype(str)
    )
    actual = replicate(
        model,
        Views(renamed_views, confounds=confounds.rename(columns=str.upper))[100:],
        random_state=0,
    )
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(actual.scores["x"], expected.scores["x"])


@pytest.mark.simulation
@pytest.mark.parametrize("design", ["new_sites", "spline", "age_variance", "families"])
def test_a_null_cohort_replicates_in_five_percent(design):
    assert_calibrated(measure_rejection_rate("replication", design, CCA(1), STUDY_COUNT))


def test_invalid_use_raises_or_warns(xy):
    data = Views({"X": xy[0], "Y": xy[1]})
    with pytest.raises(InputError, match="fitted"):
        replicate(CCA(), data)
    with pytest.raises(InputError, match="cannot be tested in 3 subjects"):
        replicate(CCA().fit(data), data[:3])
    with pytest.warns(CovaryWarning, match="no replication"):
        replicate(CCA().fit(data), data, n_resamples=9)


@pytest.mark.parametrize("distribution", [None, "rank"])
def test_a_training_site_is_not_an_independent_replication(distribution):
    data = simulate(400, (2, 2), [0.7], n_sites=4, random_state=0).data  # too narrow to digest
    site = data.confounds["X"]["site"].cat.codes.to_numpy()
    model = CCA(1, prepare=Prepare(distribution=distribution)).fit(data[site < 2])
    with pytest.warns(CovaryWarning) as warnings:
        actual = replicate(model, data[site > 0], n_resamples=99)
    assert any("no replication" in str(warning.message) for warning in warnings)
    assert actual.to_frame()["verdict"][0] == "not independent"
    with pytest.warns(CovaryWarning, match="Not seen in training"):
        assert not replicate(model, data[site > 1], n_resamples=99).seen


def test_separately_standardized_cohorts_are_not_reported_as_overlapping(xy):
    first, second = (
        Views({v: stats.zscore(table[rows]) for v, table in zip("XY", xy, strict=True)})
        for rows in (slice(50), slice(50, None))
    )
    assert not replicate(CCA().fit(first), second, n_resamples=9).seen
