"""Summary rows and annotations in events and design matrices."""

import numpy as np
import pandas as pd
import pytest

from covary import CovaryWarning, InputError
from covary.fmri.design import build_design_matrix, complete_design


def build_design(events):
    return build_design_matrix(events, 2.0 * np.arange(60), "glover", 0.01)


def test_row_of_totals_is_not_an_event():
    events = pd.DataFrame({"trial_type": ["a", "b"] * 2, "onset": [2, 12, 25, 40], "duration": 4})
    expected = build_design(events)
    events.loc[4] = "Total", 79, 16
    with pytest.warns(CovaryWarning, match="Left out the row 'Total'"):
        pd.testing.assert_frame_equal(build_design(events), expected)
    events.loc[4] = "count", 60, 4
    assert "count" in build_design(events)


def test_design_may_have_constant_text_only(rng):
    design = pd.DataFrame({"task": rng.normal(size=10), "constant": 1.0})
    with pytest.warns(CovaryWarning, match="column 'remarks' of the design"):
        actual, conditions = complete_design(design.assign(remarks="checked"), None, 10)
    pd.testing.assert_frame_equal(actual, design)
    assert conditions == ["task"]
    for cells in (["face", "house"], ["face", None]):
        with pytest.raises(InputError, match="'condition' of the design needs numbers"):
            complete_design(design.assign(condition=cells * 5), None, 10)
