"""The short-time Fourier transform (STFT), computed as a matrix product.

At the frame lengths that the front ends use, a matrix product is faster than an FFT. Folding halves
its cost: the real rows of the DFT matrix are even about the middle of the frame and the imaginary
rows are odd, so they need only the sums and the differences of mirrored samples.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge.dsp.block_filter import BlockFilter
from edge.dsp.increments import Differencer

# Multiplying the natural logarithm of a power by this factor gives decibels.
DB_PER_LN_POWER = np.float32(10 / np.log(10))
# `write_magnitudes` processes chunks of about this many values, which fit in the CPU cache.
CHUNK_VALUES = 1 << 15


@lru_cache(maxsize=8)
def build_dft_matrix(length: int, taper: Callable[[int], np.ndarray] = np.hamming) -> np.ndarray:
    """Return the float32 matrix that applies a window and a real DFT to `length` samples.

    The shape is (2 * bin, length): the real rows, followed by the imaginary rows. `taper` is a
    symmetric window function, of which the periodic form is used. The result is cached, and must
    not be modified.
    """
    transform = np.fft.rfft(np.diag(taper(length + 1)[:-1]), axis=0)
    return np.ascontiguousarray(np.concatenate([transform.real, transform.imag]), np.float32)


@lru_cache(maxsize=8)
def build_band_matrix(length: int, band_edges: tuple[int, ...]) -> np.ndarray:
    """Return the matrix that converts squared `build_dft_matrix` outputs to mean band powers.

    The shape is (2 * bin, band), for frames of `length` samples. Band `i` averages the bins from
    `band_edges[i]` up to, but excluding, `band_edges[i + 1]`.
    """
    bins = np.arange(length // 2 + 1)[:, None]
    is_in_band = (bins >= band_edges[:-1]) & (bins < band_edges[1:])
    return np.tile(is_in_band / is_in_band.sum(axis=0), (2, 1)).astype(np.float32)


def _fold_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the coefficients of a DFT `matrix` for the first half of a frame.

    The shape is (2, bin, sample). Index 0 is the real part, which multiplies the sums of mirrored
    samples, and index 1 is the imaginary part, which multiplies their differences.
    """
    length = matrix.shape[1]
    folded_matrix = np.stack(np.split(matrix[:, : length // 2 + 1], 2))
    # The middle sample of an even-length frame is added to itself, so its coefficient is halved.
    folded_matrix[:, :, -1] /= 2 - length % 2
    return folded_matrix


@lru_cache(maxsize=8)
def _build_transposed_folded_matrix(length: int, taper: Callable[[int], np.ndarray]) -> np.ndarray:
    """Return the folded DFT matrix, contiguous and with shape (2, sample, bin)."""
    return np.ascontiguousarray(_fold_matrix(build_dft_matrix(length, taper)).swapaxes(1, 2))


def write_magnitudes(
    out: np.ndarray,
    signals: np.ndarray,
    length: int,
    hop: int,
    taper: Callable[[int], np.ndarray] = np.hamming,
) -> None:
    """Write the STFT magnitudes of `signals` to `out`.

    The signals are processed in chunks that all have the same shape, so the result for one signal
    is bit-identical whichever other signals accompany it.

    Args:
        out: The float32 output, with shape (signal, frame, length // 2 + 1). Its shape determines
            the number of frames.
        signals: The input, with shape (signal, time). Samples after the last frame are ignored.
        length: The number of samples in a frame.
        hop: The number of samples between the starts of successive frames.
        taper: The window function, as for `build_dft_matrix`.
    """
    _, frame_count, bin_count = out.shape
    folded_matrix = _build_transposed_folded_matrix(length, taper)
    chunk_size = max(1, CHUNK_VALUES // (frame_count * length))
    sample_count = (frame_count - 1) * hop + length

    # The second half of each frame is read from a time-reversed copy, so that both halves are read
    # in ascending memory order, which numpy vectorises.
    chunk, reversed_chunk = np.zeros((2, chunk_size, sample_count + 1), np.float32)
    first_halves = sliding_window_view(chunk, bin_count, axis=1)[:, ::hop][:, :frame_count]
    reversed_windows = sliding_window_view(reversed_chunk, bin_count, axis=1)[:, ::hop]
    mirrored_halves = reversed_windows[:, frame_count - 1 :: -1]
    folded_frames, spectra = np.empty((2, 2, chunk_size, frame_count, bin_count), np.float32)

    for start_index in range(0, len(signals), chunk_size):
        stop_index = start_index + chunk_size
        magnitudes = out[start_index:stop_index]
        chunk[: len(magnitudes), :sample_count] = signals[start_index:stop_index, :sample_count]
        reversed_chunk[:] = chunk[:, ::-1]

        np.add(first_halves, mirrored_halves, out=folded_frames[0])
        np.subtract(first_halves, mirrored_halves, out=folded_frames[1])
        folded_frames[..., 0] = first_halves[..., 0]  # Sample 0 has no mirror within its frame.
        np.matmul(
            folded_frames.reshape(2, -1, bin_count),
            folded_matrix,
            out=spectra.reshape(2, -1, bin_count),
        )

        real_power, imaginary_power = np.square(spectra, out=spectra)[:, : len(magnitudes)]
        np.sqrt(np.add(real_power, imaginary_power, out=magnitudes), out=magnitudes)


class FoldedStft(BlockFilter):
    """A streaming STFT: a `BlockFilter` that folds each frame before the matrix product.

    `matrix` holds rows of `build_dft_matrix` for an even frame length: the real rows of the
    required bins, followed by the imaginary rows of the same bins.
    """

    def __init__(
        self, matrix: np.ndarray, hop: int, differencer: Differencer | None = None
    ) -> None:
        super().__init__(matrix, hop, differencer)
        self._folded_matrix = _fold_matrix(matrix)

    def _multiply_windows(self, windows: np.ndarray, outputs: np.ndarray) -> None:
        window_count, length, channel_count = windows.shape
        first_halves = windows[:, 1 : length // 2 + 1]
        mirrored_halves = windows[:, : length // 2 - 1 : -1]

        folded_frames = np.empty((window_count, 2, length // 2 + 1, channel_count), np.float32)
        folded_frames[:, :, 0] = windows[:, :1]  # Sample 0 has no mirror within its frame.
        np.add(first_halves, mirrored_halves, out=folded_frames[:, 0, 1:])
        np.subtract(first_halves, mirrored_halves, out=folded_frames[:, 1, 1:])

        spectra = outputs.reshape(window_count, 2, len(self._matrix) // 2, channel_count)
        np.matmul(self._folded_matrix, folded_frames, out=spectra)


def convert_power_to_db(power: np.ndarray) -> np.ndarray:
    """Convert the float32 array `power` to decibels in place, and return it.

    Zero power, as from a dead channel, becomes NaN.
    """
    min_power = np.finfo(np.float32).tiny
    # The comparison is negated so that it is also true if `power` contains NaN.
    if not power.min(initial=1) > min_power:
        power[power <= min_power] = np.nan
    return np.multiply(np.log(power, out=power), DB_PER_LN_POWER, out=power)
