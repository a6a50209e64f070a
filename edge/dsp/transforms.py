"""The public wavelet packet and STFT functions, which transform whole arrays for research use.

Unlike the streaming stages, these functions validate their arguments and reject missing values.
They compute in float32 for float32 or float16 input, and otherwise in float64. See
docs/python-api.md.
"""

import math
import operator
import re
import reprlib
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from edge.core.blas import limit_blas_threads
from edge.core.errors import StreamError, require_extra
from edge.core.stream import is_all_finite
from edge.dsp.packet_tree import decompose_bands
from edge.dsp.wavelet import Taps

MAX_LEVEL = 16
# A wavelet filter must have fewer taps than this.
MAX_TAPS = 1024
# Above this Daubechies order, polynomial root finding is too inaccurate to compute the taps.
MAX_COMPUTED_ORDER = 14
# With more bins than this, an FFT is faster than the matrix product.
MAX_MATRIX_BINS = 130
# `stft_bands` processes frames in chunks of about this many values, which fit in the CPU cache.
CHUNK_VALUES = 1 << 17
# With this many channels or fewer, a chunk's frames are copied into one matrix, because a separate
# product for each frame would be too small to be efficient.
MAX_COPIED_CHANNELS = 8
WINDOW_FUNCTIONS: dict[str, Callable[[int], np.ndarray]] = {
    "hann": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "boxcar": np.ones,
}


@limit_blas_threads
def wavelet_bands(
    samples: ArrayLike, wavelet: str | ArrayLike, level: int, bands: Iterable[int]
) -> np.ndarray:
    """Compute selected bands of a wavelet packet decomposition, with symmetric extension.

    Args:
        samples: Finite real values, with shape (time, ...).
        wavelet: A wavelet's name, its low-pass decomposition taps, a pair of low-pass and high-pass
            decomposition taps, or a `pywt.Wavelet`.
        level: The depth of the decomposition, from 1 to `MAX_LEVEL`.
        bands: The bands to compute, numbered in frequency order from 0 to 2 ** `level` - 1.

    Returns:
        The coefficients, with shape (band, coefficient, ...).

    Raises:
        DasedgeError: An argument is invalid, or the named wavelet needs PyWavelets and that package
            is not installed.
    """
    array = _to_float_array(samples)
    taps = _resolve_taps(wavelet)
    level = _validate_integer("level", level, 1, MAX_LEVEL)
    selected_bands = _validate_indices("bands", bands, 2**level - 1)

    with np.errstate(all="ignore"):
        coefficients = decompose_bands(array.reshape(len(array), -1), taps, level, selected_bands)
    _require_finite(coefficients)
    return coefficients.reshape(*coefficients.shape[:2], *array.shape[1:])


