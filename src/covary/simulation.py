"""Simulate views with known correlations and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.memory import check_memory
from covary.core.validation import validate_choice, validate_count
from covary.data.views import Views

_MAX_EXPLICIT_AXIS_COUNT = 256
"""A wider view has equal variances past this many axes, so that no p x p matrix is needed."""
_MAX_ATTEMPT_COUNT = 200


@dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated data, and their population parameters after confound removal."""

    data: Views
    correlations: Floats
    weights: dict[str, pd.DataFrame]
    """By view, features x modes. Each mode's sign is arbitrary."""
    loadings: dict[str, pd.DataFrame]


class _ViewPopulation:
    """One view: a power-law spectrum on random axes, scaled to features of variance 1."""

    def __init__(self, feature_count: int, decay: float, rng: np.random.Generator) -> None:
        spectrum = np.arange(1.0, feature_count + 1) ** decay
        self.feature_count, axis_count = feature_count, min(feature_count, _MAX_EXPLICIT_AXIS_COUNT)
        self._axes = np.linalg.qr(rng.standard_normal((feature_count, axis_count)))[0]
        self._leading_variances = spectrum[:axis_count]
        self._tail_variance = (
            spectrum[axis_count:].mean() if feature_count > axis_count else spectrum[-1]
        )
        self._standard_deviations = np.sqrt(
            self._axes**2 @ (self._leading_variances - self._tail_variance) + self._tail_variance
        )[:, None]

    def apply_covariance_power(self, vectors: Floats, exponent: float) -> Floats:
        """Return the unscaled covariance to the power `exponent`, times `vectors`."""
        excess = (self._leading_variances**exponent - self._tail_variance**exponent)[:, None]
        return self._tail_variance**exponent * vectors + self._axes @ (
            excess * (self._axes.T @ vectors)
        )

    def color_noise(self, white_noise: Floats) -> Floats:
        """Return L @ `white_noise`, where LL' is the correlation matrix of the features."""
        return self.apply_covariance_power(white_noise, 0.5) / self._standard_deviations

    def whiten_vectors(self, vectors: Floats) -> Floats:
        """Return L⁻¹ @ `vectors`."""
        return self.apply_covariance_power(vectors * self._standard_deviations, -0.5)

    def compute_directions(self, weights: Floats) -> Floats:
        """Return L' @ `weights`: their variates in whitened coordinates."""
        return self.apply_covariance_power(weights / self._standard_deviations, 0.5)

    def draw_weights(
        self, mode_count: int, power_step_count: int, rng: np.random.Generator
    ) -> Floats:
        """Return random orthonormal weights, after power iterations towards the leading axes."""
        weights = np.linalg.qr(rng.standard_normal((self.feature_count, mode_count)))[0]
        for _ in range(power_step_count):
            weights = np.linalg.qr(weights + self.color_noise(self.compute_directions(weights)))[0]
        return weights

    def compute_weights(self, directions: Floats) -> Floats:
        """Invert `compute_directions`."""
        return self.apply_covariance_power(directions, -0.5) * self._standard_deviations


