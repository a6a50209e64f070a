"""A two-stage wavelet-packet cascade that is cheap enough to run on every channel of a long line.

The first stage runs at the full sample rate. It measures the two upper octaves, and decimates the
rest of the spectrum by 4. The second stage computes the selected bands from that decimated signal.
Each stage is one matrix product, whose rows are the filters of the tree's nodes. Those filters are
trimmed around their centres, which aligns the bands in time and bounds the size of the matrices.
"""

from fractions import Fraction
from functools import lru_cache

import numpy as np

from edge.dsp.block_filter import BlockFilter
from edge.dsp.increments import Differencer
from edge.dsp.resample import count_block_outputs, prepend_resampler
from edge.dsp.wavelet import Taps, build_path_filter, compute_band_path

# The first stage covers this many levels of the tree, in blocks of BLOCK_SAMPLES time steps.
FIRST_STAGE_LEVELS = 2
DECIMATION = 2**FIRST_STAGE_LEVELS
BLOCK_SAMPLES = 16
# The paths of the two upper octaves, in order of frequency. Only their power is needed, so each is
# computed once in OCTAVE_STRIDE_SAMPLES time steps, which is less than its critical rate.
OCTAVE_PATHS = ("ad", "d")
OCTAVE_STRIDE_SAMPLES = 8
# Each filter is trimmed to this multiple of its stage's decimation factor. For sym5, that discards
# less than 0.1% of its energy.
FILTER_SPAN = 5


def compute_delay_samples(level: int) -> int:
    """Return the time by which the coefficients of a cascade of depth `level` lag its input."""
    return (FILTER_SPAN - 1) // 2 * (2**level + DECIMATION)


def can_include_resampler(ratio: Fraction) -> bool:
    """Return whether the first stage can also resample by `ratio`, as it can for common rates."""
    return count_block_outputs(ratio) == BLOCK_SAMPLES


