"""Time of `read_table`, compared with pandas, and the accuracy of two separator detectors.

Run with `python -m benchmarks.speed.reading`. `--parts complete` omits the largest files.
"""

import argparse
import csv
import itertools
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.speed.timing import get_peak_megabytes, run_in_subprocess

# Rows, columns, the step between selected columns, and whether ids are quoted and cells missing.
SELECTION_FILES = {
    "200 of 40,000 x 5,000": (40_000, 5_000, 25, False),
    "The same with quoted ids and 30% missing values": (40_000, 5_000, 25, True),
}
COMPLETE_FILES = {
    "All of 500,000 x 20": (500_000, 20, 1, False),
    "All of 40,514 x 205": (40_514, 205, 1, False),
    "All of 100 x 77,000": (100, 77_000, 1, False),
    "All of 1,000 x 70": (1_000, 70, 1, False),
}


def write_table(path, row_count, column_count, is_irregular):
    rng = np.random.default_rng(0)
    cell_values = np.array([f"{value:.4f}" for value in rng.standard_normal(100_000)], dtype=object)
    cell_values[: 30_000 * is_irregular] = "NA"
    quote = '"' * is_irregular
    with path.open("w") as file:
        file.write(",".join(["eid", *(f"v{i}" for i in range(1, column_count))]) + "\n")
        for row in range(row_count):
            cells = cell_values[rng.integers(len(cell_values), size=column_count - 1)]
            file.write(f"{quote}{row:07d}{quote},{','.join(cells)}\n")


def measure_reader(tool, path, names):
    from covary import read_table

    times = []
    for _ in range(3):
        start = time.perf_counter()
        if tool == "covary":
            read_table(path, names)
        else:
            pd.read_csv(path, usecols=names and ["eid", *names])
        times.append(time.perf_counter() - start)
    return min(times), get_peak_megabytes()


def benchmark_readers(files, directory):
    print("| Columns | covary, s | pandas, s | Ratio | covary's peak MB |\n" + "|---" * 5 + "|")
    for label, (row_count, column_count, step, is_irregular) in files.items():
        write_table(path := directory / "table.csv", row_count, column_count, is_irregular)
        names = [f"v{i}" for i in range(1, column_count, step)] if step > 1 else None
        (covary_seconds, peak), (pandas_seconds, _) = (
            run_in_subprocess(measure_reader, tool, path, names) for tool in ("covary", "pandas")
        )
        cells = (
            f"{covary_seconds:.3g} | {pandas_seconds:.3g} | {covary_seconds / pandas_seconds:.2f}"
        )
        print(f"| {label} | {cells} | {peak:.0f} |")


def benchmark_detectors(directory):
    """Run both separator detectors on the same samples of many small tables."""
    import duckdb

    from covary.io.tables.delimited import sniff_separator

    def detect_with_duckdb(sample):
        (path := directory / "sample.csv").write_text(sample)
        return duckdb.execute("select Delimiter from sniff_csv(?)", [str(path)]).fetchone()[0]

    rng, samples = np.random.default_rng(0), []
    separator_pairs = [",.", ";.", ";,", "\t.", "\t,", "|.", " .", ",,"]
    styles = (
        separator_pairs,
        [csv.QUOTE_MINIMAL, csv.QUOTE_ALL],
        [1, 4, 30],
        [0, 1],
        ["", "Wave 1, all\n"],
    )
    for (separator, decimal), quoting, width, has_notes, title in itertools.product(*styles):
        table = pd.DataFrame(rng.normal(50, 10, (20, width)).round(2)).add_prefix("v")
        table = table.assign(note=["left, mild", "none"] * 10) if has_notes else table
        text = table.rename("s{}".format).to_csv(sep=separator, decimal=decimal, quoting=quoting)
        samples.append((title + text, separator))
    print(f"\n| Detector | Correct, of {len(samples)} tables | ms per table |\n|---|---|---|")
    for name, detect_separator in (("CleverCSV", sniff_separator), ("DuckDB", detect_with_duckdb)):
        start = time.perf_counter()
        correct_count = sum(detect_separator(sample) == separator for sample, separator in samples)
        milliseconds = (time.perf_counter() - start) / len(samples) * 1e3
        print(f"| {name} | {correct_count} | {milliseconds:.1f} |")


if __name__ == "__main__":
    parts = {
        "selections": partial(benchmark_readers, SELECTION_FILES),
        "complete": partial(benchmark_readers, COMPLETE_FILES),
        "sniffers": benchmark_detectors,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    with TemporaryDirectory() as temporary_directory:
        for part in parser.parse_args().parts:
            parts[part](Path(temporary_directory))
