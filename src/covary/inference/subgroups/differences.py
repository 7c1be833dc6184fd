"""The tests of a difference between two groups, from bootstrap samples centred on the estimates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.fitting.loadings import transform_fisher
from covary.inference.subgroups.paired_fits import Modes
from covary.inference.subgroups.samples import GroupSample
from covary.linalg.column_chunks import Float32Array
from covary.nulls.corrections import Correction, MapTile
from covary.nulls.distribution import NullDistribution

_ROUNDING_DECIMALS = 12
"""A smaller difference in weight, as in a view with one feature, is rounding error."""
_COSINE_QUANTILE, _MIN_COSINE = 0.25, 0.2


def compute_fisher_z(fits: Sequence[Modes]) -> Floats:
    """Return (batch, separate or common weights, groups, modes)."""
    first, second, common = (fit.correlations for fit in fits)
    return transform_fisher(np.stack([np.concatenate([first, second], axis=1), common], axis=1))


class DifferenceTests:
    """The observed `fits` to each group and to both, with the tests of their differences."""

    def __init__(self, fits: Sequence[Modes], samples: Sequence[GroupSample]) -> None:
        self._fits, self._views = fits, samples[0].source.data.names
        self._factors = np.array([sample.deviation_factor for sample in samples]) * [1, -1]
        self._z = compute_fisher_z(fits)
        self._feature_z = [transform_fisher(values) for values in fits[2].cross_loadings]
        # One standard error serves all features. Estimated ones would make the maximum liberal.
        self._feature_error = np.sqrt(sum(1 / (len(s.source.data) - 3) for s in samples))

    def compute_deviations(self, unmatched: Sequence[Modes]) -> dict[Any, Any]:
        """Return what the tests require of a batch of resampled fits."""
        pairs = zip(unmatched, self._fits, strict=True)
        resampled = [modes.match_reference(fit.get_reference())[0] for modes, fit in pairs]
        deviations: dict[Any, Any] = {
            "strength": self._factors @ (compute_fisher_z(resampled) - self._z)
        }
        for index, view in enumerate(self._views):
            changes = np.stack(
                [resampled[g].weights[index] - self._fits[g].weights[index] for g in (0, 1)], axis=1
            ).round(_ROUNDING_DECIMALS)
            deviations["pattern", view] = np.einsum("bgfm,bhfm->bmgh", changes, changes)
            changes = transform_fisher(resampled[2].cross_loadings[index]) - self._feature_z[index]
            z = np.einsum("g,bgfm->bmf", self._factors / self._feature_error, changes)
            deviations["features", view] = z.astype(np.float32)
        return deviations

    def compare_strengths(self, deviations: dict[Any, Any]) -> Floats:
        """Return the larger p of the separate and the common weights, or 1 if their signs differ.

        Separate weights overfit more in the smaller group, and common weights favour the larger.
        """
        observed = self._z[0, :, 0] - self._z[0, :, 1]
        p = NullDistribution(np.abs(observed), np.abs(deviations["strength"])).compute_p_values()
        return np.where(observed[0] * observed[1] > 0, p.max(axis=0), 1.0)

    def compare_patterns(self, deviations: dict[Any, Any]) -> Floats:
        """Return the p of the squared distance between the groups' unit-norm weights.

        An estimate contains noise, so resamples are closer to it than it is to the population's
        weights. With many features that makes the plain bootstrap very liberal. Each group's
        deviations are therefore lengthened from the chord of their angle to its tangent.
        """
        observed, null = 0.0, 0.0
        for index, view in enumerate(self._views):
            difference = self._fits[0].weights[index][0] - self._fits[1].weights[index][0]
            observed += np.sum(difference.round(_ROUNDING_DECIMALS) ** 2, axis=0)
            products = deviations["pattern", view]
            cosines = np.quantile(1 - np.linalg.diagonal(products) / 2, _COSINE_QUANTILE, axis=0)
            cosines = np.maximum(cosines, _MIN_COSINE)
            factors = self._factors * np.sqrt((1 + cosines) / 2) / cosines
            null += np.einsum("mg,bmgh,mh->bm", factors, products, factors)
        return NullDistribution(np.asarray(observed), np.asarray(null)).compute_p_values()

    def compare_features(
        self, deviations: dict[Any, Any], correction: Correction, n_jobs: int | None
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return by view the z and the corrected p of the differences in cross-loading.

        The weights cannot serve here: noise shrinks unit-norm weights more in the smaller group.
        """
        statistics = {
            view: np.where(z[0].any(axis=0), z[0, 0] - z[0, 1], np.nan) / self._feature_error
            for view, z in zip(self._views, self._feature_z, strict=True)
        }
        null_maps = _StoredNullMaps(
            {view: deviations["features", view] for view in self._views},
            np.arange(len(deviations["strength"])),
        )
        corrected = correction.correct_maps(statistics, null_maps, n_jobs, "Group features")
        return statistics, corrected.p_values


@dataclass(frozen=True)
class _StoredNullMaps:
    """The `NullMaps` of arrays by view, (resamples, modes, features)."""

    values: dict[str, Float32Array]
    resample_indices: NDArray[np.intp]
    batch_size: int = 200
    log_distinct_count: float = inf

    def iterate_tiles(self, batch: range) -> Iterator[MapTile]:
        for view, values in self.values.items():
            yield MapTile(view, slice(None), slice(None), values[batch.start : batch.stop])
