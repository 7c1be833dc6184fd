"""The commands and their options."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

from covary.cli import arguments
from covary.cli.analyze import run_analyze_command
from covary.cli.options import CountOverride, OutputDirectory, SeedOverride, StudyFile, SubjectData
from covary.cli.recommend import run_recommend_command
from covary.cli.resource_options import DEFAULT_RESOURCES, ResourceOptions
from covary.cli.series import run_activation_command, run_denoise_command
from covary.core.errors import InputError
from covary.core.version import __version__

if TYPE_CHECKING:
    from covary.study.schema import Study

app = App(
    name="covary",
    help="Find how measurements of the same people vary together, and whether it will replicate.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
)


@app.command(name="demo", sort_key=1)
def run_demo_command(*, out: Path = Path("demo")) -> None:
    """Write a simulated study as ordinary files, and analyse it.

    Parameters
    ----------
    out
        The output directory for the data and the results.
    """
    from covary.cli.terminal import expand_path
    from covary.study.demo import write_demo

    run_study_command(write_demo(expand_path(out)), out=out)


app.command(run_analyze_command, name="analyze", sort_key=2)
app.command(run_recommend_command, name="recommend", sort_key=4)
app.command(run_activation_command, name="activation", sort_key=9)
app.command(run_denoise_command, name="denoise", sort_key=10)


@app.command(name="run", sort_key=3)
def run_study_command(
    study: StudyFile,
    /,
    *,
    out: OutputDirectory = Path("results"),
    permutations: CountOverride = None,
    seed: SeedOverride = None,
    subject_data: SubjectData = False,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Run the analysis that a study file describes."""
    with computing.open_run(out) as (jobs, process):
        from covary.cli.run import run_and_show

        overrides = {"permutations": permutations}
        loaded_study = _load_study_with_overrides(
            study, out, seed, subject_data, inference=overrides
        )
        run_and_show(loaded_study, out, jobs, process, study)


@app.command(name="check", sort_key=4)
def run_check_command(study: StudyFile, /) -> None:
    """Show what a study reads, joins and drops, without fitting anything."""
    from covary.cli.run import check_and_show
    from covary.study.schema import load_study

    check_and_show(load_study(study))


