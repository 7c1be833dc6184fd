"""Time that the brain and summary figures add to a run: python -m benchmarks.speed.figures.

It is the time in which a run renders its report and all its figures, minus the time for the report
without these figures. Each measurement runs in a new process, so it includes the projection of the
cortex. It also includes the manuscript's tables, which are encoded with the summary figures.
"""

import argparse
import time
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd

import covary
from benchmarks.speed.timing import run_in_subprocess
from covary.cli.resource_options import OUTPUT_MODULE_NAMES
from covary.data.spatial.atlas_regions import DESIKAN_REGIONS
from covary.execution.local.background import BackgroundProcess


def build_analysis(mode_count):
    """Return an analysis of 68 cortical regions with `mode_count` significant modes."""
    names = [f"{side}_{region}_thickness" for side in ("lh", "rh") for region in DESIKAN_REGIONS]
    correlations = np.linspace(0.8, 0.45, mode_count)
    x, y = covary.simulate(1_500, (68, 11), correlations, random_state=0).data.arrays.values()
    data = covary.Views({"brain": pd.DataFrame(x, columns=names), "behavior": y})
    counts = {"n_permutations": 199, "n_splits": 20, "n_bootstraps": 100, "n_split_halves": 0}
    analysis = covary.analyze(covary.CCA(mode_count), data, **counts, random_state=0)
    assert analysis.n_significant == mode_count
    return analysis


def measure_report(mode_count):
    """Return the seconds for the report without its brain figures."""
    from covary.report.page import ReportMetadata, render_analysis

    analysis = build_analysis(mode_count)
    with patch("covary.report.page.draw_mode_brains", return_value=[]):
        start = time.perf_counter()
        render_analysis(analysis, ReportMetadata())
        return time.perf_counter() - start


def measure_report_and_figures(mode_count, n_jobs):
    """Return the seconds for the report, and the brain and summary figures as SVG and PDF."""
    with BackgroundProcess(OUTPUT_MODULE_NAMES, n_jobs) as process:
        from covary.report.page import ReportMetadata
        from covary.workflows.run import encode_manuscript_files, render_report_and_figures

        analysis = build_analysis(mode_count)
        start = time.perf_counter()
        get_files = process.submit_task(partial(encode_manuscript_files, analysis))
        page, files = render_report_and_figures(analysis, ReportMetadata())
        files |= {name: x for name, x in get_files().items() if name.startswith("figures/")}
    seconds = time.perf_counter() - start
    assert len(files) + sum(stem.startswith("parcels") for stem in page.figures) == 4 * mode_count
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-jobs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="report the median of these runs")
    arguments = parser.parse_args()
    print("| Significant modes | Report alone, s | With the figures, s | Added, s |")
    print("|---" * 4 + "|")
    for mode_count in (1, 2, 4, 8):
        calls = [(measure_report, mode_count)]
        calls += [(measure_report_and_figures, mode_count, arguments.n_jobs)]
        seconds = [[run_in_subprocess(*call) for call in calls] for _ in range(arguments.repeats)]
        baseline, total = np.median(seconds, axis=0)
        print(f"| {mode_count} | {baseline:.2f} | {total:.2f} | {total - baseline:.2f} |")
