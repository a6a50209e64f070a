"""Computes signal levels for display: waterfall rows, traces and spectrograms.

Detection does not use these functions, so they favour speed and legibility over accuracy.
"""

import warnings

import numpy as np

from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.stft import DB_PER_LN_POWER, build_dft_matrix

# The common-mode level is estimated from at least this many evenly spaced channels.
COMMON_MODE_CHANNELS = 24
# The correction is limited to this, so that a high-level signal on every channel remains visible.
MAX_COMMON_MODE_DB = 4.0
# A spectrogram subtracts this fraction of each bin's median level. It is below 1 so that steady
# tones, such as mains hum, remain visible.
WHITENING_FRACTION = 0.75
# A spectrogram's frame length is the power of two nearest to this duration, within these limits.
SPECTROGRAM_FRAME_S = 0.03
MIN_FRAME_SAMPLES = 32
MAX_FRAME_SAMPLES = 256


def compute_differences(samples: np.ndarray) -> np.ndarray:
    """Return the first differences of `samples` along its first axis, which remove drift.

    Integer differences are signed and have the input's width. They may wrap, which is acceptable
    for display.
    """
    with np.errstate(all="ignore"):
        differences = samples[1:] - samples[:-1]
    return differences.view(differences.dtype.str.replace("u", "i"))


def find_extrema(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the maxima and the minima of `values` along its first axis, ignoring NaN."""
    # numpy does not vectorise `fmax` and `fmin` for integers.
    if values.dtype.kind == "f":
        return np.fmax.reduce(values), np.fmin.reduce(values)
    return np.maximum.reduce(values), np.minimum.reduce(values)


def compute_peak_to_peak_db(maxima: np.ndarray, minima: np.ndarray) -> np.ndarray:
    """Return `maxima - minima` as a float32 level in dB, or NaN where it is not positive.

    The peak-to-peak amplitude is the cheapest measure of level that shows every short impact.
    """
    with np.errstate(all="ignore"):
        amplitudes = np.subtract(maxima, minima, dtype=np.float32)
        return 2 * DB_PER_LN_POWER * np.log(np.where(amplitudes > 0, amplitudes, np.float32("nan")))


def compute_row_levels_db(samples: np.ndarray, row_samples: int) -> np.ndarray:
    """Return the peak-to-peak level of the differences in each row of `row_samples` time steps.

    `samples` has shape (time, channel), and the result has shape (row, channel). An incomplete last
    row is dropped. A level is NaN where the signal is constant or missing.
    """
    stop_index = len(samples) // row_samples * row_samples
    rows = samples[:stop_index].reshape(-1, row_samples, samples.shape[1])
    differences = compute_differences(rows.swapaxes(0, 1))
    return compute_peak_to_peak_db(*find_extrema(differences))


def subtract_median_db(levels: np.ndarray) -> np.ndarray:
    """Return `levels`, with shape (row, channel), relative to each channel's median level."""
    with warnings.catch_warnings():
        # `nanmedian` warns about a dead channel, whose levels are all NaN.
        warnings.simplefilter("ignore", RuntimeWarning)
        return levels - np.nanmedian(levels, axis=0)


def subtract_common_mode_db(relative_db: np.ndarray) -> np.ndarray:
    """Subtract the median across channels from `relative_db`, with shape (..., channel).

    This removes the stripes that laser noise causes in a waterfall. An input with fewer than
    `COMMON_MODE_CHANNELS` channels is returned unchanged.
    """
    channel_step = relative_db.shape[-1] // COMMON_MODE_CHANNELS
    if not channel_step:
        return relative_db

    common_db = np.median(np.nan_to_num(relative_db[..., ::channel_step]), axis=-1, keepdims=True)
    return relative_db - np.clip(common_db, -MAX_COMMON_MODE_DB, MAX_COMMON_MODE_DB)


def pool_maxima(levels: np.ndarray, max_length: int, axis: int) -> np.ndarray:
    """Reduce `levels` to at most `max_length` entries along `axis` by max pooling, ignoring NaN."""
    length = levels.shape[axis]
    if length <= max_length:
        return levels

    maximum_ufunc = np.fmax if levels.dtype.kind == "f" else np.maximum
    start_indices = np.arange(max_length) * length // max_length
    return maximum_ufunc.reduceat(levels, start_indices, axis=axis)


def normalise_signal(signal: np.ndarray) -> np.ndarray:
    """Return one channel's `signal` as float32, with a mean of 0 and a peak magnitude of 1.

    Values that are not finite become zero.
    """
    is_valid = np.isfinite(signal)
    mean = signal[is_valid].mean(dtype=float) if is_valid.any() else 0
    signal = np.where(is_valid, signal - mean, 0)
    peak = np.abs(signal).max(initial=0) or 1
    return (signal / peak).astype(np.float32)


def compute_spectrogram_db(signal: np.ndarray, rate_hz: float) -> np.ndarray:
    """Return a partly whitened spectrogram of one channel's `signal`, in dB above its median.

    The shape is (frame, bin). Frames overlap by half, and the bins span 0 Hz to `rate_hz` / 2.
    """
    ideal_frame_samples = 2 ** round(np.log2(SPECTROGRAM_FRAME_S * rate_hz))
    frame_samples = int(np.clip(ideal_frame_samples, MIN_FRAME_SAMPLES, MAX_FRAME_SAMPLES))
    sliding_window = SlidingWindow(frame_samples, hop=frame_samples // 2)
    frames = sliding_window.get_window_view(np.diff(normalise_signal(signal)))

    dft_matrix = build_dft_matrix(frame_samples, np.hanning)
    real_power, imaginary_power = np.split(np.square(frames @ dft_matrix.T), 2, axis=1)
    levels_db = DB_PER_LN_POWER * np.log(real_power + imaginary_power + np.float32(1e-20))

    levels_db -= WHITENING_FRACTION * np.median(levels_db, axis=0)
    return levels_db - np.median(levels_db)
