"""The report of a cleaned recording."""

from collections.abc import Sequence
from functools import partial

from covary import plot
from covary.core.formatting import format_count
from covary.core.version import __version__
from covary.report.figures import render_svg, use_report_style
from covary.report.page import Report, ReportMetadata, render_template
from covary.signals.cleaning.base import Cleaner
from covary.signals.cleaning.changes import Changes


def format_headline(changes: Changes) -> str:
    """Return a summary of the cleaning, with the retained alpha and gamma power."""
    if not changes.removed.max() > 1e-12:
        return "No artefact was found, so nothing was removed."
    retained_power = changes.kept().mean()
    percentages = [
        f"{fraction:.0%} of its power in {band}"
        for band, fraction in retained_power.items()
        if band[0] in "ag"
    ]
    power_sentence = f" On average, a channel retains {' and '.join(percentages)}." * bool(
        percentages
    )
    return f"Cleaned {format_count(len(changes.channels), 'channel')}.{power_sentence}"


def _format_methods(model: Cleaner, changes: Changes) -> str:
    seconds = sum(map(len, changes.before)) / changes.sfreq
    sentences = [
        f"We cleaned {format_count(len(changes.channels), 'channel')} ({seconds:,.0f} s at "
        f"{changes.sfreq:g} Hz), using covary {__version__}.",
        model.describe_method(),
    ]
    excluded_bands = [f"frequencies below {model.highpass_:g} Hz"] if model.highpass_ else []
    if model.notches_:
        frequencies = ", ".join(f"{frequency:g}" for frequency in model.notches_)
        excluded_bands.append(f"narrow peaks at {frequencies} Hz")
    if excluded_bands:
        sentences.append(
            f"The {' and the '.join(excluded_bands)} were neither used nor changed, and are not "
            "in the figures."
        )
    return " ".join(sentences)


def render_cleaning(
    model: Cleaner, changes: Changes, file_name: str, notes: Sequence[str]
) -> Report:
    """Return the report of a cleaned recording."""
    with use_report_style():
        figures = {
            "before_after": render_svg(partial(plot.before_after, changes), 8.4, 4.6),
            "spectra": render_svg(partial(plot.cleaned_spectra, changes), 4.2, 2.8),
            "removed": render_svg(partial(plot.removed_over_time, changes), 4.2, 2.8),
        }
    return render_template(
        "cleaning.html",
        figures,
        ReportMetadata("Cleaned recording", private_names=[file_name]),
        None,
        None,
        method=model.method_name,
        headline=format_headline(changes),
        methods=_format_methods(model, changes),
        notes=notes,
        retained_power=changes.kept(),
    )
