"""Stimulus-response CCA, which correlates a filtered stimulus with a filtered response."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.memory import check_memory
from covary.core.results import Result, build_mode_index
from covary.core.validation import check_fitted, validate_count, validate_nonnegative
from covary.execution import run_batches
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION, ModeArrays, concatenate_arrays
from covary.fitting.scoring import HELD_OUT_CORRELATION, score_batch
from covary.signals.covariance_fits import (
    CONNECTIONS,
    VIEWS,
    CovarianceDraws,
    CovarianceSource,
    project_covariances,
)
from covary.signals.embedding import (
    LagEmbedding,
    Lags,
    center_segment,
    convert_gram_to_covariance,
    convolve_segment,
    parse_lags,
    split_into_folds,
)
from covary.signals.line_noise import LineNoise, detect_stimulus_line_noise, format_line_noise
from covary.signals.recordings import (
    Recording,
    align_segments,
    check_channels,
    convert_to_recording,
)

_VIEW_LABELS = ("The stimulus", "the response")
_BATCH_CELL_COUNT = 2**16
"""Folds are solved together up to this many covariances, and larger ones in parallel."""


@dataclass(frozen=True, repr=False, eq=False)
class TrialsResult(Result):
    """The result of `LaggedCCA.cross_validate`. The correlations have shape (folds, modes)."""

    correlations: Floats
    """The signed correlations in the held-out trials."""
    training: Floats
    shifts: Lags
    """The shift that was selected on each fold's training trials, with shape (folds,)."""
    line_frequencies: tuple[float, ...]
    """The stimulus's removed line noise: in Hz, or in cycles per sample if `sfreq` is None."""
    sfreq: float | None

    def to_frame(self) -> pd.DataFrame:
        columns = {
            "r_holdout": self.correlations.mean(axis=0),
            "r_holdout_sd": self.correlations.std(axis=0, ddof=1),
            "share_positive": (self.correlations > 0).mean(axis=0),
            "r": self.training.mean(axis=0),
        }
        return pd.DataFrame(columns, build_mode_index(self.training.shape[1])).reset_index()

    def _format_title(self) -> str:
        note = format_line_noise(self.line_frequencies, self.sfreq)
        return f"Stimulus-response correlations in {len(self.training)} held-out folds{note}"


def validate_shrinkage(shrinkage: Any, row_count: int, column_count: int) -> float:
    """Return `shrinkage` if it is in [0, 1], and positive where the CCA would be degenerate."""
    if validate_nonnegative("shrinkage", shrinkage) > 1:
        raise InputError(f"shrinkage must be between 0 and 1, not {shrinkage}.")
    if not shrinkage and column_count >= row_count:
        raise InputError(
            f"CCA would find a correlation of 1 whatever the data: there are {row_count:,} samples "
            f"for {column_count:,} columns. Set shrinkage above 0, or use fewer channels or lags."
        )
    return float(shrinkage)


