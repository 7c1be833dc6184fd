"""Terminal output of `covary run`, `covary analyze` and `covary check`."""

from pathlib import Path

from rich.console import Console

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
from covary.core.diagnostics import collect_warnings
from covary.core.formatting import format_count, format_list, format_p_columns
from covary.execution.local.background import BackgroundProcess
from covary.report.text.verdicts import format_headline
from covary.study.schema import Study
from covary.workflows.analysis import Analysis
from covary.workflows.run import run_study

_MAX_PAIR_TABLE_VIEWS, _MAX_LISTED_COLUMNS = 6, 100


def run_and_show(
    study: Study,
    output_directory: Path,
    n_jobs: int,
    process: BackgroundProcess,
    study_file: Path | None = None,
) -> None:
    """Run a study, with progress on standard error and the result on standard output."""
    console = create_console()
    if study.note:
        console.print(study.note, style="yellow")
    with show_progress():
        analysis, reading = run_study(
            study, expand_path(output_directory), n_jobs, study_file, process
        )
    show_sample(console, reading, added_terms=analysis.model.confound_terms_)
    if analysis.shrinkage_note:
        console.print(analysis.shrinkage_note)
    _show_modes(console, analysis)
    if 2 < len(analysis.data.names) <= _MAX_PAIR_TABLE_VIEWS:
        _show_pairs(console, analysis)
    if analysis.sites and analysis.sites.pooled is not None:
        r, low, high = map(format_ascii_r, analysis.sites.pooled.iloc[0, 1:])
        console.print(f"Mode 1 in left-out sites: pooled r = {r} (95% interval {low} to {high}).")
    if analysis.univariate is not None:
        console.print(analysis.univariate.describe_outcome() + ".")
    for result in (analysis.group_comparison, analysis.outcomes):
        if result is not None:
            console.print(result.describe_outcome() + ".")
    for name, sensitivity_analysis in analysis.sensitivity.items():
        sample_size = format_count(len(sensitivity_analysis.data), analysis.data.row_noun)
        console.print(f"{name} ({sample_size}): {format_headline(sensitivity_analysis)}")
    if failed_checks := [check.name.lower() for check in analysis.checks if not check.passed]:
        console.print(f"See the report's warnings on: {', '.join(failed_checks)}.", style="yellow")
    show_conclusion(console, analysis.notes, format_headline(analysis), output_directory)


def check_and_show(study: Study) -> None:
    """Print the files, columns and subjects that `study` uses, without fitting a model."""
    from covary.workflows.check import check_study  # slow to import

    with collect_warnings() as notes:
        reading, sensitivity_readings = check_study(study)
    console, data = create_console(), reading.data
    console.print("Files", style="bold")
    for sentence in (*reading.file_descriptions, *notes):
        console.print(sentence)
    console.print("\nColumns", style="bold")
    for view, columns in data.columns.items():
        max_count = 5 if view in data.spaces else _MAX_LISTED_COLUMNS
        console.print(f"{view}: {format_list(columns, max_count)}")
    for name, table in (("Groups", data.groups), ("Strata", data.strata)):
        if table is not None:
            console.print(
                f"{name}: {len(table.drop_duplicates()):,}, by {format_list(table.columns)}"
            )
    console.print("\nSubjects" if data.coordinates is None else "\nRegions", style="bold")
    show_sample(console, reading, detailed=True)
    for name, sensitivity_reading in sensitivity_readings.items():
        console.print(f"{name}: {format_count(len(sensitivity_reading.data), 'subject')}")
    console.print("\nThe study can be read. Nothing was fitted or written.", style="bold")


def _show_modes(console: Console, analysis: Analysis) -> None:
    modes = analysis.modes.head(max(MIN_DISPLAYED_MODES, analysis.n_significant + 1))
    modes = format_p_columns(modes, analysis.minimum_p)
    columns = {
        "Mode": modes["mode"],
        "Held-out r": map(format_ascii_r, modes["r_holdout"]),
        **({"Q2": map(format_ascii_r, modes["q2"])} if "q2" in modes else {}),
        "In-sample r": map(format_ascii_r, modes["r"]),
        "Noise r": map(format_ascii_r, modes["r_noise"]),
        "p": modes["p"],
        "Verdict": modes["verdict"],
    }
    show_table(console, columns, analysis.model.n_components_)


def _show_pairs(console: Console, analysis: Analysis) -> None:
    pairs = analysis.pairs.query("mode == 1").dropna(subset="p_pair")
    pairs = format_p_columns(pairs, analysis.minimum_p)
    columns = {
        "Pair": pairs["first"] + " and " + pairs["second"],
        "Mode 1, held-out r": map(format_ascii_r, pairs["r_holdout"]),
        "p of the pair": pairs["p_pair"],
    }
    show_table(console, columns)
