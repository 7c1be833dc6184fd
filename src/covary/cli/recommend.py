"""`covary recommend`: print a recommended method for a study."""

from pathlib import Path
from typing import TYPE_CHECKING

from covary.core.errors import InputError
from covary.core.formatting import format_count

if TYPE_CHECKING:
    from covary.study.schema import Study


def run_recommend_command(study: Path, /, *, alternative: int | None = None) -> None:
    """Recommend a method and preprocessing for a study, and print the lines for its study file.

    Each view is examined separately, so the recommendation cannot bias the test. No files are
    written.

    Parameters
    ----------
    study
        The study file, in TOML. It needs no [model] section.
    alternative
        Print only the lines of the alternative with this number.
    """
    from covary.study.schema import load_study

    show_recommendation(load_study(study), alternative)


def show_recommendation(study: "Study", alternative: int | None = None) -> None:
    """Print the recommendation, or only the study lines of the 1-based `alternative`."""
    from covary.cli.terminal import create_console, show_sample
    from covary.core.diagnostics import collect_warnings
    from covary.workflows.recommendation.from_study import recommend_study
    from covary.workflows.recommendation.recommendation import format_study_snippet

    with collect_warnings() as notes:
        recommendation, reading = recommend_study(study)
    if alternative is not None:
        alternative_count = len(recommendation.alternatives)
        if not 1 <= alternative <= alternative_count:
            raise InputError(
                f"--alternative is {alternative}, but this study has "
                f"{format_count(alternative_count, 'alternative')}. Omit the option to list them."
            )
        create_console().print(
            format_study_snippet(recommendation.alternatives[alternative - 1]), soft_wrap=True
        )
        return
    show_sample(console := create_console(), reading)
    for note in notes:
        console.print(f"Note: {note}", style="yellow")
    if recommendation.alternatives:
        console.print("Add --alternative NUMBER to print the lines of an alternative below.")
    console.print(f"\n{recommendation}", soft_wrap=True)  # wrapping would break the TOML