@limit_blas_threads
def stft_bands(
    samples: ArrayLike,
    window: str | ArrayLike,
    length: int,
    hop: int,
    bins: Iterable[int] | None = None,
) -> np.ndarray:
    """Compute selected bins of the STFT, for complete frames only, with no padding or scaling.

    Args:
        samples: Finite real values, with shape (time, ...).
        window: A name from `WINDOW_FUNCTIONS`, for the periodic form of that window, or an array of
            `length` window values.
        length: The number of samples in a frame.
        hop: The number of samples between the starts of successive frames.
        bins: The bins to compute, from 0 to `length` // 2. The default is all of them.

    Returns:
        The complex spectra, with shape (bin, frame, ...).

    Raises:
        StreamError: An argument is invalid.
    """
    array = _to_float_array(samples)
    length = _validate_integer("length", length, 2, max(2, len(array)))
    hop = _validate_integer("hop", hop, 1, math.inf)
    if bins is None:
        bins = range(length // 2 + 1)
    selected_bins = _validate_indices("bins", bins, length // 2)
    taper = _resolve_taper(window, length)

    # The frames have shape (frame, channel, sample), and the spectra (frame, channel, bin).
    frames = sliding_window_view(array.reshape(len(array), -1), length, axis=0)[::hop]
    spectra = np.empty((*frames.shape[:2], len(selected_bins)), np.result_type(array, np.complex64))
    matrix = None
    if len(selected_bins) <= MAX_MATRIX_BINS:
        phase_cycles = np.outer(np.arange(length), selected_bins) % length / length
        matrix = (taper[:, None] * np.exp(-2j * np.pi * phase_cycles)).astype(spectra.dtype)

    chunk_frames = max(1, CHUNK_VALUES // frames[0].size)
    with np.errstate(all="ignore"):
        for start_index in range(0, len(frames), chunk_frames):
            chunk = frames[start_index : start_index + chunk_frames]
            output = spectra[start_index : start_index + chunk_frames]
            if matrix is None:
                output[:] = np.fft.rfft(chunk * taper.astype(array.dtype))[..., selected_bins]
            else:
                _multiply_frames(chunk, matrix, output)

    _require_finite(spectra)
    return spectra.transpose(2, 0, 1).reshape(len(selected_bins), len(frames), *array.shape[1:])


def _multiply_frames(frames: np.ndarray, matrix: np.ndarray, output: np.ndarray) -> None:
    """Write the product of the real `frames` and the complex `matrix` to the complex `output`.

    The complex arrays are viewed as interleaved real and imaginary parts, so the product is real.
    """
    if frames.shape[1] <= MAX_COPIED_CHANNELS:
        frames = np.ascontiguousarray(frames).reshape(-1, len(matrix))
    real_output = output.view(frames.dtype).reshape(*frames.shape[:-1], -1)
    np.matmul(frames, matrix.view(frames.dtype), out=real_output)


def _to_float_array(samples: ArrayLike) -> np.ndarray:
    """Validate `samples`, and return it as a float32 or float64 array."""
    try:
        array = np.asarray(samples)
    except ValueError as error:
        raise StreamError(
            "samples must be a rectangular array with shape (time, ...); "
            f"received {_format_argument(samples)}"
        ) from error
    if array.dtype.kind not in "iuf" or not array.ndim or not array.size:
        raise StreamError(
            "samples must be one or more real numbers with shape (time, ...); "
            f"received dtype {array.dtype} and shape {array.shape}"
        )

    is_single_precision = array.dtype.kind == "f" and array.itemsize <= 4
    return array.astype(np.float32 if is_single_precision else np.float64, copy=False)


def _require_finite(result: np.ndarray) -> None:
    """Reject a `result` that is not finite, because one missing sample corrupts a whole block."""
    if not is_all_finite(result.view(result.real.dtype)):
        raise StreamError(
            "samples contains NaN or infinity; expected finite values, so fill the gaps first"
        )


def _validate_integer(name: str, value: int, min_value: int, max_value: float) -> int:
    """Return the argument `name` as an int, if it is within the inclusive limits."""
    integers = _parse_integers([value])
    if not integers or not min_value <= integers[0] <= max_value:
        if max_value < math.inf:
            range_text = f"from {min_value} to {max_value}"
        else:
            range_text = f"of at least {min_value}"
        raise StreamError(
            f"{name} must be an integer {range_text}; received {_format_argument(value)}"
        )
    return integers[0]


def _validate_indices(name: str, values: Iterable[int], max_index: int) -> list[int]:
    """Return the argument `name` as a non-empty list of integers from 0 to `max_index`."""
    indices = _parse_integers(values)
    if not indices or min(indices) < 0 or max(indices) > max_index:
        raise StreamError(
            f"{name} must be a list of one or more integers from 0 to {max_index}; "
            f"received {_format_argument(indices or values)}"
        )
    return indices


def _parse_integers(values: Iterable[int]) -> list[int]:
    """Return `values` as a list of ints, or an empty list if it is not an iterable of integers."""
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        return []


def _format_argument(value: object) -> str:
    """Return an abbreviated, single-line representation of `value` for an error message."""
    return " ".join(reprlib.repr(value).split())


def _resolve_taper(window: str | ArrayLike, length: int) -> np.ndarray:
    """Return the `length` window values that the `window` argument specifies."""
    if isinstance(window, str) and window.lower() in WINDOW_FUNCTIONS:
        return WINDOW_FUNCTIONS[window.lower()](length + 1)[:-1]

    taper = np.asarray(window)
    if taper.shape != (length,) or taper.dtype.kind not in "iuf":
        received_text = _format_argument(window)
        if taper.ndim:
            received_text = f"dtype {taper.dtype} and shape {taper.shape}"
        raise StreamError(
            f"window must be {', '.join(WINDOW_FUNCTIONS)} or {length} numbers; "
            f"received {received_text}"
        )
    return taper


def _resolve_taps(wavelet: str | ArrayLike) -> Taps:
    """Return the decomposition filters that the `wavelet` argument specifies."""
    if isinstance(wavelet, str):
        return _load_named_taps(wavelet.lower())

    try:
        filters = np.atleast_2d(np.asarray(getattr(wavelet, "filter_bank", wavelet), float))
    except (TypeError, ValueError):
        filters = np.empty((0, 0))
    # A PyWavelets filter bank has four rows, of which the first two are the decomposition filters.
    has_valid_shape = (
        filters.ndim == 2
        and len(filters) in (1, 2, 4)
        and filters.shape[1] in range(2, MAX_TAPS, 2)
    )
    if not (has_valid_shape and np.isfinite(filters).all()):
        raise StreamError(
            "wavelet must be a name, an even number of finite low-pass taps, or a pair of low-pass "
            f"and high-pass taps of equal length; received {_format_argument(wavelet)}"
        )

    low_pass = filters[0]
    if len(filters) > 1:
        high_pass = filters[1]
    else:
        # The quadrature mirror filter is the low-pass filter reversed, with alternating signs.
        high_pass = low_pass[::-1] * np.resize([-1, 1], len(low_pass))
    return tuple(low_pass.tolist()), tuple(high_pass.tolist())


@lru_cache(maxsize=64)
def _load_named_taps(name: str) -> Taps:
    """Return the filters of the wavelet with the lower-case `name`.

    The common Daubechies wavelets are computed, because the base install has no PyWavelets.
    """
    daubechies_match = re.fullmatch(r"db([1-9]\d?)", "db1" if name == "haar" else name)
    if daubechies_match and int(daubechies_match[1]) <= MAX_COMPUTED_ORDER:
        return _resolve_taps(_compute_daubechies_taps(int(daubechies_match[1])))

    with require_extra("peers", f"Looking up the taps of the wavelet {name!r}"):
        import pywt
    if name not in pywt.wavelist(kind="discrete"):
        raise StreamError(
            f"no discrete wavelet is named {name!r}; expected a name such as db12, sym8 or coif3"
        )
    return _resolve_taps(pywt.Wavelet(name))


def _compute_daubechies_taps(order: int) -> np.ndarray:
    """Return the 2 * `order` low-pass decomposition taps of a Daubechies wavelet.

    The taps come from spectral factorisation. Each root of the Daubechies polynomial gives a
    reciprocal pair of zeros, and the zero inside the unit circle is used.
    """
    roots = np.roots([math.comb(order - 1 + k, k) for k in reversed(range(order))])
    pair_means = 1 - 2 * roots.astype(complex)
    zeros = pair_means + np.sqrt(pair_means**2 - 1)
    zeros = np.where(np.abs(zeros) < 1, zeros, 1 / zeros)

    nyquist_zeros = [-1] * order
    taps = np.poly([*nyquist_zeros, *zeros]).real[::-1]
    return taps * math.sqrt(2) / taps.sum()
