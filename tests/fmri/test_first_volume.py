import numpy as np
import pandas as pd
import pytest

from covary.fmri.design import complete_design


def test_missing_first_confound_value_is_not_made_an_outlier():
    signal = pd.Series(9_000 + np.random.default_rng(0).normal(size=40))
    confounds = pd.DataFrame({"csf": signal.mask(signal.index == 0), "change": signal.diff()})
    design, _ = complete_design(pd.DataFrame({"task": np.arange(40.0) // 5 % 2}), confounds, 40)
    assert design["confound csf"][0] == pytest.approx(signal[1:].mean())
    assert design["confound change"][0] == 0
