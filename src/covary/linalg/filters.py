"""Prewhitening filters for time series. A filter is one gain per cosine-transform coefficient."""

from collections.abc import Sequence

import numpy as np
import scipy  # it imports a submodule on first use
from scipy.fft import dct, idct

from covary.backend.arrays import Array, Floats

_BAND_COUNT = 12


def compute_dct(series: Array, axis: int = 0) -> Floats:
    """Return the orthonormal discrete cosine transform of `series` along `axis`."""
    return dct(series, axis=axis, norm="ortho")


def invert_dct(coefficients: Floats) -> Floats:
    """Return the series whose `compute_dct` is `coefficients`."""
    return idct(coefficients, axis=0, norm="ortho")


def apply_filter(table: Floats, filter_gains: Floats) -> Floats:
    """Filter each column of `table` with zero phase and no boundary discontinuity."""
    return invert_dct(compute_dct(table) * filter_gains[:, None]) if table.size else table


def design_prewhitening_filter(tables: Sequence[Floats]) -> Floats:
    """Return the gains of one filter that attenuates the bands in which all `tables` are strong.

    A shared filter preserves the associations between the tables. It follows the geometric mean
    of their power, in bands that widen with frequency.
    """
    spectra, n = [compute_dct(table) for table in tables], len(tables[0])
    powers = np.array([np.vecdot(spectrum, spectrum) for spectrum in spectra])
    active_frequencies = np.flatnonzero(
        np.all(powers > 1e-12 * powers.max(axis=1, keepdims=True), axis=0)
    )
    if len(active_frequencies) < 2 * _BAND_COUNT:
        return np.ones(n)
    band_edges = np.unique(
        np.geomspace(3, len(active_frequencies), _BAND_COUNT).astype(int) // 3 * 3
    )[:-1]
    bands = np.split(active_frequencies, band_edges)
    band_log_powers = [np.log(powers[:, band].mean(axis=1)).mean() for band in bands]
    log_power = np.interp(
        np.log1p(range(n)), [np.log1p(band).mean() for band in bands], band_log_powers
    )
    # Wide bands miss a narrow spectral peak, which remains in the residual power.
    residual_power = np.ones_like(powers)
    residual_power[:, active_frequencies] = (
        ratios := powers[:, active_frequencies] / np.exp(log_power[active_frequencies])
    ) / ratios.mean(axis=1, keepdims=True)
    for width in (n / 60, n / 250):
        smoothed_power = scipy.ndimage.gaussian_filter1d(
            residual_power, min(max(width, 3), 100), axis=1
        )
        log_peaks = np.log(smoothed_power + 1e-6).mean(axis=0)
        log_power, residual_power = log_power + log_peaks, residual_power / np.exp(log_peaks)
    return np.exp(-np.maximum(log_power - np.median(log_power), 0) / 2)
