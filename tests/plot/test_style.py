import numpy as np
from matplotlib.figure import Figure

from covary.plot.journal.export import encode_format
from covary.plot.style import fill_steps


def test_filled_steps_equal_matplotlibs_stairs(rng):
    heights, edges = rng.uniform(1, 2, 30), np.arange(31.0)
    actual, expected = Figure(), Figure()
    fill_steps(actual.subplots(), heights, edges, "red")
    expected.subplots().stairs(heights, edges, fill=True, color="red")
    assert encode_format(actual, "svg") == encode_format(expected, "svg")
