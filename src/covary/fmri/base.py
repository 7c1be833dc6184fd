"""The base class of activation models: their parameters and public methods."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count
from covary.core.scheme_names import Surrogate
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import (
    check_fitted,
    validate_choice,
    validate_count,
    validate_nonnegative,
)
from covary.data.spatial.images import to_image
from covary.data.spatial.spaces import Space
from covary.execution import run_as_job
from covary.fmri import design as designs
from covary.fmri.contrasts import parse_contrast
from covary.fmri.neighborhoods import (
    FilterNeighborhoods,
    Neighborhoods,
    build_oriented_filters,
    find_spanned_axes,
)
from covary.fmri.result import ActivationResult
from covary.fmri.run_fits import EventSettings, build_run_designs, fit_runs
from covary.fmri.runs import list_runs, open_runs
from covary.fmri.significance.surrogates import NULL_POOL_SIZE, ContrastFit, SurrogateTest
from covary.fmri.timing import (
    MAX_REPETITION_TIME,
    check_even_spacing,
    get_repetition_time,
)
from covary.io.images.regions import read_mask
from covary.nulls.distribution import ALPHA
from covary.resampling.surrogates import SURROGATE_SCHEMES

_MAX_SURROGATE_COUNT = 100_000


class ActivationModel(BaseEstimator, ABC):
    """An activation model, whose subclasses define each voxel's series and fit their weights."""

    neighbourhood: str
    fwhm: float | None
    t_r: float | None
    slice_time_ref: float | None
    hrf_model: str
    high_pass: float
    noise_model: str
    n_jobs: int | None
    t_r_: float | None
    frame_times_: list[Floats]
    """For each run with events, the time of each volume in seconds."""

    def _validate_parameters(self) -> None:
        validate_choice("hrf_model", self.hrf_model, designs.HRF_MODELS)
        validate_choice("noise_model", self.noise_model, ["auto", "ols"])
        validate_choice("neighbourhood", self.neighbourhood, ["3d", "2d"])
        validate_nonnegative("high_pass", self.high_pass)
        if validate_nonnegative("slice_time_ref", self.slice_time_ref or 0) > 1:
            raise InputError(
                "slice_time_ref must be a fraction of the repetition time, from 0 to 1, but got "
                f"{self.slice_time_ref}."
            )
        for name in ("t_r", "fwhm"):
            if (value := getattr(self, name)) is not None and not validate_nonnegative(name, value):
                raise InputError(f"{name} must be above 0, but got {value}.")

        if self.t_r is not None and self.t_r > MAX_REPETITION_TIME:
            raise InputError(
                f"t_r is in seconds and must be at most {MAX_REPETITION_TIME}, but got "
                f"{self.t_r:g}."
            )

    @abstractmethod
    def _create_neighborhoods(self, mask: Any) -> Neighborhoods: ...

    @abstractmethod
    def _fit_contrast(self, regressors: list[Floats]) -> ContrastFit: ...

    def _list_objective_contrasts(self, contrast: pd.Series) -> list[pd.Series]:
        """Return `contrast`, followed by any other contrasts that the weights are fitted to."""
        return [contrast]

    def _get_null_pool_size(self) -> int:
        """Return the number of null values, pooled over voxels, for uncorrected p-values."""
        return NULL_POOL_SIZE

    def _create_filter_neighborhoods(self, mask: Any) -> FilterNeighborhoods:
        affine, is_planar = self.space_.grid.affine, self.neighbourhood == "2d"
        assert affine is not None
        voxel_sizes = np.linalg.norm(affine[:3, :3], axis=0)
        is_spanned = find_spanned_axes(mask.shape, is_planar)
        self.fwhm_ = self.fwhm or 2 * float(voxel_sizes[is_spanned | ~is_spanned.any()].min())
        if is_spanned.any() and self.fwhm_ < (min_fwhm := voxel_sizes[is_spanned].max()):
            raise InputError(
                f"Oriented filters require an fwhm of at least one voxel ({min_fwhm:.3g} mm), but "
                f"got {self.fwhm_:.3g}."
            )
        filters = build_oriented_filters(voxel_sizes, is_spanned, self.fwhm_)
        return FilterNeighborhoods(mask, filters, self._glm.residuals, self.n_jobs)

    def fit(
        self,
        bold_img: Any,
        design: Any = None,
        *,
        mask_img: Any = None,
        confounds: Any = None,
        confound_columns: Any = None,
    ) -> Self:
        """Prewhiten each run and regress out its design matrix.

        Parameters
        ----------
        bold_img : 4-D image or path; or a list or a pattern of them, one for each run
            Realigned, on one grid, and not smoothed.
        design : table or path; one for each run
            A design matrix, in nilearn's format; or BIDS events, with `onset`, `duration` and
            `trial_type`. By default the `_events.tsv` that BIDS assigns to each `_bold` file.
        mask_img : image or path
            By default all voxels that vary.
        confounds : table or path; one for each run
            Volumes x columns, such as motion.
        confound_columns : names or patterns
            The columns to use, such as ["trans_?", "rot_?"]; by default all.
        """
        self._validate_parameters()
        runs = open_runs(images := list_runs(bold_img))
        settings = EventSettings(self.t_r, self.slice_time_ref, self.hrf_model, self.high_pass)
        run_designs = build_run_designs(images, runs, design, confounds, confound_columns, settings)
        self.design_matrices_, self.conditions_ = run_designs.matrices, run_designs.conditions
        self.frame_times_ = frame_times = run_designs.frame_times
        self.t_r_ = get_repetition_time(frame_times[-1]) if frame_times else None
        requested_mask = read_mask(mask_img, runs[0])
        self._glm, mask = fit_runs(
            runs, run_designs.matrices, requested_mask, self.noise_model != "ols", self.n_jobs
        )
        if mask_img is not None and (excluded_count := int(np.sum(requested_mask & ~mask))):
            emit_warning(
                f"Left out {format_count(excluded_count, 'voxel')} of the mask with zero residual "
                "variance or missing values."
            )
        voxel_indices = np.where(mask, mask.cumsum() - 1, -1).astype(np.int32)
        self.space_ = Space(
            runs[0].grid, voxel_indices, pd.RangeIndex(mask.sum(), name="voxel"), False
        )
        self._update_neighborhoods()
        if self._glm.residual_dof < 2 * self._neighborhoods.series_count:
            raise InputError(
                f"{self._glm.residual_dof} residual degrees of freedom are too few to fit the "
                f"weights of {self._neighborhoods.series_count} series. Use more volumes, fewer "
                "confounds, or neighbourhood='2d'."
            )
        return self

    def _update_neighborhoods(self) -> None:
        self._neighborhoods = self._create_neighborhoods(
            (self.space_.assignment >= 0).reshape(self.space_.grid.shape)
        )

    def _compute_regressors(self, contrast: Any) -> list[Floats]:
        check_fitted(self, "_neighborhoods")
        columns = pd.Index([name for matrix in self.design_matrices_ for name in matrix]).unique()
        weights = parse_contrast(contrast, columns)
        incomplete_run_count = sum(
            not weights.index.isin(design.columns).all() for design in self.design_matrices_
        )
        if 0 < incomplete_run_count < len(self.design_matrices_):
            emit_warning(
                f"{contrast} leaves out {format_count(incomplete_run_count, 'run')} without all of "
                "its columns."
            )
        return self._glm.compute_regressors(self._list_objective_contrasts(weights))

    def _build_image(self, values: Floats) -> Any:
        return to_image(values, self.space_)

    def contrast_map(self, contrast: Any) -> Any:
        """Return an image of F with the sign of the effect. It is not F-distributed: see `test`.

        A contrast is a column's name, a sum such as "face - house", a dict, or a vector of weights.
        """
        return self._build_image(self._fit_contrast(self._compute_regressors(contrast)).statistic)

    def glm_map(self, contrast: Any) -> Any:
        """Return an image of signed F for the single-voxel GLM, whose F is t²."""
        effects = self._glm.compute_effects(self._compute_regressors(contrast))
        return self._build_image(
            self._glm.compute_statistics(effects, in_residual_space=False)[:, 0]
        )

    def weights_map(self, contrast: Any) -> Any:
        """Return a 4-D image of each voxel's weights on its standardised series, centre first."""
        return self._build_image(self._fit_contrast(self._compute_regressors(contrast)).weights)

    def test(
        self,
        contrast: Any,
        *,
        n_resamples: int = 999,
        scheme: Surrogate = "phase",
        random_state: RandomState = None,
    ) -> ActivationResult:
        """Compute voxelwise and family-wise p-values by refitting on surrogate residuals."""
        validate_choice("scheme", scheme, SURROGATE_SCHEMES)
        surrogate_count = validate_count(
            "The number of surrogates", n_resamples, maximum=_MAX_SURROGATE_COUNT
        )
        if 1 / (1 + surrogate_count) >= ALPHA:
            emit_warning(
                f"With {surrogate_count} surrogates no corrected p can be below {ALPHA}. Use more."
            )
        seed, regressors = resolve_seed(random_state), self._compute_regressors(contrast)
        for frame_times in self.frame_times_:
            check_even_spacing(frame_times)
        contrast_fit, glm, space = self._fit_contrast(regressors), self._glm, self.space_
        test = SurrogateTest(glm, self._neighborhoods, regressors, scheme, seed)
        bases = [run.basis for run in glm.runs]
        job_key = (
            self,
            glm.residuals,
            bases,
            regressors,
            space.grid,
            space.assignment,
            scheme,
            seed,
        )
        with run_as_job(job_key, surrogate_count, self.n_jobs):
            maps = test.compute_maps(
                contrast_fit, surrogate_count, self._get_null_pool_size(), self.n_jobs
            )
        return ActivationResult(str(contrast), *maps, space, scheme, seed)

    @abstractmethod
    def describe_method(self) -> str:
        """Return the methods sentence on how the fitted model weights each neighbourhood."""

    def _describe_plane(self) -> str:
        return " within slices" * (self.neighbourhood == "2d")

    def _describe_filters(self) -> str:
        plane = self._describe_plane()
        return f"oriented filters{plane}, which add up to a Gaussian of {self.fwhm_:.3g} mm FWHM"

    @property
    def can_spread_activation(self) -> bool:
        """Whether an inactive voxel can become significant through its active neighbours."""
        return True
