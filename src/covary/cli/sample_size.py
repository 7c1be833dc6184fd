"""Terminal output of `covary curve` and `covary plan`."""

from pathlib import Path
from typing import Any

from covary.cli.terminal import (
    create_console,
    expand_path,
    format_ascii_r,
    show_conclusion,
    show_progress,
    show_sample,
    show_table,
)
from covary.report.sample_size import (
    GOAL_LABELS,
    describe_plan_assumptions,
    format_curve_headlines,
    format_plan_headline,
)
from covary.study.schema import Study
from covary.workflows.sample_size import run_curve, run_plan


def run_and_show_curve(study: Study, output_directory: Path, n_jobs: int, study_file: Path) -> None:
    """Compute the sample-size curves of `study`, and print the table for mode 1."""
    console = create_console()
    with show_progress():
        curve_run = run_curve(study, expand_path(output_directory), n_jobs, study_file)
    show_sample(console, curve_run.reading)
    result = next(iter(curve_run.curves.values()))
    rows = result.summary.query("mode == 1")
    columns = {
        "Cohort": rows["cohort"],
        "Size": map("{:,}".format, rows["size"]),
        "In-sample r": map(format_ascii_r, rows["r_train"]),
        "Held-out r": map(format_ascii_r, rows["r_test"]),
        "Chance of replicating": map("{:.0%}".format, rows["power"]),
    }
    show_table(console, columns)
    show_conclusion(
        console, curve_run.notes, "\n".join(format_curve_headlines(result)), output_directory
    )


def run_and_show_plan(
    settings: dict[str, Any], output_directory: Path, pilot: Study | None, study_file: Path | None
) -> None:
    """Estimate the required sample sizes, and print the size for each goal."""
    console = create_console()
    with show_progress():
        result, notes = run_plan(settings, expand_path(output_directory), pilot, study_file)
    console.print(describe_plan_assumptions(result))
    sizes = map("{:,}".format, result.sizes.values())
    show_table(console, {"Goal": map(GOAL_LABELS.get, result.sizes), "Subjects": sizes})
    show_conclusion(console, notes, format_plan_headline(result), output_directory)