class ScreeningCascade:
    """Decomposes a stream of increments, and returns the coefficients of whole hops.

    Args:
        taps: The wavelet's decomposition filters.
        level: The depth of the selected bands, which is at least 4.
        bands: The bands to compute, in frequency order. They must lie below the upper octaves.
        frame_coefficients: The number of coefficients of each band in a frame.
        hop_frames: The number of frames in a hop.
        differencer: If given, it converts the input to increments first.
        ratio: The number of input samples for each sample at the cascade's rate. It must satisfy
            `can_include_resampler`.
    """

    def __init__(
        self,
        taps: Taps,
        level: int,
        bands: tuple[int, ...],
        frame_coefficients: int,
        hop_frames: int,
        differencer: Differencer | None,
        ratio: Fraction = Fraction(1),
    ) -> None:
        first_matrix = build_first_stage_matrix(taps)
        hop = BLOCK_SAMPLES
        padding_rows = first_matrix.shape[1] - hop
        if ratio != 1:
            first_matrix, hop, padding_rows = prepend_resampler(first_matrix, ratio)
        self._first_stage = BlockFilter(first_matrix, hop, differencer, padding_rows, np.nan)

        frame_samples = frame_coefficients * 2**level
        second_matrix = build_second_stage_matrix(taps, level, bands, frame_coefficients)
        self._second_stage = BlockFilter(second_matrix, frame_samples // DECIMATION)

        # The second stage and the octaves both read the first stage's output in place. It starts
        # with the earlier blocks that the second stage needs, which also cover the octaves' delay.
        self._hop_frames = hop_frames
        self._hop_blocks = hop_frames * frame_samples // BLOCK_SAMPLES
        self._delay_blocks = compute_delay_samples(level) // BLOCK_SAMPLES
        self._history_blocks = (
            second_matrix.shape[1] * DECIMATION - frame_samples
        ) // BLOCK_SAMPLES
        self._retained_blocks = np.full((self._history_blocks, 1, 1), np.nan, np.float32)

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Decompose the next `rows`, with shape (time, channel).

        Returns:
            The coefficients of the bands, (hop, frame, band * coefficient, channel), and of the
            upper octaves, (hop, frame, coefficient * octave, channel). A coefficient is NaN if its
            inputs are mostly missing or precede the start of the stream.
        """
        channel_count = rows.shape[1]
        blocks = self._first_stage(rows, prefix=self._retained_blocks)
        hop_count = (len(blocks) - self._history_blocks) // self._hop_blocks
        block_count = hop_count * self._hop_blocks
        self._retained_blocks = blocks[block_count:].copy()

        decimated = blocks[: self._history_blocks + block_count].reshape(-1, channel_count)[::2]
        bands = self._second_stage.filter_buffer(decimated)
        octaves = blocks[self._history_blocks - self._delay_blocks :][:block_count, 1::2]
        frame_values = self._hop_blocks * octaves.shape[1] // self._hop_frames
        return (
            bands.reshape(hop_count, self._hop_frames, *bands.shape[1:]),
            octaves.reshape(hop_count, self._hop_frames, frame_values, channel_count),
        )


def _trim_path_filter(taps: Taps, path: str, length: int) -> np.ndarray:
    """Return the `length` taps around the energy centroid of the filter of `path`, reversed."""
    path_filter = np.pad(build_path_filter(taps, path)[::-1], length)
    centroid = np.average(np.arange(len(path_filter)), weights=np.square(path_filter))
    start_index = round(centroid - (length - 1) / 2)
    trimmed_filter = path_filter[start_index : start_index + length]
    # Trimming must not let a band-pass filter pass the quasi-static strain, which is much larger
    # than any vibration.
    return trimmed_filter - trimmed_filter.mean() if "d" in path else trimmed_filter


def _stack_shifted_filters(filters: list[np.ndarray], offsets: range, width: int) -> np.ndarray:
    """Return a float32 matrix, (offset * filter, `width`), with each filter at each offset."""
    matrix = np.zeros((len(offsets), len(filters), width), np.float32)
    for rows, offset in zip(matrix, offsets, strict=True):
        rows[:, offset : offset + len(filters[0])] = filters
    return matrix.reshape(-1, width)


@lru_cache(maxsize=8)
def build_first_stage_matrix(taps: Taps) -> np.ndarray:
    """Return the matrix whose rows alternate between one block's decimated signal and its octaves.

    In the products of consecutive blocks, each of the two then has a constant stride.
    """
    length = FILTER_SPAN * DECIMATION
    width = length + BLOCK_SAMPLES - DECIMATION

    # Increments emphasise the frequencies that decimation aliases. The moving average cancels that
    # emphasis, because it gives the increments of the decimated signal.
    low_pass = _trim_path_filter(taps, "a" * FIRST_STAGE_LEVELS, length - DECIMATION + 1)
    low_pass = np.convolve(low_pass, np.full(DECIMATION, 1 / DECIMATION))
    decimating_rows = _stack_shifted_filters([low_pass], range(0, BLOCK_SAMPLES, DECIMATION), width)

    octave_filters = [_trim_path_filter(taps, path, length) for path in OCTAVE_PATHS]
    offsets = range(DECIMATION // 2, BLOCK_SAMPLES, OCTAVE_STRIDE_SAMPLES)
    octave_rows = _stack_shifted_filters(octave_filters, offsets, width)
    return np.stack([decimating_rows, octave_rows], axis=1).reshape(-1, width)


@lru_cache(maxsize=8)
def build_second_stage_matrix(
    taps: Taps, level: int, bands: tuple[int, ...], frame_coefficients: int
) -> np.ndarray:
    """Return the matrix, (band * coefficient, decimated input), that computes one frame."""
    remaining_levels = level - FIRST_STAGE_LEVELS
    decimation = 2**remaining_levels
    length = FILTER_SPAN * decimation
    filters = [
        _trim_path_filter(taps, compute_band_path(band, remaining_levels), length) for band in bands
    ]
    offsets = range(0, frame_coefficients * decimation, decimation)
    width = offsets[-1] + length
    return np.concatenate([_stack_shifted_filters([row], offsets, width) for row in filters])
