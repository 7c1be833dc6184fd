"""A confound with thousands of levels is absorbed, or rejected before its indicators are built."""

import numpy as np
import pandas as pd
import pytest

import covary
from covary.preprocessing.confounds import formula

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")


def simulate_families(family_count, has_households=False, **options):
    rng, row_count = np.random.default_rng(0), 3 * family_count
    family = np.arange(row_count) // 3
    confounds = pd.DataFrame({"age": rng.normal(size=row_count), "family": pd.Categorical(family)})
    if has_households:
        confounds["household"] = pd.Categorical(family // 2)
    views = {name: rng.normal(size=(row_count, 2)) for name in "xy"}
    return covary.Views(views, confounds=confounds, **options)


def test_fit_names_the_setting_that_requires_indicators():
    with pytest.raises(covary.InputError, match=r"1,000 levels.*formula refers"):
        covary.CCA(1).fit(simulate_families(1_001, formula="age:family"))
    with pytest.raises(covary.InputError, match=r"'household' .* 2,000 levels.*which is 'family'"):
        covary.CCA(1).fit(simulate_families(4_002, has_households=True))
    model = covary.CCA(1, prepare=covary.Prepare(distribution="rank_residuals"))
    with pytest.raises(covary.InputError, match=r"2,000 levels.*rank_residuals"):
        model.fit(simulate_families(2_001))


@pytest.mark.parametrize(
    ("function", "family_count"),
    [
        (covary.feature_test, 1_001),
        (covary.sample_size_curve, 1_001),
        (covary.permutation_test, 2_001),
    ],
)
def test_groups_that_cross_too_many_levels_are_rejected(function, family_count):
    data = simulate_families(family_count, groups=np.arange(3 * family_count) % 101)
    with pytest.raises(covary.InputError, match=r"'family' .* \d,000 levels.*cut across"):
        function(covary.CCA(1), data, n_jobs=1)


def test_formula_is_not_evaluated_for_each_level_of_another_confound(monkeypatch):
    calls, evaluate = [], formula._evaluate_formula

    def record_call(*arguments, **options):
        calls.append(arguments)
        return evaluate(*arguments, **options)

    monkeypatch.setattr(formula, "_evaluate_formula", record_call)
    covary.CCA(1).fit(simulate_families(150, formula="I(age**2)"))
    assert 0 < len(calls) < 20