def simulate(
    n_subjects: int = 500,
    n_features: Mapping[str, int] | Sequence[int] = (20, 10),
    correlations: float | Sequence[float] = (0.5,),
    *,
    method: Literal["cca", "pls"] = "cca",
    decay: float = -1.0,
    n_confounds: int = 0,
    n_sites: int = 0,
    site_spread: float = 1.0,
    family_size: int = 1,
    skew: float = 0.0,
    random_state: int | np.random.Generator | None = None,
) -> Simulation:
    """Draw two views with planted modes.

    Parameters
    ----------
    n_subjects : int
    n_features : two sizes, or a dict of view name -> size
        Unnamed views are "X" and "Y".
    correlations : float or list
        The population correlation of each mode, largest first. Empty or 0 gives unrelated views.
    method : "cca" or "pls"
        The method whose population solution is the planted weights.
    decay : float
        Before standardising, a view's i-th principal variance is i ** decay.
    n_confounds, n_sites : int
        Continuous confounds, and sites, that shift both views. They become the data's confounds.
    site_spread : float
        The ratio of the largest to the smallest standard deviation among sites.
    family_size : int
        Families have 1 to this many members, who correlate 0.5. They become the data's groups.
    skew : float
        The skewness of the underlying noise. It leaves the correlations as they are.

    Examples
    --------
    >>> import covary
    >>> truth = simulate(20_000, (8, 4), [0.6, 0.3], n_sites=5, random_state=0)
    >>> covary.CCA(2).fit(truth.data).correlations_.round(1)
    array([0.6, 0.3])
    """
    sizes, rhos = _validate_design(n_features, correlations)
    validate_choice("method", method, ["cca", "pls"])
    n = validate_count("n_subjects", n_subjects)
    if not (decay <= 0 and site_spread >= 1 and np.isfinite(skew)):
        raise InputError(
            "decay must be at most 0, site_spread at least 1, and skew finite, but got "
            f"decay={decay}, site_spread={site_spread} and skew={skew}."
        )
    task_description = f"Simulating {n:,} subjects with {sum(sizes.values()):,} features"
    check_memory(32 * n * sum(sizes.values()), task_description, "Reduce n_subjects or n_features.")
    rng = np.random.default_rng(random_state)
    populations = [_ViewPopulation(size, decay, rng) for size in sizes.values()]
    weights, left, singular_values, right = _draw_modes(populations, rhos, method, rng)

    families = _draw_families(n, validate_count("family_size", family_size), rng)
    first, second = (_draw_noise(size, n, families, skew, rng) for size in sizes.values())
    _add_cross_covariance(first, second, left, singular_values, right)

    confounds = pd.DataFrame(
        rng.standard_normal((n, validate_count("n_confounds", n_confounds, 0)))
    )
    confounds.columns = [f"confound_{index + 1}" for index in confounds.columns]
    sites = rng.permutation(n) % max(1, validate_count("n_sites", n_sites, 0))
    noise_scales = np.linspace(1, site_spread, max(1, n_sites))[sites]
    views, modes = {}, pd.RangeIndex(1, len(rhos) + 1, name="mode")
    truth: tuple[dict[str, pd.DataFrame], dict[str, pd.DataFrame]] = ({}, {})
    for view, view_population, noise, w in zip(
        sizes, populations, (first, second), weights, strict=True
    ):
        values = view_population.color_noise(noise * noise_scales).T
        values += confounds.to_numpy() @ rng.normal(
            0, 0.5, (n_confounds, view_population.feature_count)
        )
        if n_sites:
            values += rng.normal(0, 0.5, (n_sites, view_population.feature_count))[sites]
        names = [f"{view}_{index + 1}" for index in range(view_population.feature_count)]
        views[view] = pd.DataFrame(np.ascontiguousarray(values), columns=names, copy=False)
        directions = view_population.compute_directions(w)
        loadings = view_population.color_noise(directions / np.linalg.norm(directions, axis=0))
        truth[0][view], truth[1][view] = (pd.DataFrame(t, names, modes) for t in (w, loadings))
    if n_sites:
        confounds["site"] = [f"site_{index + 1}" for index in sites]
    return Simulation(Views(views, confounds=confounds, groups=families), rhos, *truth)


