import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from oracles import correlate_paired_columns

from covary import CCA, CovaryWarning, Views, analyze, holdout, permutation_test, plot, simulate
from covary.summary.results import get_verdict


@pytest.fixture(scope="module")
def analysis():
    data = simulate(300, (30, 5), [0.8], n_confounds=2, random_state=0).data
    return analyze(CCA(), data, random_state=0)


@pytest.mark.parametrize(
    ("p", "positive_fraction", "expected"),
    [
        (0.05, 1.0, "not significant"),
        (0.049, 0.95, "replicable"),
        (0.049, 0.949, "significant only"),
        (np.nan, 1.0, "not tested"),
    ],
)
def test_verdicts_at_their_thresholds(p, positive_fraction, expected):
    assert get_verdict(p, positive_fraction) == expected


def test_results_equal_those_of_the_inference_functions(analysis):
    modes, data = analysis.modes, analysis.data
    assert list(modes.columns[:5]) == ["mode", "r", "p", "r_holdout", "verdict"]
    assert_array_equal(modes["p"], permutation_test(CCA(), data, random_state=0).p_values)
    assert_array_equal(
        modes["r_holdout"], holdout(CCA(), data, random_state=0).correlations.mean(0)
    )
    row = analysis.features.set_index(["view", "feature", "mode"]).loc["X", "X_7", 2]
    assert row["loading"] == analysis.model.loadings_["X"].loc["X_7", 2]
    assert "replicable" in repr(analysis)


def test_held_out_scores_correlate_only_in_the_true_mode(analysis):
    x, y = (scores.to_numpy() for scores in analysis.held_out.values())
    assert analysis.modes["r"][1] > 0.35
    assert_allclose(correlate_paired_columns(x, y)[:2], [0.75, 0], atol=0.15)
    assert correlate_paired_columns(x, analysis.model.transform(analysis.data))[0] > 0.95


def test_parametric_p_matches_sign_flips_under_heteroscedasticity(rng):
    age = rng.uniform(1, 3, (200, 1))
    data = Views({view: age * rng.normal(size=(200, 4)) for view in "xy"}, confounds=age)
    modes = analyze(CCA(), data, n_permutations=999, n_splits=10, random_state=0).modes
    assert modes["p_parametric"][0] == pytest.approx(modes["p"][0], abs=0.05)


def test_warning_is_issued_once_and_stored_in_notes(xy):
    data = Views({"x": np.c_[xy[0], np.ones(100)], "y": xy[1]})
    with pytest.warns(CovaryWarning, match="Constant") as caught:
        notes = analyze(CCA(), data, n_permutations=99, n_splits=10).notes
    assert [str(warning.message) for warning in caught] == list(notes)
    assert (len(notes), caught[0].filename) == (1, __file__)


def test_figures_draw_the_results(analysis):
    a, b, c, d = Figure().subplots(4)
    in_sample_line, held_out_line = plot.correlations(analysis, a).lines[:2]
    assert_allclose(in_sample_line.get_ydata(), analysis.modes["r"])
    assert_allclose(held_out_line.get_ydata(), analysis.modes["r_holdout"])
    assert (
        plot.null_distribution(analysis, 2, b).lines[0].get_xdata()[0]
        == analysis.permutation.observed[1]
    )
    assert_allclose(plot.scores(analysis, 1, c).lines[0].get_xdata(), analysis.held_out["X"][1])
    bars = plot.loadings(analysis, "Y", ax=d).patches
    bar_widths = {
        label.get_text(): bar.get_width()
        for label, bar in zip(d.get_yticklabels(), bars, strict=True)
    }
    assert bar_widths == analysis.model.loadings_["Y"][1].to_dict()
