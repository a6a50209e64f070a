"""A ring buffer of a stream's most recent samples, for clips and the console's signal view.

The samples are decimated to what the site's models need, and the buffer's size is limited by
`evidence.memory_mb`.
"""

import math
from typing import NamedTuple

import numpy as np

from edge.core.stream import Source, make_nan_block
from edge.dsp.decimator import Decimator
from edge.front_ends.wavelet_base import WaveletFrontEnd
from edge.model.manifest import Manifest
from edge.site.loading import LoadedSite

MAX_SLICE_S = 1.0
"""The longest block to push at once, so that a new alarm's start is still in the buffer."""
MAX_SPACING_M = 10.0
"""The widest channel spacing that skipping channels may produce."""


class BufferPlan(NamedTuple):
    """The dimensions of a `SampleBuffer`."""

    decimation_factor: int
    """The number of consecutive samples that are averaged into one row."""
    channel_step: int
    """Column `i` of the buffer holds channel `i * channel_step`."""
    row_count: int
    size_bytes: int


def compute_decimation_factor(stored_rate_hz: float, rate_hz: float) -> int:
    """Return the largest factor, at least 1, that leaves `rate_hz` at or above `stored_rate_hz`."""
    return max(1, int(rate_hz / stored_rate_hz))


def plan_buffer(site: LoadedSite, source: Source, sample_bytes: int) -> BufferPlan:
    """Choose the buffer dimensions for `source`, whose values take `sample_bytes` each.

    The buffer covers the receptive field of every model in `site`. If that exceeds
    `evidence.memory_mb`, and all the models allow it, the sample rate is reduced and channels are
    skipped. Then the duration is reduced. Above half of that limit, the buffer holds only as much
    as one clip can require.
    """
    manifests = site.manifests
    spacing_m = site.settings.feed.spacing_m or source.spacing_m
    max_bytes = 1e6 * site.settings.evidence.memory_mb
    decimation_factor = compute_decimation_factor(site.stored_rate_hz, source.rate_hz)

    full_duration_s = max(
        _compute_buffer_duration_s(manifest, manifest.receptive_field_s) for manifest in manifests
    )
    clip_duration_s = max(
        _compute_buffer_duration_s(
            manifest, manifest.front_end.max_age_s + manifest.front_end.window_s
        )
        for manifest in manifests
    )
    can_reduce = all(isinstance(manifest.front_end, WaveletFrontEnd) for manifest in manifests)
    if can_reduce:
        # The upper octaves are given up first, because a clip is still useful without them.
        full_rate_bytes = full_duration_s * source.rate_hz * source.channel_count * sample_bytes
        min_rate_hz = max(manifest.front_end.min_rate_hz for manifest in manifests)
        max_factor = compute_decimation_factor(min_rate_hz, source.rate_hz)
        required_factor = math.ceil(2 * full_rate_bytes / max_bytes)
        decimation_factor = min(max(decimation_factor, required_factor), max_factor)
    full_row_count = math.ceil(full_duration_s * source.rate_hz / decimation_factor)
    clip_row_count = math.ceil(clip_duration_s * source.rate_hz / decimation_factor)

    channel_step = 1
    if spacing_m and can_reduce:
        required_step = math.ceil(full_row_count * source.channel_count * sample_bytes / max_bytes)
        channel_step = max(1, min(required_step, int(MAX_SPACING_M / spacing_m)))

    row_bytes = math.ceil(source.channel_count / channel_step) * sample_bytes
    max_row_count = int(max_bytes / row_bytes)
    preferred_row_count = min(full_row_count, max(clip_row_count, max_row_count // 2))
    row_count = max(1, min(preferred_row_count, max_row_count))
    return BufferPlan(decimation_factor, channel_step, row_count, size_bytes=row_count * row_bytes)


def _compute_buffer_duration_s(manifest: Manifest, max_signal_s: float) -> float:
    """Return the duration needed to replay an alarm whose signal lasts up to `max_signal_s`."""
    front_end = manifest.front_end
    signal_s = min(manifest.receptive_field_s, max_signal_s)
    confirmation_s = manifest.tracking.confirm_windows * front_end.hop_s
    latency_s = front_end.delay_samples / front_end.rate_hz + MAX_SLICE_S
    return front_end.warm_up_s + signal_s + confirmation_s + latency_s


class SampleBuffer:
    """A ring buffer of decimated samples, whose row indices count from the first sample pushed.

    Missing samples are stored as NaN, or as the minimum value of an integer `dtype`.

    Args:
        plan: The decimation and the number of rows.
        rate_hz: The stream's sample rate, before decimation.
        channel_count: The stream's channel count, before decimation.
        dtype: The type in which samples are stored.

    Attributes:
        rate_hz: The row rate, after decimation.
        stop_row: The index of the next row to be written.
        stop_row_and_time: `stop_row` and its Unix time, which the writer sets as one tuple so that
            other threads read a consistent pair.
    """

    def __init__(
        self, plan: BufferPlan, rate_hz: float, channel_count: int, dtype: np.dtype
    ) -> None:
        self.channel_step = plan.channel_step
        self.column_count = math.ceil(channel_count / plan.channel_step)
        self.rate_hz = rate_hz / plan.decimation_factor
        self.dtype = dtype
        self.stop_row = 0
        self.stop_row_and_time = (0, 0.0)
        self._decimator = Decimator(plan.decimation_factor, plan.channel_step)
        self._channel_count = channel_count
        self._ring = np.empty((plan.row_count, self.column_count), dtype)
        self._missing_value = np.nan if dtype.kind == "f" else np.iinfo(dtype).min

    @property
    def start_row(self) -> int:
        """The index of the oldest buffered row."""
        return max(0, self.stop_row - len(self._ring))

    @property
    def safe_start_row(self) -> int:
        """The oldest row that another thread may read.

        It excludes the oldest eighth of a full buffer, which may be overwritten during the read.
        """
        return max(0, self.stop_row - 7 * len(self._ring) // 8)

    def push(self, samples: np.ndarray) -> None:
        """Decimate and append `samples`, which has shape (time, channel)."""
        rows = self._decimator(samples)
        if rows.dtype.kind == "f" and self.dtype.kind != "f":
            rows = np.where(np.isfinite(rows), rows, self._missing_value)
        self._write_rows(rows)

    def skip(self, sample_count: int) -> None:
        """Append a gap of `sample_count` missing samples, counted before decimation."""
        # Only enough samples to complete the decimator's partial row pass through it. The other
        # rows are written directly, so that a long gap allocates no large array.
        decimation_factor = self._decimator.time_factor
        direct_row_count = max(0, sample_count // decimation_factor - 1)
        remaining_sample_count = sample_count - direct_row_count * decimation_factor
        self.push(make_nan_block(remaining_sample_count, self._channel_count))

        missing_value = self.dtype.type(self._missing_value)
        self._write_rows(np.broadcast_to(missing_value, (direct_row_count, self.column_count)))

    def read_rows(self, start_row: int, stop_row: int, columns: slice) -> np.ndarray:
        """Return a copy of `columns` from `start_row` up to `stop_row`, with shape (row, column).

        The rows must still be in the buffer. If integer samples are missing, the result is
        converted to floating point, with NaN for those samples.
        """
        rows = self._ring[np.arange(start_row, stop_row) % len(self._ring), columns]
        if self.dtype.kind != "f":
            is_missing = rows == self._missing_value
            if is_missing.any():
                return np.where(is_missing, np.float32("nan"), rows)
        return rows

    def _write_rows(self, rows: np.ndarray) -> None:
        capacity = len(self._ring)
        stop_row = self.stop_row + len(rows)
        rows = rows[-capacity:]

        # The first `head_count` rows fit before the end of the ring, and the rest wrap around.
        offset = (stop_row - len(rows)) % capacity
        head_count = min(len(rows), capacity - offset)
        self._ring[offset : offset + head_count] = rows[:head_count]
        self._ring[: len(rows) - head_count] = rows[head_count:]
        self.stop_row = stop_row
