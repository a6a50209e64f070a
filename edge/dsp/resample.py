"""Streaming polyphase resampling of increments, which converts a stream to a model's sample rate.

The anti-aliasing filter is the Kaiser-windowed sinc of SciPy's `resample_poly`. It is implemented
here because the runtime does not depend on SciPy.
"""

from fractions import Fraction
from functools import lru_cache

import numpy as np

from edge.dsp.block_filter import BlockFilter
from edge.dsp.increments import Differencer

# The sinc filter extends over this many zero crossings on each side.
ZERO_CROSSINGS = 10
KAISER_BETA = 5.0
# This limits the smaller term of the resampling ratio, and therefore the size of the matrix.
MAX_PHASES = 80
# Each matrix product computes at least this many output samples.
MIN_BLOCK_OUTPUTS = 16


@lru_cache(maxsize=32)
def compute_resampling_ratio(from_hz: float, to_hz: float) -> Fraction:
    """Return the number of input samples at `from_hz` for each output sample at `to_hz`.

    If the exact ratio is not a simple fraction, the nearest simple one is used. It is within 0.7%,
    and keeps the filter matrix small. Callers compute times from this ratio, so the approximation
    causes no drift.
    """
    if from_hz >= to_hz:
        return Fraction(from_hz / to_hz).limit_denominator(MAX_PHASES)
    return 1 / Fraction(to_hz / from_hz).limit_denominator(MAX_PHASES)


class Resampler:
    """Converts a signal's increments to those of the resampled signal, with no time shift.

    Args:
        ratio: The number of input samples for each output sample.
        differencer: If given, the input is samples, which it converts to increments first.

    Attributes:
        lookahead_samples: The number of input time steps, from the start of an output block, that
            are needed to compute that block.
    """

    def __init__(self, ratio: Fraction, differencer: Differencer | None = None) -> None:
        matrix, hop, lookback_samples = _design_filter(ratio)
        self._filter = BlockFilter(matrix, hop, differencer, padding_rows=lookback_samples)
        self.lookahead_samples = matrix.shape[1] - lookback_samples

    def __call__(self, increments: np.ndarray) -> np.ndarray:
        """Resample the next `increments`. The input and output both have shape (time, channel)."""
        return self._filter(increments).reshape(-1, increments.shape[1])


def count_block_outputs(ratio: Fraction) -> int:
    """Return the number of output samples that a `Resampler` computes in each block."""
    return len(_design_filter(ratio)[0])


def prepend_resampler(matrix: np.ndarray, ratio: Fraction) -> tuple[np.ndarray, int, int]:
    """Combine a `Resampler` and a following block filter into one matrix.

    One product needs less arithmetic than two, and never stores the resampled signal.

    Args:
        matrix: The filter of the resampled increments, with shape (output, input). Its window must
            be a whole number of the resampler's blocks, and its hop must be one block.
        ratio: The number of input samples for each resampled sample.

    Returns:
        The combined matrix, its hop, and the number of inputs that its first window needs from
        before the start of the stream.
    """
    resampling_matrix, hop, lookback_samples = _design_filter(ratio)
    block_outputs, input_count = resampling_matrix.shape
    block_matrices = np.hsplit(matrix.astype(float), matrix.shape[1] // block_outputs)
    earlier_samples = (len(block_matrices) - 1) * hop

    combined_matrix = np.zeros((len(matrix), earlier_samples + input_count))
    for block_index, block_matrix in enumerate(block_matrices):
        combined_matrix[:, block_index * hop :][:, :input_count] += block_matrix @ resampling_matrix
    return combined_matrix.astype(np.float32), hop, earlier_samples + lookback_samples


@lru_cache(maxsize=8)
def _design_filter(ratio: Fraction) -> tuple[np.ndarray, int, int]:
    """Design the block filter that resamples increments by `ratio`.

    Returns:
        The matrix for one block, with shape (output, input); the number of inputs between blocks;
        and the number of inputs that a block needs from before its start.
    """
    down_factor = ratio.numerator
    up_factor = ratio.denominator
    periods_per_block = -(-MIN_BLOCK_OUTPUTS // up_factor)

    # The crossing interval, the half-length and the offsets are in samples at the upsampled rate.
    crossing_interval = max(up_factor, down_factor)
    half_length = ZERO_CROSSINGS * crossing_interval
    lookback_samples = (half_length + down_factor) // up_factor
    # Output -1 is included because the block's first increment is output 0 minus output -1.
    output_indices = np.arange(-1, periods_per_block * up_factor)
    last_input_index = (output_indices[-1] * down_factor + half_length) // up_factor
    input_indices = np.arange(-lookback_samples, last_input_index + 1)
    offsets = output_indices[:, None] * down_factor - input_indices * up_factor

    taper = np.i0(KAISER_BETA * np.sqrt(np.maximum(0, 1 - (offsets / half_length) ** 2)))
    taps = np.where(np.abs(offsets) <= half_length, np.sinc(offsets / crossing_interval) * taper, 0)
    taps /= taps.sum(axis=1, keepdims=True)

    # The difference of two successive output filters sums to zero, so summation by parts converts
    # it from a filter on samples to an equivalent filter on increments.
    increment_taps = np.cumsum(np.diff(taps, axis=0)[:, ::-1], axis=1)[:, ::-1]
    matrix = np.ascontiguousarray(increment_taps, np.float32)
    return matrix, periods_per_block * down_factor, lookback_samples
