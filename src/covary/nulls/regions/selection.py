"""Select a spatial null, and reject the models and data for which none is calibrated."""

from collections.abc import Callable
from typing import Any

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.tags import StatisticKind
from covary.data.spatial.coordinates import RegionGeometry
from covary.data.spatial.region_rows import get_geometry
from covary.data.views import Views
from covary.fitting.protocol import is_batch_model
from covary.fitting.wrappers import get_tags
from covary.nulls.regions.eigenmodes import MAX_REGION_COUNT, MoranScheme, VariogramScheme
from covary.nulls.regions.spin import SpinScheme
from covary.resampling.permutations import ResamplingScheme

SPATIAL_SCHEMES: dict[str, Callable[[RegionGeometry, int], ResamplingScheme]] = {
    "spin": SpinScheme,
    "moran": MoranScheme,
    "variogram": VariogramScheme,
}
_MIN_REGION_COUNT = 20
_SUPPORTED_STATISTICS = {
    None,
    StatisticKind.STEPWISE,
    StatisticKind.OBJECTIVE,
    StatisticKind.TUNING,
    StatisticKind.REFIT,
}


def select_spatial_scheme(model: Any, data: Views, scheme: str, seed: int) -> ResamplingScheme:
    """Return the spatial null `scheme` or, for "auto", the one that suits the coordinates."""
    if data.coordinates is None:
        raise InputError(
            f"scheme={scheme!r} requires the regions' positions, as in Views(coordinates=)."
        )
    check_spatial_model(model, data, "A spatial null")
    if len(data) < _MIN_REGION_COUNT:
        raise InputError(
            f"A spatial null requires at least {_MIN_REGION_COUNT} regions, but got {len(data)}."
        )
    if (is_incomplete := data.get_missing_feature_mask()).any():
        raise InputError(
            "A spatial null requires complete maps, but values are missing in "
            f"{format_list(data.index[is_incomplete], 3)}. Drop those regions, as data.dropna() "
            "does, or drop the incomplete features."
        )
    geometry = get_geometry(data)
    if scheme == "auto":
        scheme = "spin" if geometry.is_spherical else "variogram"
    if scheme == "moran" and not _is_pls(model, data):
        raise InputError(
            f"scheme='moran' is valid only for PLS, and gives too many false positives for "
            f"{model!r}. Use scheme='auto'."
        )
    return SPATIAL_SCHEMES[scheme](geometry, seed)


def build_deflation_scheme(data: Views, scheme: ResamplingScheme) -> ResamplingScheme | None:
    """Return a null like `scheme` that can avoid given directions, or None if there is none."""
    if isinstance(scheme, SpinScheme) and len(data) <= MAX_REGION_COUNT:
        return VariogramScheme(get_geometry(data), scheme.seed)
    return scheme if scheme.mixes_rows else None


def supports_spatial_null(model: Any) -> bool:
    """Return whether `model` is linear and unsupervised, with a statistic that is calibrated."""
    tags = get_tags(model)
    is_excluded = tags.uses_labels or tags.is_nonlinear or tags.uses_kernels or tags.has_design
    kinds = {tags.null_statistic, tags.cross_product_statistic}
    return kinds <= _SUPPORTED_STATISTICS and not is_excluded


def check_spatial_model(model: Any, data: Views, null_name: str) -> None:
    """Raise InputError unless `model` is a linear, unsupervised model of two views."""
    if len(data.names) != 2:
        raise InputError(f"{null_name} requires 2 views, but the data have {len(data.names)}.")
    if not supports_spatial_null(model):
        raise InputError(
            f"{null_name} is not calibrated for {model!r}. Use a linear model without labels, such "
            "as PLS, CCA, RidgeCCA or SparseCCA."
        )


def _is_pls(model: Any, data: Views) -> bool:
    tags = get_tags(model)
    is_stepwise = StatisticKind.STEPWISE in (tags.null_statistic, tags.cross_product_statistic)
    return (
        is_stepwise
        and is_batch_model(model)
        and set(model.get_shrinkages(data.names).values()) == {1}
    )
