"""Terminal output of `covary apply`."""

from pathlib import Path

from covary.cli.markers import show_marker
from covary.cli.terminal import (
    MIN_DISPLAYED_MODES,
    create_console,
    expand_path,
    format_ascii_r,
    show_conclusion,
    show_progress,
    show_sample,
    show_table,
)
from covary.core.formatting import format_p_columns
from covary.report import replication
from covary.study.schema import Study
from covary.workflows.apply import apply_model
from covary.workflows.markers import MarkerRun


def apply_and_show(
    model_path: Path,
    study: Study,
    output_directory: Path,
    n_jobs: int,
    study_file: Path | None,
    independent: bool = False,
) -> None:
    """Apply the model file `model_path` to the cohort of `study`, and print the results."""
    console = create_console()
    with show_progress():
        model_run = apply_model(
            expand_path(model_path),
            study,
            expand_path(output_directory),
            n_jobs,
            study_file,
            independent,
        )
    if isinstance(model_run, MarkerRun):
        show_marker(model_run, output_directory)
        return
    result = model_run.replication
    show_sample(console, model_run.reading, added_terms=result.confound_terms if result else None)
    if result:
        modes = result.to_frame().head(max(MIN_DISPLAYED_MODES, result.last_replicated + 1))
        modes = format_p_columns(modes, result.minimum_p)
        columns = {
            "Mode": modes["mode"],
            "New cohort r": map(format_ascii_r, modes["r"]),
            "95% interval": map(
                "{} to {}".format, *(map(format_ascii_r, bounds) for bounds in result.interval)
            ),
            "Training r": map(format_ascii_r, modes["r_training"]),
            "p": modes["p"],
            "Verdict": modes["verdict"],
        }
        show_table(console, columns, len(result.p_values))
    show_conclusion(console, model_run.notes, replication.format_headline(result), output_directory)
