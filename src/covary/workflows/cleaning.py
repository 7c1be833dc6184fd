"""Clean a recording in a file, and write an output directory."""

from pathlib import Path

import pandas as pd

from covary.core.diagnostics import collect_warnings
from covary.core.errors import InputError
from covary.io.recordings.reader import (
    list_source_files,
    read_recording,
    select_channels,
    serialize_recording,
)
from covary.report.cleaning import render_cleaning
from covary.signals import BSSCCA, ReferenceCleaner
from covary.signals.cleaning.changes import Changes
from covary.workflows.outputs import OutputWriter


def run_cleaning(
    model: BSSCCA | ReferenceCleaner, file: Path, output_directory: Path
) -> tuple[Changes, list[Path], list[str]]:
    """Clean `file`, and return the changes, the paths of the cleaned files and the warnings.

    The model's `picks` and `reference` may contain glob patterns.
    """
    with collect_warnings() as notes:
        source = read_recording(file)
        writer = OutputWriter("denoise", output_directory, list_source_files(file, source))
        if isinstance(source, pd.DataFrame) and not (model.picks and model.sfreq):
            names = ", ".join(source.columns[:12]) + ", ..." * (source.shape[1] > 12)
            sfreq_hint = "" if model.sfreq else "--sfreq, in Hz, and "
            raise InputError(
                f"A table needs {sfreq_hint}--channels, so that no time or trigger column is "
                f"treated as a channel. '*' selects all of its columns: {names}"
            )
        for name in ("picks", "reference"):
            if patterns := getattr(model, name, None):
                model.set_params(**{name: select_channels(patterns, source)})
        cleaned = model.fit(source).clean(source)
        changes = Changes.of(model, source, cleaned)
        contents = serialize_recording(cleaned, file, list(model.channels_))
    files = {f"cleaned/{name}": content for name, content in contents.items()}
    record = {"model": type(model).__name__, "settings": model.get_params(), "notes": notes}
    record |= {"channels": list(model.channels_), "sfreq": model.sfreq_, "notches": model.notches_}
    page = render_cleaning(model, changes, file.name, notes)
    writer.write_results(page, {"bands": changes.kept().reset_index()}, record, files)
    return changes, [output_directory / name for name in files], notes