@app.command(name="apply", sort_key=5)
def run_apply_command(
    model: Path,
    study: Path,
    /,
    *,
    out: OutputDirectory = Path("replication"),
    independent: bool = False,
    permutations: CountOverride = None,
    seed: SeedOverride = None,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Score a new cohort with a saved model, and test whether its modes replicate.

    Parameters
    ----------
    model
        A model file, such as results/model.covary.
    study
        A study file that describes the new cohort, an image, or a quoted pattern of images. With
        only one view, scores are computed but nothing is tested.
    independent
        Declare that the cohort includes no training subject, if the model cannot check that.
    """
    from covary.cli.apply import apply_and_show
    from covary.io.images.frames import is_image
    from covary.study.schema import Study

    with computing.open_job(out) as jobs:
        if is_image(str(study)):
            image_study = Study.from_settings(
                {"views": {"scans": {"files": [str(study)]}}}, "The options"
            )
            apply_and_show(model, image_study.rebase_paths(Path(), Path()), out, jobs, None)
        else:
            cohort_study = _load_study_with_overrides(
                study, out, seed, inference={"permutations": permutations}
            )
            apply_and_show(model, cohort_study, out, jobs, study, independent)


@app.command(name="marker", sort_key=8)
def run_marker_command(
    study: Path,
    /,
    *,
    out: OutputDirectory = Path("marker"),
    simulations: int | None = None,
    seed: SeedOverride = None,
    subject_data: SubjectData = False,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Derive a covariance-pattern marker, and compare it with the best single feature.

    Parameters
    ----------
    study
        A study file with one view and [labels].
    simulations
        The number of simulated derivation and replication samples; by default 1,000.
    """
    from covary.cli.markers import run_and_show_marker

    marker_study = _load_study_with_overrides(
        study, out, seed, subject_data, marker={"simulations": simulations}
    )
    with computing.open_job(out) as jobs:
        run_and_show_marker(marker_study, out, jobs, study)


@app.command(name="curve", sort_key=6)
def run_curve_command(
    study: StudyFile,
    /,
    *,
    out: OutputDirectory = Path("curve"),
    sizes: str | None = None,
    repeats: int | None = None,
    cohorts: str | None = None,
    seed: SeedOverride = None,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Show how the replicability of a study's correlation and loadings depends on sample size.

    Parameters
    ----------
    sizes
        Training sizes such as 50,100,200, or a number of sizes to space evenly on a log scale.
    repeats
        The number of resamples at each size; by default 100.
    cohorts
        FILE:COLUMN that assigns the subjects to cohorts.
    """
    from covary.cli.sample_size import run_and_show_curve

    settings = {
        "sizes": arguments.parse_numbers(sizes),
        "repeats": repeats,
        "by": cohorts and arguments.parse_source(cohorts)[1],
    }
    with computing.open_job(out) as jobs:
        curve_study = _load_study_with_overrides(study, out, seed, curve=settings)
        run_and_show_curve(curve_study, out, jobs, study)


@app.command(name="plan", sort_key=7)
def run_plan_command(
    pilot: Path | None = None,
    /,
    *,
    out: OutputDirectory = Path("plan"),
    correlation: float | None = None,
    features: str | None = None,
    method: Literal["cca", "pls"] | None = None,
    decay: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    confounds: int | None = None,
    power: float = 0.9,
    tolerance: float = 0.1,
    simulations: int | None = None,
    seed: int = 0,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Estimate the sample size that a new study needs.

    Example: covary plan --correlation 0.3 --features 20,10

    Parameters
    ----------
    pilot
        The study file of a pilot study, which supplies the method and any omitted options.
    correlation
        The population correlation. Do not use an in-sample value, which is biased upwards.
    features
        The number of features, or of principal components, in each of the two views.
    method
        The method to simulate; by default cca.
    decay
        The i-th principal variance is i to this power. One value, or one per view; by default -1.
    confounds
        The number of confound columns.
    power
        The required probability of detecting the mode.
    tolerance
        The maximum error in the correlation, weights, scores and loadings.
    simulations
        The number of simulated studies at each size; by default 200.
    seed
        The random seed for the simulations.
    """
    if pilot is None and (correlation is None or features is None):
        raise InputError("Pass --correlation and --features, or the study file of a pilot study.")
    from covary.cli.sample_size import run_and_show_plan

    settings = {
        "correlation": correlation,
        "n_features": arguments.parse_numbers(features),
        "method": method,
        "decay": arguments.parse_numbers(decay),
        "n_confounds": confounds,
        "power": power,
        "tolerance": tolerance,
        "n_resamples": simulations,
        "random_state": seed,
        "n_jobs": computing.jobs,
    }
    with computing.open_job(out):
        pilot_study = _load_study_with_overrides(pilot, out, None) if pilot else None
        run_and_show_plan(settings, out, pilot_study, pilot)


def _load_study_with_overrides(
    study_file: Path,
    output_directory: Path,
    seed: int | None,
    subject_data: bool = False,
    **sections: dict[str, Any],
) -> "Study":
    """Load the study file, replacing its seed and settings with the options that are not None."""
    from covary.study.schema import Study, load_study

    settings = (original := load_study(study_file)).model_dump()
    settings["seed"] = original.seed if seed is None else seed
    settings["subject_data"] |= subject_data
    for name, options in sections.items():
        settings[name] |= {key: value for key, value in options.items() if value is not None}
    updated = Study.from_settings(settings, "The options")
    if updated != original and study_file.resolve() == (output_directory / "study.toml").resolve():
        raise InputError(
            f"With these options, {study_file} would no longer describe the results in "
            f"{output_directory}. Edit the file, or change --out."
        )
    return updated
