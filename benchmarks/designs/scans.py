"""Simulated scans of patients and controls."""

import numpy as np


def simulate_marker_study(
    rng, controls=102, patients=95, voxels=2_000, effect=1.5, tail_dof=None, noise_scale=1.0
):
    """Return a scans x voxels array and 0/1 labels. The disease shifts one whole-brain pattern.

    Every subject expresses that pattern and four others with standard normal scores, or t scores
    with `tail_dof` degrees of freedom. Patients add `effect` to the first score, and their
    variation is multiplied by `noise_scale`. Each voxel has independent noise, and each scan has a
    global scale factor.
    """
    label = np.repeat([0, 1], [controls, patients])
    shape = (len(label), 5)
    expressions = (
        rng.standard_normal(shape) if tail_dof is None else rng.standard_t(tail_dof, shape)
    )
    expressions[:, 0] += effect * label
    scans = rng.standard_normal((len(label), voxels))
    for scan, signal in zip(
        scans, expressions @ (0.4 * rng.standard_normal((5, voxels))), strict=True
    ):
        scan += signal
    scans *= 0.05 * np.where(label, noise_scale, 1)[:, None]
    scans += rng.uniform(0.8, 1.2, voxels)
    scans *= rng.uniform(30, 60, (len(label), 1))
    return scans, label
