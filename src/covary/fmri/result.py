"""The tested maps of one contrast."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage

from covary.core.formatting import format_count
from covary.core.results import Result
from covary.core.validation import validate_choice
from covary.data.spatial.images import to_image
from covary.data.spatial.spaces import Space
from covary.fmri.significance.nulls import TestedMap
from covary.nulls.distribution import ALPHA


@dataclass(frozen=True, repr=False, eq=False)
class ActivationResult(Result):
    """The result of `test`: the CCA map, and the single-voxel GLM map under the same null."""

    contrast: str
    cca: TestedMap
    glm: TestedMap
    space: Space
    scheme: str
    seed: int

    @property
    def n_resamples(self) -> int:
        """The number of surrogates."""
        return len(self.cca.null_maxima)

    @property
    def voxels(self) -> pd.DataFrame:
        """A table of `F`, `p`, `p_fwe` and their `glm_` versions, for the mask in C order."""
        columns = {
            prefix + name: values
            for prefix, tested_map in (("", self.cca), ("glm_", self.glm))
            for name, values in (
                ("F", tested_map.statistic),
                ("p", tested_map.p),
                ("p_fwe", tested_map.p_fwe),
            )
        }
        return pd.DataFrame(columns, self.space.features)

    def image(self, column: str = "F") -> Any:
        """Return `column` of `voxels` as an image. Outside the mask, F is 0 and p is 1."""
        validate_choice("column", column, list(table := self.voxels))
        return to_image(table[column], self.space, fill=float(not column.endswith("F")))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per cluster of significant voxels of one sign, with its peak in mm.

        The test is voxelwise, so the size of a cluster is no additional evidence.
        """
        grid, rows = self.space.grid, []
        assert grid.affine is not None
        mask, values = self.space.assignment >= 0, self.cca.statistic
        voxel_indices = np.argwhere(mask.reshape(grid.shape))
        for sign in (1, -1):
            is_significant = np.zeros(grid.size, bool)
            is_significant[mask] = (self.cca.p_fwe < ALPHA) & (sign * values > 0)
            label_volume, _ = ndimage.label(is_significant.reshape(grid.shape), np.ones((3, 3, 3)))
            labels = label_volume.ravel()[mask]
            for cluster in ndimage.value_indices(labels, ignore_value=0).values():
                peak = cluster[0][np.abs(values[cluster]).argmax()]
                glm_count = int(np.sum(self.glm.p_fwe[cluster] < ALPHA))
                coordinates = grid.affine[:3] @ [*voxel_indices[peak], 1]
                rows.append(
                    (
                        *coordinates.round(1),
                        values[peak],
                        self.cca.p_fwe[peak],
                        len(cluster[0]),
                        glm_count,
                    )
                )
        table = pd.DataFrame(rows, columns=["x", "y", "z", "F", "p_fwe", "voxels", "voxels_glm"])
        return table.sort_values("F", key=abs, ascending=False, ignore_index=True)

    def _format_title(self) -> str:
        cca_count, glm_count = (
            int(np.sum(tested_map.p_fwe < ALPHA)) for tested_map in (self.cca, self.glm)
        )
        return (
            f"{self.contrast}: {format_count(cca_count, 'voxel')} of {len(self.cca.p):,} with a "
            f"corrected p below {ALPHA}, and {glm_count:,} by the GLM ({self.n_resamples:,} "
            f"surrogates, scheme {self.scheme!r}, seed {self.seed})"
        )

    def __repr__(self) -> str:
        return super().__repr__() if np.any(self.cca.p_fwe < ALPHA) else self._format_title()
