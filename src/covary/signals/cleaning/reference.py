"""Remove what reference channels, such as accelerometers or EOG, predict of a recording."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.memory import check_memory
from covary.core.validation import validate_count, validate_nonnegative
from covary.signals.cleaning.base import Cleaner
from covary.signals.embedding import (
    LagEmbedding,
    convert_gram_to_covariance,
    convolve_segment,
    parse_lags,
    split_into_folds,
)
from covary.signals.recordings import Recording, align_segments, convert_to_recording
from covary.solvers.pairs import (
    compute_moment_correlation,
    compute_variate_moments,
    solve_canonical_pairs,
)

_FOLD_COUNT = 5


class ReferenceCleaner(Cleaner):
    """Remove the artefacts that CCA finds between a recording and its lagged reference channels.

    The subtracted signal is a function of the references only, so brain signal that is absent from
    the references is retained.

    Parameters
    ----------
    reference : names, types or indices of channels of X
        The reference channels, which are unchanged. Alternatively, pass a separate recording of the
        references to `fit` and `clean`.
    lags : int or a list of int
        The lags of the references, in samples. An integer k means all lags from -k to k.
    n_remove : int or "auto"
        The number of modes to remove. "auto" removes the leading modes whose cross-validated
        correlation is at least `threshold`.
    sfreq, highpass, picks
        As for `BSSCCA`, but the default `highpass` is 0.5 Hz, or none if `sfreq` is below 50 Hz.

    Attributes
    ----------
    correlations_, held_out_ : arrays, (modes,)
    n_removed_ : int
    filters_ : data frame, (lag, reference) x channels

    Examples
    --------
    >>> brain, motion = np.random.default_rng(0).normal(size=(2, 3000, 3))
    >>> noisy = brain + np.outer(np.roll(motion[:, 0], 2), [3, 2, -1])
    >>> model = ReferenceCleaner(lags=3).fit(noisy, motion)
    >>> model.n_removed_, bool(np.std(model.clean(noisy, motion) - brain) < 0.2)
    (1, True)
    """

    method_name = "Artefacts by reference"

    def __init__(
        self,
        reference: Any = None,
        *,
        lags: int | Sequence[int] = 0,
        n_remove: int | Literal["auto"] = "auto",
        threshold: float = 0.3,
        sfreq: float | None = None,
        highpass: float | Literal["auto"] | None = "auto",
        picks: Any = None,
    ) -> None:
        self.reference = reference
        self.lags = lags
        self.n_remove = n_remove
        self.threshold = threshold
        self.sfreq = sfreq
        self.highpass = highpass
        self.picks = picks

    def _split_channels(
        self, X: Any, reference_data: Any
    ) -> tuple[Recording, pd.Index, list[Floats]]:
        """Return the recording to clean, the names of the references, and their segments."""
        if reference_data is None and self.reference is None:
            raise InputError(
                "Name the reference channels with reference=, or pass their recording after X."
            )
        references = convert_to_recording(
            X if reference_data is None else reference_data,
            "The reference",
            self.reference,
            self.sfreq,
        )
        excluded_names = list(references.channels) if reference_data is None else []
        target = convert_to_recording(
            X, picks=self.picks, sfreq=self.sfreq, excluded_names=excluded_names
        )
        return (
            target,
            references.channels,
            align_segments(references, target, ("The reference", "X")),
        )

    def fit(self, X: Any, reference: Any = None) -> Self:
        """Fit the filters from the references to each channel of `X`."""
        target, reference_names, references = self._split_channels(X, reference)
        if self.highpass not in (None, 0, "auto") and not target.sfreq:
            raise InputError(f"highpass={self.highpass!r} is in Hz, so it needs sfreq.")
        self._fit_filters(target)
        lags = [parse_lags("lags", self.lags, is_symmetric=True), np.zeros(1, np.intp)]
        p = len(lags[0]) * len(reference_names)
        views = [
            target.drop_bad_samples(self.filter_segments(segments))
            for segments in (references, target.segments)
        ]
        column_count, lag_range = p + len(target.channels), (int(lags[0][0]), int(lags[0][-1]))
        check_memory(120 * column_count**2, f"{column_count:,} lagged columns", "Use fewer lags.")
        if (embedding := LagEmbedding(views, *lag_range)).row_count < 4 * column_count:
            raise InputError(
                f"{embedding.row_count:,} samples are too few for {column_count:,} lagged columns, "
                f"which require at least {4 * column_count:,}. Use fewer lags."
            )
        covariance = convert_gram_to_covariance(embedding.compute_gram(lags))
        reference_weights, _, self.correlations_ = solve_canonical_pairs(covariance, p)
        if not reference_weights.any():
            raise InputError("The references or the channels of X are all constant.")
        folds = split_into_folds(views, _FOLD_COUNT, lag_range, keeps_trials_intact=False)
        fold_grams = [LagEmbedding(fold, *lag_range).compute_gram(lags) for fold in folds]
        self.held_out_ = _compute_held_out_correlations(fold_grams, p, reference_weights.shape[1])
        if self.n_remove == "auto":
            removed_count = int(
                np.cumprod(
                    self.held_out_ >= validate_nonnegative("threshold", self.threshold)
                ).sum()
            )
        else:
            removed_count = validate_count(
                'n_remove, unless "auto",', self.n_remove, 0, reference_weights.shape[1]
            )
        index = pd.MultiIndex.from_product([lags[0], reference_names], names=["lag", "reference"])
        artifact_weights = reference_weights[:, :removed_count]
        filters = artifact_weights @ (artifact_weights.T @ covariance[:p, p:])
        self.filters_ = pd.DataFrame(filters, index, target.channels)
        self.n_removed_ = removed_count
        self.references_ = reference_names
        return self

    def clean(self, X: Any, reference: Any = None) -> Any:
        """Return a copy of `X`, of the same type, without the artefact."""
        target, reference_names, references = self._split_channels(X, reference)
        self._check_matches_fit(target)
        if not reference_names.equals(self.references_):
            raise InputError(
                f"The references are {list(reference_names)}, but the model was fitted with "
                f"{list(self.references_)}."
            )
        lags = self.filters_.index.unique("lag").to_numpy()
        filters = self.filters_.to_numpy().reshape(len(lags), len(reference_names), -1)
        return self._subtract_artifacts(
            target,
            [
                convolve_segment(segment, lags, filters)
                for segment in self.filter_segments(references)
            ],
        )

    def describe_method(self) -> str:
        lags = self.filters_.index.unique("lag")
        criterion = f": those with a held-out correlation of at least {self.threshold:g}"
        return (
            f"We related the channels to {format_list(self.references_, 12)} by CCA, at lags of "
            f"{lags.min()} to {lags.max()} samples, and subtracted what the reference variates of "
            f"{format_count(self.n_removed_, 'mode')} "
            f"predict{criterion * (self.n_remove == 'auto')}."
        )


def _compute_held_out_correlations(fold_grams: list[Floats], p: int, mode_count: int) -> Floats:
    """Pool the variates' moments over the folds, because some folds may have no artefact."""
    total_gram, moments = sum(fold_grams), np.zeros((3, mode_count))
    for test_gram in fold_grams:
        x_weights, y_weights, _ = solve_canonical_pairs(
            convert_gram_to_covariance(total_gram - test_gram), p, count=mode_count
        )
        test_moments = compute_variate_moments(
            convert_gram_to_covariance(test_gram), x_weights, y_weights
        )
        moments[:, : x_weights.shape[1]] += test_gram[-1, -1] * test_moments
    return compute_moment_correlation(moments)
