"""Compute task activation maps from files, and write an output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from covary.core.diagnostics import collect_warnings
from covary.core.errors import InputError
from covary.fmri import ActivationResult
from covary.fmri.base import ActivationModel
from covary.fmri.runs import find_events, list_runs
from covary.fmri.timing import get_repetition_time
from covary.io.files import list_input_files
from covary.io.images.writing import serialize_maps
from covary.io.writing import sanitize_file_stem
from covary.nulls.distribution import ALPHA
from covary.report.activation import render_activation
from covary.workflows.outputs import OutputWriter

_MAX_CONTRAST_COUNT = 50


def run_activation(
    model: ActivationModel,
    fit_arguments: Mapping[str, Any],
    contrasts: Sequence[str],
    test_arguments: Mapping[str, Any],
    output_directory: Path,
) -> tuple[list[ActivationResult], list[str]]:
    """Fit and test `model`, write `output_directory`, and return the results and the warnings."""
    images = list_runs(fit_arguments["bold_img"])
    names = [*images, *(fit_arguments["design"] or map(str, map(find_events, images)))]
    names += [*(fit_arguments["confounds"] or ()), *filter(None, [fit_arguments["mask_img"]])]
    writer = OutputWriter(
        "activation", output_directory, [path for name in names for path in list_input_files(name)]
    )
    with collect_warnings() as notes:
        model.fit(**fit_arguments)
        contrasts = list(dict.fromkeys(contrasts)) or model.conditions_
        if not 0 < len(contrasts) <= _MAX_CONTRAST_COUNT:
            raise InputError(
                f"There are {len(contrasts)} contrasts. Give 1 to {_MAX_CONTRAST_COUNT} with "
                f"--contrast."
            )
        for contrast in contrasts:  # validate before any resampling
            model.glm_map(contrast)
        results = [model.test(contrast, **test_arguments) for contrast in contrasts]
    files: dict[str, bytes] = {}
    for number, result in enumerate(results, 1):
        table = result.voxels
        table["F_significant"] = table["F"].where(table["p_fwe"] < ALPHA, 0.0)
        files |= serialize_maps(
            f"contrast{number}_{sanitize_file_stem(result.contrast.replace(' ', ''))}",
            dict(table.items()),
            result.space,
        )
    clusters = pd.concat(
        [result.to_frame() for result in results], keys=contrasts, names=["contrast"]
    )
    designs = pd.concat(model.design_matrices_, keys=range(1, len(images) + 1), names=["run"])
    tables = {
        "clusters": clusters.reset_index(0),
        "design": designs.reset_index(0, allow_duplicates=True),
    }
    record = {
        "model": repr(model),
        "contrasts": contrasts,
        "t_r": model.t_r_,
        "notes": notes,
        "seed": results[0].seed,
        "surrogates": results[0].n_resamples,
        "scheme": results[0].scheme,
        "repetition_times": list(map(get_repetition_time, model.frame_times_)),
        "start_times": [float(frame_times[0]) for frame_times in model.frame_times_],
    }
    title = Path(images[0]).name + f" and {len(images) - 1} more" * (len(images) > 1)
    writer.write_results(render_activation(model, results, title, notes), tables, record, files)
    return results, notes
