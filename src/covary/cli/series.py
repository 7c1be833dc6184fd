"""`covary activation` and `covary denoise`, which analyse one subject's time series."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from covary.cli import arguments
from covary.cli.options import OutputDirectory
from covary.cli.resource_options import DEFAULT_RESOURCES, ResourceOptions
from covary.core.errors import InputError
from covary.core.scheme_names import Surrogate

_Files = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def run_activation_command(
    *bold: str,
    events: Annotated[_Files, Parameter(name=["--events", "--design"])] = None,
    contrast: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    confounds: _Files = None,
    mask: str | None = None,
    out: OutputDirectory = Path("activation"),
    method: Literal["local", "oriented", "kernel"] = "local",
    constraint: Literal["sum", "maximum", "nonnegative"] | None = None,
    p: float | None = None,
    psi: float | None = None,
    objective: Literal["contrast", "design"] | None = None,
    guard: str | None = None,
    neighbourhood: Literal["3d", "2d"] = "3d",
    fwhm: float | None = None,
    tr: float | None = None,
    slice_time_ref: float | None = None,
    hrf: str = "glover",
    high_pass: float = 0.01,
    surrogates: int = 999,
    scheme: Surrogate = "phase",
    seed: int = 0,
    computing: ResourceOptions = DEFAULT_RESOURCES,
) -> None:
    """Map task activation in fMRI by local CCA, and compare it with the standard GLM.

    Example: covary activation 'run*_bold.nii.gz' --events 'run*_events.tsv' --contrast 'face -
    house'

    Parameters
    ----------
    bold
        One 4-D image for each run, or a file pattern. Images must be realigned and unsmoothed.
    events
        BIDS events or a design matrix for each run. By default the matching _events.tsv.
    contrast
        A condition, or a sum such as 'face - house'. It may be repeated. By default each condition.
    confounds
        FILE or FILE:COLUMN,COLUMN for each run, such as 'run*_confounds.tsv:trans_?,rot_?'.
    mask
        A mask image. By default all non-constant voxels are used.
    method
        Combine adjacent voxels (local), oriented filters, or those filters in one fit (kernel).
    constraint
        The dominance constraint on the centre voxel's weight; by default sum.
    p
        With --psi, defines a custom constraint: centre^p >= psi * sum(neighbour^p).
    psi
        The factor in the custom constraint. Large values approach the GLM.
    objective
        The objective that the weights maximise; by default contrast.
    guard
        Exclude neighbours that are stronger by this many standard errors, or none; by default 2.
    neighbourhood
        2d restricts the neighbourhood to one slice.
    fwhm
        The FWHM of the oriented filters, in mm; by default two voxels.
    tr
        The repetition time in seconds; by default from the JSON sidecar or the header.
    slice_time_ref
        The reference time of a volume, as a fraction of the TR; by default from the sidecar, or 0.
    hrf
        The haemodynamic response model: glover or spm, optionally with ' + derivative'.
    high_pass
        The cut-off in Hz. Drifts of lower frequency are removed.
    surrogates
        The number of surrogate data sets for the p-values.
    scheme
        How the surrogates are generated.
    seed
        The random seed for the surrogates.
    """
    from covary.cli.terminal import (
        create_console,
        expand_path,
        show_conclusion,
        show_progress,
        show_table,
    )
    from covary.fmri import AdaptiveKernelCCA, LocalCCA
    from covary.report.activation import count_significant_voxels, format_headline
    from covary.workflows.activation import run_activation

    local_parameters: dict[str, Any] = {
        "constraint": constraint,
        "p": p,
        "psi": psi,
        "objective": objective,
    }
    local_parameters = {
        name: value
        for name, value in (local_parameters | {"guard": guard}).items()
        if value is not None
    }
    if guard is not None:
        local_parameters["guard"] = (
            None if guard.lower() == "none" else arguments.parse_scalar(guard)
        )
    if local_parameters and method == "kernel":
        raise InputError(f"--{next(iter(local_parameters))} does not apply to the method 'kernel'.")
    model = (
        AdaptiveKernelCCA()
        if method == "kernel"
        else LocalCCA(oriented=method != "local", **local_parameters)
    )
    model.set_params(neighbourhood=neighbourhood, fwhm=fwhm, t_r=tr, slice_time_ref=slice_time_ref)
    model.set_params(hrf_model=hrf, high_pass=high_pass, n_jobs=computing.jobs)
    sources = [arguments.parse_source(spec)[1] for spec in confounds or ()]
    confound_columns = [name for section in sources for name in section.get("columns", ())]
    fit_arguments = {
        "bold_img": list(bold),
        "design": events,
        "mask_img": mask,
        "confounds": [file for section in sources for file in section["files"]] or None,
        "confound_columns": confound_columns or None,
    }
    test_arguments = {"n_resamples": surrogates, "scheme": scheme, "random_state": seed}
    with computing.open_job(out), show_progress():
        results, notes = run_activation(
            model, fit_arguments, contrast or [], test_arguments, expand_path(out)
        )
    cca_counts, glm_counts = zip(*map(count_significant_voxels, results), strict=True)
    columns = {
        "Contrast": [result.contrast for result in results],
        "Significant voxels": cca_counts,
        "By the GLM": glm_counts,
    }
    show_table(console := create_console(), columns)
    show_conclusion(console, notes, format_headline(results), out)


def run_denoise_command(
    file: Path,
    /,
    *,
    out: Path = Path("denoised"),
    channels: list[str] | None = None,
    sfreq: float | None = None,
    remove: int | None = None,
    window: float | None = None,
    reference: list[str] | None = None,
    lags: int | None = None,
    highpass: float | None = None,
    jobs: int = -1,
) -> None:
    """Remove muscle artefact from EEG or MEG, or regress out reference channels.

    Example: covary denoise session.edf

    Parameters
    ----------
    file
        FIF, EDF, BDF, GDF, BrainVision, EEGLAB or SNIRF; or a table with a column for each channel.
    out
        The output directory for the cleaned file and the report.
    channels
        Names, patterns or types of channels to clean. By default all good brain-signal channels.
    sfreq
        The sampling frequency in Hz, for a table.
    remove
        The number of sources to remove; by default those that are classified as artefact.
    window
        The window length in seconds; by default 4. 0 decomposes the whole recording at once.
    reference
        Channels to regress out instead of removing muscle artefact, such as EOG or accelerometers.
    lags
        The maximum lag of the reference channels, in samples, in both directions; by default 0.
    highpass
        In Hz. Lower frequencies are neither used nor changed. By default 1, or 0.5 with references.
    jobs
        The number of cores; -1 uses all available cores. Results do not depend on it.
    """
    if (window if reference else lags) is not None:
        raise InputError(
            "--lags requires --reference, and --window cannot be used with --reference."
        )
    from covary.cli.terminal import create_console, expand_path, show_conclusion, show_progress
    from covary.report.cleaning import format_headline
    from covary.signals import BSSCCA, ReferenceCleaner
    from covary.workflows.cleaning import run_cleaning

    model = (
        ReferenceCleaner(arguments.split_items(reference), lags=lags or 0)
        if reference
        else BSSCCA(window=4.0 if window is None else window or None, n_jobs=jobs)
    )
    model.set_params(picks=arguments.split_items(channels or []) or None, sfreq=sfreq)
    options = {"n_remove": remove, "highpass": highpass}
    model.set_params(**{name: value for name, value in options.items() if value is not None})
    with show_progress():
        changes, files, notes = run_cleaning(model, expand_path(file), expand_path(out))
    (console := create_console()).print(f"Cleaned file: {files[-1]}", soft_wrap=True)
    show_conclusion(console, notes, format_headline(changes), out)