class LaggedCCA(BaseEstimator):
    """Relate a stimulus, at several lags, to a multichannel response.

    Both are samples x channels, a list or stack of such trials, or MNE objects. A single stimulus
    is repeated for all trials. Each trial is centred, and no lag extends beyond a trial. All times
    are in samples.

    Parameters
    ----------
    lags : int or a list of int
        Time t includes the stimulus at t - lag. An integer k means all lags from 0 to k.
    response_lags : int or a list of int
        Time t includes the response at t + lag.
    shifts : int or a list of int
        Candidate delays of the response, which are fitted separately. The shift with the highest
        first correlation is selected.
    shrinkage : float
        As for `RidgeCCA`.
    remove_line_noise : bool
        Regress line noise out of the stimulus, where it would correlate with that of the response.
        Sinusoids with over half of a channel's variance are a periodic stimulus, and are retained.

    Attributes
    ----------
    correlations_ : array, (modes,)
        The in-sample correlations, which are inflated. `cross_validate` gives held-out ones.
    filters_ : dict of "stimulus" and "response" -> data frame, (lag, channel) x modes
    patterns_ : data frame, channels x modes
        The covariance of the response's channels with its variate, for a scalp map. It is given at
        the response lag where its norm is largest.
    shift_, shift_correlations_
        The selected shift, and the correlations at every shift.
    line_frequencies_ : tuple
        The removed line noise: in Hz, or in cycles per sample if the sampling rate is unknown.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> sound, eeg = rng.normal(size=(6, 500, 1)), rng.normal(size=(6, 500, 8))
    >>> eeg[:, 7:, 2] += sound[:, :-7, 0]
    >>> model = LaggedCCA(lags=12).fit(sound, eeg)
    >>> int(model.filters_["stimulus"][1].idxmax()[0]), int(model.patterns_[1].idxmax())
    (7, 2)
    >>> model.cross_validate(sound, eeg).correlations.mean().round(1)
    np.float64(0.7)
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        lags: int | Sequence[int] = 0,
        response_lags: int | Sequence[int] = 0,
        shifts: int | Sequence[int] = 0,
        shrinkage: float = 0.0,
        remove_line_noise: bool = True,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_components = n_components
        self.lags = lags
        self.response_lags = response_lags
        self.shifts = shifts
        self.shrinkage = shrinkage
        self.remove_line_noise = remove_line_noise
        self.n_jobs = n_jobs

    def _get_view_lags(self, shift: int) -> list[Lags]:
        return [
            parse_lags("lags", self.lags) + shift,
            -parse_lags("response_lags", self.response_lags),
        ]

    def _prepare_views(
        self, stimulus: Any, response: Any
    ) -> tuple[list[Recording], list[list[Floats]], LineNoise]:
        recordings = [
            convert_to_recording(stimulus, _VIEW_LABELS[0]),
            convert_to_recording(response, "The response"),
        ]
        line_noise = LineNoise([], recordings[0].sfreq or recordings[1].sfreq)
        if self.remove_line_noise:
            line_noise = detect_stimulus_line_noise(recordings[0].segments, line_noise.sfreq)
        recordings[0] = replace(
            recordings[0], segments=line_noise.subtract_from(recordings[0].segments)
        )
        views = [align_segments(recordings[0], recordings[1], _VIEW_LABELS), recordings[1].segments]
        return recordings, views, line_noise

    def _build_embeddings(
        self, folds: Sequence[Sequence[Sequence[Floats]]], shifts: Lags
    ) -> list[LagEmbedding]:
        lags = [np.unique(self._get_view_lags(0)[0] + shifts[:, None]), self._get_view_lags(0)[1]]
        all_lags = np.concatenate(lags)
        column_count = sum(
            len(lags) * segments[0].shape[1]
            for lags, segments in zip(self._get_view_lags(0), folds[0], strict=True)
        )
        check_memory(
            8 * column_count**2 * (8 + 2 * len(folds)),
            f"{column_count:,} lagged columns",
            "Use fewer lags or channels.",
        )
        embeddings = [
            LagEmbedding(fold, int(all_lags.min()), int(all_lags.max())) for fold in folds
        ]
        for embedding in embeddings:
            embedding.precompute_products(lags)
        return embeddings

    def _fit_grams(
        self, train_grams: Floats, p: int, test_grams: Floats | None = None
    ) -> ModeArrays:
        """Fit a stack of Gram matrices, whose first `p` columns are the stimulus."""
        column_count = train_grams.shape[-1] - 1
        mode_count = validate_count(
            "n_components", self.n_components, maximum=min(p, column_count - p)
        )
        shrinkage = validate_shrinkage(
            self.shrinkage, int(train_grams[:, -1, -1].min()), column_count
        )
        draws, outputs = CovarianceDraws(convert_gram_to_covariance(train_grams)), Output.WEIGHTS
        if test_grams is not None:
            draws = draws._replace(test=convert_gram_to_covariance(test_grams))
            outputs |= Output.HELD_OUT
        fits = fit_batch(CovarianceSource(p, shrinkage), draws, FitOptions(outputs, mode_count))
        if not all(fits["weight", view].any(axis=(1, 2)).all() for view in VIEWS):
            raise InputError("The stimulus or the response does not vary within the trials.")
        return fits

    def fit(self, stimulus: Any, response: Any) -> Self:
        """Fit the filters to all trials together."""
        recordings, views, line_noise = self._prepare_views(stimulus, response)
        shifts = parse_lags("shifts", self.shifts)
        (embedding,) = self._build_embeddings([views], shifts)
        p = len(self._get_view_lags(0)[0]) * len(recordings[0].channels)

        # The first shift runs on all cores, because it caches products that the other shifts reuse.
        gram = embedding.compute_gram(self._get_view_lags(shifts[0]))

        def fit_shift(batch: range) -> ModeArrays:
            return self._fit_grams(
                embedding.compute_gram(self._get_view_lags(shifts[batch.stop]))[None], p
            )

        fits = concatenate_arrays(
            [
                self._fit_grams(gram[None], p),
                *run_batches(fit_shift, len(shifts) - 1, 1, self.n_jobs, "Shifts"),
            ]
        )
        modes = build_mode_index(self.n_components)
        self.shift_correlations_ = pd.DataFrame(
            fits[CORRELATION], pd.Index(shifts, name="shift"), modes
        )
        best_index = fits[CORRELATION][:, 0].argmax()
        self.shift_, self.correlations_ = int(shifts[best_index]), fits[CORRELATION][best_index]
        best_weights = [fits["weight", view][best_index] for view in VIEWS]
        self.filters_ = {}
        lags = self._get_view_lags(self.shift_)
        for name, view_lags, view_recording, weights in zip(
            ("stimulus", "response"), (lags[0], -lags[1]), recordings, best_weights, strict=True
        ):
            index = pd.MultiIndex.from_product(
                [view_lags, view_recording.channels], names=["lag", "channel"]
            )
            self.filters_[name] = pd.DataFrame(weights, index, modes)
        self.line_frequencies_ = line_noise.frequencies
        self.channels_ = [view_recording.channels for view_recording in recordings]
        covariances = (
            convert_gram_to_covariance(
                gram if self.shift_ == shifts[0] else embedding.compute_gram(lags)
            )[p:, p:]
            @ best_weights[1]
        )
        covariances_by_lag = covariances.reshape(len(lags[1]), -1, len(modes))
        peak_lag_indices = np.linalg.norm(covariances_by_lag, axis=1).argmax(axis=0)
        self.patterns_ = pd.DataFrame(
            covariances_by_lag[peak_lag_indices, :, modes - 1].T, recordings[1].channels, modes
        )
        return self

    def _prepare_new_views(self, stimulus: Any, response: Any) -> list[list[Floats]]:
        check_fitted(self, "filters_")
        recordings, views, _ = self._prepare_views(stimulus, response)
        for view_recording, fitted_channels, label in zip(
            recordings, self.channels_, ("The stimulus", "The response"), strict=True
        ):
            check_channels(view_recording, fitted_channels, label)
        return views

    def variates(self, stimulus: Any, response: Any) -> dict[str, list[Floats]]:
        """Return the variates of "stimulus" and "response": samples x modes for each trial.

        Lagged samples outside a trial are replaced by the trial's mean.
        """
        views, variates_by_view = self._prepare_new_views(stimulus, response), {}
        for (name, weights), lags, segments in zip(
            self.filters_.items(), self._get_view_lags(self.shift_), views, strict=True
        ):
            filters = weights.to_numpy().reshape(len(lags), -1, weights.shape[1])
            variates_by_view[name] = [
                convolve_segment(center_segment(segment), lags, filters) for segment in segments
            ]
        return variates_by_view

    def score(self, stimulus: Any, response: Any) -> float:
        """Return the correlation of the first mode in these trials."""
        (embedding,) = self._build_embeddings(
            [self._prepare_new_views(stimulus, response)], np.array([self.shift_])
        )
        x_weights, y_weights = (weights.to_numpy() for weights in self.filters_.values())
        covariance = convert_gram_to_covariance(
            embedding.compute_gram(self._get_view_lags(self.shift_))
        )
        scores = score_batch(project_covariances(covariance, x_weights, y_weights), CONNECTIONS)
        return float(scores[HELD_OUT_CORRELATION][0, 0])

    def cross_validate(self, stimulus: Any, response: Any, n_folds: int = 10) -> TrialsResult:
        """Cross-validate over consecutive trials, or over contiguous blocks of a single trial.

        Each fold selects its shift on its training data.
        """
        recordings, views, line_noise = self._prepare_views(stimulus, response)
        shifts = parse_lags("shifts", self.shifts)
        all_lags = np.concatenate(
            [*self._get_view_lags(shifts[0]), *self._get_view_lags(shifts[-1])]
        )
        fold_count = validate_count("n_folds", n_folds, minimum=2)
        lag_range = (int(all_lags.min()), int(all_lags.max()))
        embeddings = self._build_embeddings(split_into_folds(views, fold_count, lag_range), shifts)
        p, scores_by_shift = len(self._get_view_lags(0)[0]) * len(recordings[0].channels), []
        for shift in shifts:
            scores_by_shift.append(self._score_folds(embeddings, self._get_view_lags(shift), p))
        correlations = np.array(scores_by_shift)  # shifts, folds, (training, held out), modes
        shift_indices = correlations[:, :, 0, 0].argmax(axis=0)
        selected = correlations[shift_indices, np.arange(len(embeddings))]
        return TrialsResult(
            selected[:, 1],
            selected[:, 0],
            shifts[shift_indices],
            line_noise.frequencies,
            line_noise.sfreq,
        )

    def _score_folds(self, embeddings: list[LagEmbedding], lags: list[Lags], p: int) -> Floats:
        """Return the correlations with shape (folds, 2, modes): in training, and then held out."""
        fold_grams = run_batches(
            lambda b: embeddings[b.start].compute_gram(lags),
            len(embeddings),
            1,
            self.n_jobs,
            "Trials",
        )
        total_gram = sum(fold_grams)

        def fit_folds(batch: range) -> Floats:
            test_grams = np.array(fold_grams[batch.start : batch.stop])
            fits = self._fit_grams(total_gram - test_grams, p, test_grams)
            return np.stack([fits[CORRELATION], fits[HELD_OUT_CORRELATION]], axis=1)

        batch_size = max(1, _BATCH_CELL_COUNT // np.size(total_gram))
        return np.vstack(run_batches(fit_folds, len(fold_grams), batch_size, self.n_jobs, "Folds"))
