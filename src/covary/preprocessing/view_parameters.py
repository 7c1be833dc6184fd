"""The validated preprocessing parameters of one view."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from covary.core.errors import InputError
from covary.core.validation import validate_choice, validate_count


@dataclass(frozen=True)
class ViewParameters:
    """The values of `Prepare`'s parameters for one view."""

    is_pairwise: bool
    max_missing: float | None
    max_dominant: float | None
    distribution: str | None
    scale: bool | Literal["robust"]
    pca: float | None
    stores_state: bool = True
    """False if the fitted steps will never be applied to new subjects."""
    lasso: int | None = None
    pca_l1_bound: float | None = None
    site_name: Any = None
    """The categorical confound over whose levels the view is harmonized."""

    @property
    def has_sparse_reduction(self) -> bool:
        """Whether the dimensionality reduction retains only a subset of the features."""
        return self.lasso is not None or self.pca_l1_bound is not None

    @property
    def requires_sorting(self) -> bool:
        """Whether the view's row steps depend on the sorted values of each column."""
        return bool(self.distribution) or self.max_dominant is not None or self.scale == "robust"

    @property
    def requires_rows(self) -> bool:
        """Whether the view requires `RowSteps` even if it has no missing values."""
        return self.site_name is not None or self.has_other_row_steps

    @property
    def has_other_row_steps(self) -> bool:
        """Whether the view requires `RowSteps` for a step other than harmonization."""
        is_normal, is_robust = self.distribution == "inverse_normal", self.scale == "robust"
        return is_normal or is_robust or self.max_dominant is not None or self.has_sparse_reduction


def build_view_parameters(
    missing: str,
    max_missing: Any,
    max_dominant: Any,
    distribution: Any,
    scale: Any,
    pca: Any,
    pca_l1_bound: Any,
    lasso: Any,
    harmonize: Any,
) -> ViewParameters:
    """Validate the values of `Prepare`'s parameters for one view, and return them."""
    validate_choice(
        "distribution", distribution, [None, "rank", "inverse_normal", "rank_residuals"]
    )
    if not (isinstance(scale, bool | np.bool_) or (isinstance(scale, str) and scale == "robust")):
        raise InputError(f"scale must be True, False or 'robust', not {scale!r}.")
    for name, fraction in (("max_missing", max_missing), ("max_dominant", max_dominant)):
        if fraction is not None and not (isinstance(fraction, Real) and 0 <= float(fraction) <= 1):
            raise InputError(f"{name} must be a fraction in [0, 1], not {fraction!r}.")
    if pca_l1_bound is not None and not (
        pca and isinstance(pca_l1_bound, Real) and 0 < float(pca_l1_bound) <= 1
    ):
        raise InputError(
            f"pca_l1_bound requires pca, and must be above 0 and at most 1, not {pca_l1_bound!r}."
        )
    if not isinstance(harmonize, str | None):
        raise InputError(
            f"harmonize must be the name of a confound, such as 'site', not {harmonize!r}."
        )
    lasso = None if lasso is None else validate_count("lasso", lasso)
    scale = scale if isinstance(scale, str) else bool(scale)
    return ViewParameters(
        missing == "pairwise",
        max_missing,
        max_dominant,
        distribution,
        scale,
        _validate_pca(pca),
        lasso=lasso,
        pca_l1_bound=None if pca_l1_bound is None else float(pca_l1_bound),
        site_name=harmonize,
    )


def _validate_pca(pca: object) -> float | None:
    if pca is None:
        return None
    if isinstance(pca, Integral):
        return validate_count("pca", pca)
    if isinstance(pca, Real) and 0 < float(pca) <= 1:
        return float(pca)
    raise InputError(
        "pca must be an integer number of components, or a fraction of the variance such as 0.9, "
        f"not {pca!r}."
    )
