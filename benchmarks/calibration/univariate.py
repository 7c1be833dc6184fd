"""Error rates and power of `univariate_test` under each correction.

Run with `python -m benchmarks.calibration.univariate`. Each study relates images of 7 x 6 x 5
voxels to two scores. In the rows with an effect, 18 voxels follow the first score. Power is the
fraction of those that are significant. An error is any other significant pair for "max", the false
discovery proportion for "fdr", and any significant voxel of the second score's map for "cluster"
and "tfce", which make no claim about single voxels.
"""

from functools import cache, partial

import nibabel
import numpy as np
import pandas as pd
from scipy import ndimage

import covary
from benchmarks.calibration.runner import print_rates
from covary.core.correction_names import CORRECTION_DESCRIPTIONS
from covary.fitting.arrangement import arrange_data

SHAPE = (7, 6, 5)
DESIGNS = {
    "smooth": "Smooth images, 40 subjects",
    "noise": "Noise that follows a confound, 80 subjects",
    "families": "30 families of 1 to 3 at 4 sites",
    "lesions": "Binary lesions and skewed scores, 80 subjects",
    "missing": "Up to 40% missing, 8 confounds, 80 subjects",
}
_EFFECTS = {"smooth": 0.55, "noise": 0.6, "families": 0.6, "lesions": 0.8, "missing": 0.55}
_IS_ACTIVE = np.pad(np.ones((3, 3, 2), bool), [(1, 3), (1, 2), (1, 2)]).ravel()


@cache
def _read_template():
    image = nibabel.Nifti1Image(
        np.arange(1.0, 1 + 2 * np.prod(SHAPE)).reshape(*SHAPE, 2), np.eye(4)
    )
    return covary.read_images(image)


def _draw_images(count, width, rng):
    fields = ndimage.gaussian_filter(
        rng.normal(size=(count, *SHAPE)), (0, *[width] * 3), mode="wrap"
    )
    return fields.reshape(count, -1) / fields.std()


def simulate_study(design, effect, rng):
    """Return the images and scores of one study."""
    families = np.repeat(np.arange(30), np.tile([1, 2, 3], 10))
    count = {"smooth": 40, "families": len(families)}.get(design, 80)
    images = _draw_images(count, 1.2 if design == "smooth" else 0.7, rng)
    scores, options = rng.normal(size=(count, 2)), {}
    confounds = pd.DataFrame(rng.normal(size=(count, 8 if design == "missing" else 1)))
    if design == "noise":
        scales = np.exp(0.5 * confounds.to_numpy())
        images, scores = images * scales, scores * scales
    elif design == "families":
        images = 0.6 * images + 0.8 * _draw_images(30, 0.7, rng)[families]
        scores = 0.6 * scores + 0.8 * rng.normal(size=(30, 2))[families]
        options = {"groups": families, "strata": families % 4}
    images += effect * np.outer(scores[:, 0], _IS_ACTIVE)
    if design == "lesions":
        sizes = 0.5 * rng.normal(size=(count, 1))
        images, scores = 1.0 * (images + sizes > np.linspace(0.8, 2.2, 210)), np.exp(0.7 * scores)
    else:
        images += 0.5 * confounds[[0]].to_numpy()
    scores += 0.5 * confounds[[0]].to_numpy()
    if design == "missing":
        images[rng.random((count, 1)) < np.linspace(0, 0.4, 7).repeat(30)] = np.nan
        scores[rng.random(scores.shape) < [0.1, 0.4]] = np.nan
    scans = pd.DataFrame(images, columns=(template := _read_template()).columns)
    scans.attrs = template.attrs
    views = {"brain": scans, "scores": scores}
    return covary.Views(views, confounds=confounds, check_codes=False, **options)


@covary.resources(memory="2GB")  # a budget skips the allocator's set-up, which costs 5 ms a call
def run_study(design, effect, rng):
    """Return the error under each correction, and then the power."""
    # The confound terms are selected once, as each test would select them.
    data = arrange_data(covary.Prepare(missing="pairwise"), simulate_study(design, effect, rng))
    is_true = np.outer(_IS_ACTIVE, [effect > 0, False])
    errors, powers = [], []
    for name in CORRECTION_DESCRIPTIONS:
        options = {"correction": name, "n_resamples": 99, "random_state": rng, "n_jobs": 1}
        is_significant = covary.univariate_test(data, **options).p_values.to_numpy() <= 0.05
        is_false = is_significant & ~is_true
        if name == "fdr":
            errors.append(is_false.sum() / max(1, is_significant.sum()))
        else:
            errors.append((is_false if name == "max" or not effect else is_false[:, 1]).any())
        powers.append(is_significant[is_true].mean() if effect else np.nan)
    return errors + powers


ROWS = [
    (f"No effect: {label}", partial(run_study, name, 0.0), 1) for name, label in DESIGNS.items()
]
ROWS += [
    (f"With an effect: {label}", partial(run_study, name, _EFFECTS[name]), 0.1)
    for name, label in DESIGNS.items()
]

if __name__ == "__main__":
    columns = [f"{kind}, {name}" for kind in ("Error", "Power") for name in CORRECTION_DESCRIPTIONS]
    print_rates(__doc__, "benchmarks.calibration.univariate", columns, 2_000)