def draw_population(
    sizes: Sequence[int],
    correlation: float,
    method: str,
    decays: Sequence[float],
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return a root of the joint covariance of a one-mode population, and the mode's weights."""
    views = [_ViewPopulation(size, decay, rng) for size, decay in zip(sizes, decays, strict=True)]
    weights, *cross_svd = _draw_modes(views, np.array([correlation]), method, rng)
    first, second = np.split(np.eye(sum(sizes)), [sizes[0]])
    _add_cross_covariance(first, second, *cross_svd)
    return np.vstack([views[0].color_noise(first), views[1].color_noise(second)]), np.vstack(
        weights
    )


def _add_cross_covariance(
    first: Floats, second: Floats, left: Floats, singular_values: Floats, right: Floats
) -> None:
    """Give white noise (features, subjects) the cross-covariance with this SVD, in place."""
    variance_correction = (np.sqrt(1 - singular_values**2) - 1)[:, None] * (right.T @ second)
    second += right @ (variance_correction + singular_values[:, None] * (left.T @ first))


def _validate_design(n_features: Any, correlations: Any) -> tuple[dict[str, int], Floats]:
    if np.size(list(n_features) if isinstance(n_features, Mapping) else n_features) != 2:
        raise InputError(f"n_features must give the sizes of two views, not {n_features!r}.")
    sizes_by_view = (
        n_features if isinstance(n_features, Mapping) else dict(zip("XY", n_features, strict=True))
    )
    sizes = {view: validate_count("n_features", size) for view, size in sizes_by_view.items()}
    rhos = np.atleast_1d(np.asarray(correlations, dtype=float))
    if not np.all((rhos >= 0) & (rhos < 1)) or np.any(np.diff(rhos) > 0):
        raise InputError(f"correlations must be in [0, 1), largest first, not {correlations!r}.")
    if len(rhos) > min(sizes.values()):
        raise InputError(
            f"{len(rhos)} correlations need at least {len(rhos)} features in each view, but "
            f"n_features is {n_features!r}."
        )
    return sizes, rhos


def _draw_modes(
    populations: list[_ViewPopulation], rhos: Floats, method: str, rng: np.random.Generator
) -> tuple[list[Floats], Floats, Floats, Floats]:
    """Return the weights, and the SVD of the cross-covariance in whitened coordinates."""
    for attempt in range(_MAX_ATTEMPT_COUNT):
        # Later attempts are biased towards the leading axes, where a strong PLS mode must lie.
        unit_weights = [p.draw_weights(len(rhos), attempt // 10, rng) for p in populations]
        directions = [
            p.compute_directions(u) for p, u in zip(populations, unit_weights, strict=True)
        ]
        variances = [np.sum(d**2, axis=0) for d in directions]
        if any(np.any(v[:1] <= 0.5) for v in variances):
            continue
        if method == "cca":
            bases = [np.linalg.qr(d)[0] for d in directions]
            weights = [p.compute_weights(b) for p, b in zip(populations, bases, strict=True)]
            return weights, bases[0], rhos, bases[1]
        covariances = rhos * np.sqrt(variances[0] * variances[1])
        (qx, rx), (qy, ry) = (
            np.linalg.qr(p.whiten_vectors(u))
            for p, u in zip(populations, unit_weights, strict=True)
        )
        left, singular_values, right = np.linalg.svd(rx * covariances @ ry.T)
        if np.all(singular_values < 1) and np.all(np.diff(covariances) <= 0):
            return unit_weights, qx @ left, singular_values, qy @ right.T
    raise InputError(
        f"No population was found with PLS modes of {rhos.tolist()}. Lower the correlations, or "
        "bring decay nearer to 0."
    )


def _draw_families(n: int, max_size: int, rng: np.random.Generator) -> NDArray[np.intp] | None:
    if max_size == 1:
        return None
    return np.repeat(np.arange(n), rng.integers(1, max_size + 1, n))[:n]


def _draw_noise(
    feature_count: int,
    n: int,
    families: NDArray[np.intp] | None,
    skew: float,
    rng: np.random.Generator,
) -> Floats:
    """Return independent features with unit variance, (features, subjects)."""

    def draw_skewed(skewness: float) -> Floats:
        if skewness == 0:
            return rng.standard_normal((feature_count, n))
        shape = 4 / skewness**2
        return (rng.standard_gamma(shape, (feature_count, n)) - shape) * skewness / 2

    if families is None:
        return draw_skewed(skew)
    # Averaging two draws lowers their skewness by √2.
    return (draw_skewed(skew * 2**0.5) + draw_skewed(skew * 2**0.5)[:, families]) / 2**0.5
