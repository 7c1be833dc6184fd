"""Terminal output of `covary marker`, and of `covary apply` with a marker."""

from pathlib import Path

from covary.cli.terminal import (
    create_console,
    expand_path,
    show_conclusion,
    show_progress,
    show_sample,
    show_table,
)
from covary.markers.results import ScoredCohort
from covary.report.markers import MEASURE_LABELS, format_headline
from covary.study.schema import Study
from covary.workflows.markers import MarkerRun, run_marker

_MAX_LISTED_SCANS = 10


def run_and_show_marker(
    study: Study, output_directory: Path, n_jobs: int, study_file: Path
) -> None:
    """Derive and compare the markers of `study`, and print the results."""
    with show_progress():
        marker_run = run_marker(study, expand_path(output_directory), n_jobs, study_file)
    show_marker(marker_run, output_directory)


def show_marker(marker_run: MarkerRun, output_directory: Path) -> None:
    """Print the comparison of the markers, their performance on new scans, or a few scores."""
    console, result, format_decimal = create_console(), marker_run.result, "{:.3f}".format
    marker = result.marker if isinstance(result, ScoredCohort) else result.pattern
    show_sample(console, marker_run.reading, added_terms=marker.confound_terms_)
    if not isinstance(result, ScoredCohort):
        table = result.comparison.to_frame()
        columns = {
            label: map(format_decimal, table[key])
            for key, label in MEASURE_LABELS.items()
            if key in table
        }
        show_table(console, {"Marker": table["marker"], **columns})
    elif len(result.measures):
        table = result.measures
        intervals = map("{:.3f} to {:.3f}".format, table["low"], table["high"])
        estimate_columns = {
            "Measure": table["measure"].map(MEASURE_LABELS),
            "Estimate": map(format_decimal, table["estimate"]),
        }
        show_table(console, estimate_columns | {"95% interval": intervals})
    elif len(table := result.table) <= _MAX_LISTED_SCANS:
        format_prediction = format_decimal if result.marker.threshold_ is None else str
        predicted = (
            table["predicted"].map(format_prediction).where(table["predicted"].notna(), "no class")
        )
        scores = map(format_decimal, table["score"])
        show_table(console, {"Subject": table.index, "Score": scores, "Predicted": predicted})
    show_conclusion(console, marker_run.notes, format_headline(result), output_directory)
