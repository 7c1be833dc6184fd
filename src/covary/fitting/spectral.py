"""The SVD behind CCA, PLS and ridge CCA, for one preprocessed sample or a batch of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covary.backend.arrays import Array, get_namespace, pad_modes
from covary.preprocessing.pipeline import PreprocessedSample
from covary.solvers import spectral


@dataclass(frozen=True)
class Decomposition:
    """All modes of two views. Arrays may have leading batch axes."""

    prepared: PreprocessedSample
    shrinkage: Mapping[str, Any]
    """By view, a number, or (..., 1) if each resample has a different one."""
    singular_values: Array
    coefficients: dict[str, Array]
    """By view, (..., axes, modes): the weights on the principal axes."""

    @property
    def rank(self) -> Array:
        """(...): the number of modes that exist."""
        first, second = (view.axes.rank for view in self.prepared.views.values())
        return get_namespace(first).minimum(first, second)

    @property
    def is_degenerate(self) -> Array:
        """(...): whether a correlation is 1 by construction.

        One unregularized view must span the residual space; two need only span it together.
        """
        views, xp = self.prepared.views, get_namespace(self.singular_values)
        residual_dof = xp.minimum(*(view.residual_dof for view in views.values()))
        ranks = [
            views[name].axes.rank
            for name, shrinkage in self.shrinkage.items()
            if isinstance(shrinkage, float) and shrinkage == 0
        ]
        if len(ranks) == 2:
            return ranks[0] + ranks[1] > residual_dof
        return ranks[0] >= residual_dof if ranks else xp.zeros_like(residual_dof, dtype=xp.bool)

    def get_leading_coefficients(self, mode_count: int) -> dict[str, Array]:
        """Return by view (..., axes, mode_count), with zeros for the modes that do not exist."""
        xp, device = get_namespace(self.singular_values), self.singular_values.device
        exists = xp.arange(mode_count, device=device) < self.rank[..., None, None]
        return {
            view: pad_modes(values, mode_count) * xp.astype(exists, values.dtype)
            for view, values in self.coefficients.items()
        }


def can_skip_axes(settings: Mapping[str, Any], view: str) -> bool:
    """Return whether the fit needs no principal axes of `view`, under the shrinkage `settings`."""
    return settings[view] == 1 and "cv" not in settings.values()


def decompose_views(
    prepared: PreprocessedSample, shrinkage: Mapping[str, Any], complete: bool = False
) -> Decomposition:
    """Whiten both views and compute the SVD of their cross-covariance.

    With `complete`, the coefficients of the wider view are extended to span that view.
    """
    first, second = prepared.views
    x_whitening, y_whitening = (
        spectral.compute_whitening_scales(view.axes.variances, shrinkage[name])
        for name, view in prepared.views.items()
    )
    cross = prepared.components.compute_covariance(first, second)
    left, singular_values, right = spectral.solve_whitened_svd(
        cross, x_whitening, y_whitening, complete
    )
    return Decomposition(prepared, shrinkage, singular_values, {first: left, second: right})
