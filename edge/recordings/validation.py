"""Validate a `RawRecording` and convert it to a `Recording`, in the same way for every format.

The metadata is checked for internal consistency and against the command's options. The file's rows
are mapped to sample indices, so that gaps are read as NaN and repeated rows are read once.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from edge.core.errors import RecordingError
from edge.core.limits import RATE_TOLERANCE, is_mismatch, validate_stream_limits
from edge.core.stream import make_nan_block
from edge.recordings.distances import derive_spacing_and_marks
from edge.recordings.quantities import infer_quantity
from edge.recordings.raw_recording import RawRecording, wrap_array
from edge.recordings.recording import FileOptions, Recording, prefix_errors
from edge.recordings.timestamps import Timeline, infer_timeline, require_rate

# A gap of at least this duration is an outage, which a scan skips. A shorter gap is scanned as
# missing samples.
MIN_OUTAGE_S = 1.0
# The maximum number of rows that are read to test for repeated rows or for wrapped phase.
MAX_COMPARED_ROWS = 256


def create_array_recording(path: Path, array: np.ndarray, rate_hz: float | None) -> Recording:
    """Return a validated recording of `array`, which has shape (time,) or (time, channel).

    `path` identifies the recording in error messages, and is not opened.
    """
    with prefix_errors(path):
        return validate_recording(path, wrap_array(array), FileOptions(rate_hz))


def validate_recording(path: Path, raw: RawRecording, options: FileOptions) -> Recording:
    """Validate a format reader's result, and derive its sample rate, gaps and geometry.

    Args:
        path: The file from which `raw` was read.
        raw: The reader's result.
        options: The metadata that the user or the site file gave.

    Raises:
        RecordingError: The recording is empty or is not a waveform, or its metadata is incomplete,
            inconsistent or contradicts `options`.
        StreamError: The sample rate or the channel count is outside the supported range.
    """
    if not (raw.row_count and raw.channel_count):
        raise RecordingError("the recording is empty")

    carries = infer_quantity(
        description=raw.description,
        unit=raw.unit,
        is_fibre=raw.is_fibre,
        read_first_rows=lambda: raw.read_rows(0, min(raw.row_count, MAX_COMPARED_ROWS)),
    )
    timeline = _build_timeline(raw, options.rate_hz)
    validate_stream_limits(timeline.rate_hz, raw.channel_count)

    spacing_m = raw.spacing_m
    marks = raw.marks
    if raw.distances:
        distance_count = len(raw.distances.values)
        if distance_count != raw.channel_count:
            raise RecordingError(
                f"has {distance_count:,} distances for {raw.channel_count:,} channels; expected "
                "one for each channel"
            )
        spacing_m, marks = derive_spacing_and_marks(raw.distances, options.spacing_m)

    segments = _build_segments(timeline.discontinuities, raw.row_count)
    _, start_indices, lengths = segments.T
    stop_indices = start_indices + lengths
    # Each row of `gaps` and `outages` holds a start sample index and a stop sample index.
    gaps = np.c_[stop_indices[:-1], start_indices[1:]][start_indices[1:] > stop_indices[:-1]]
    outages = gaps[gaps[:, 1] - gaps[:, 0] >= MIN_OUTAGE_S * timeline.rate_hz]

    first_channel, channel_step, line_channel_count = raw.line_geometry
    recording = Recording(
        path=path,
        rate_hz=timeline.rate_hz,
        channel_count=raw.channel_count,
        sample_count=int(stop_indices[-1]),
        spacing_m=spacing_m,
        start_ns=raw.start_ns if timeline.start_ns is None else timeline.start_ns,
        carries=carries,
        format=raw.format or path.suffix[1:].lower(),
        first_channel=first_channel,
        channel_step=channel_step,
        line_channel_count=line_channel_count,
        marks=marks,
        outages=tuple((start_index, stop_index) for start_index, stop_index in outages.tolist()),
        missing_sample_count=int(stop_indices[-1] - lengths.sum()),
        dataset=raw.dataset,
        faults=(*raw.faults, *_iter_timeline_faults(timeline, gaps)),
        notes=raw.notes,
        read=partial(_iter_blocks, raw, segments),
    )
    return _apply_options(recording, options)


def _build_timeline(raw: RawRecording, given_rate_hz: float | None) -> Timeline:
    """Infer the timeline from `raw.timestamps`. Without timestamps, it has no discontinuities."""
    if raw.timestamps is None:
        return Timeline(require_rate(raw.rate_hz or given_rate_hz))

    timestamped_row_count = len(raw.timestamps.values) * raw.timestamps.rows_per_timestamp
    if timestamped_row_count != raw.row_count:
        raise RecordingError(
            f"has timestamps for {timestamped_row_count:,} rows, but {raw.row_count:,} rows of "
            "samples"
        )

    def has_repeated_rows(row: int, repeat_count: int) -> bool:
        compared_count = min(repeat_count, MAX_COMPARED_ROWS, raw.row_count - row)
        original_row = row - repeat_count
        return original_row >= 0 and np.array_equal(
            raw.read_rows(row, row + compared_count),
            raw.read_rows(original_row, original_row + compared_count),
            equal_nan=True,
        )

    return infer_timeline(
        raw.timestamps,
        header_rate_hz=raw.rate_hz,
        given_rate_hz=given_rate_hz,
        has_repeated_rows=has_repeated_rows,
    )


def _build_segments(discontinuities: list[tuple[int, int]], row_count: int) -> np.ndarray:
    """Split a file's rows into segments of consecutive samples, omitting repeated rows.

    Returns:
        An array with shape (segment, 3). Its columns are the start row in the file, the start
        sample index in the recording, and the length.
    """
    boundary_rows, jump_samples = np.array([(0, 0), *discontinuities]).T
    stop_rows = np.append(boundary_rows[1:], row_count)
    start_rows = np.minimum(boundary_rows + np.maximum(0, -jump_samples), stop_rows)
    lengths = stop_rows - start_rows
    start_indices = np.cumsum(np.maximum(0, jump_samples) + lengths) - lengths
    return np.c_[start_rows, start_indices, lengths][lengths > 0]


def _iter_timeline_faults(timeline: Timeline, gaps: np.ndarray) -> Iterator[tuple[str, str]]:
    """Yield one fault kind and message each for any gaps, repeated rows and backward jumps."""
    if len(gaps):
        gap_lengths = gaps[:, 1] - gaps[:, 0]
        missing_s = gap_lengths.sum() / timeline.rate_hz
        longest_start_s = gaps[gap_lengths.argmax(), 0] / timeline.rate_hz
        description = "a gap" if len(gaps) == 1 else f"{len(gaps):,} gaps, the longest"
        yield "gap", f"{missing_s:.3f} s are missing, in {description} at {longest_start_s:.3f} s"

    repeat_count = -sum(min(0, jump_samples) for _, jump_samples in timeline.discontinuities)
    if repeat_count:
        yield "overlap", f"{repeat_count:,} row(s) repeat earlier rows, and are read once"

    if timeline.backward_jumps:
        row, jump_s = timeline.backward_jumps[0]
        other_count = len(timeline.backward_jumps) - 1
        message = f"its clock jumps backward by {jump_s:.3f} s at data row {row + 1:,}"
        if other_count:
            message += f", and also at {other_count:,} later row(s)"
        yield "overlap", f"{message}; the rows are read in file order"


def _iter_blocks(
    raw: RawRecording, segments: np.ndarray, sample_range: range
) -> Iterator[np.ndarray]:
    """Yield blocks of `sample_range.step` samples, reading them in batches of whole blocks."""
    block_length = sample_range.step
    batch_length = block_length * max(1, raw.batch_samples // raw.channel_count // block_length)
    for start_index in range(sample_range.start, sample_range.stop, batch_length):
        stop_index = min(sample_range.stop, start_index + batch_length)
        samples = _read_samples(raw, segments, start_index, stop_index)
        for offset in range(0, len(samples), block_length):
            yield samples[offset : offset + block_length]


def _read_samples(
    raw: RawRecording, segments: np.ndarray, start_index: int, stop_index: int
) -> np.ndarray:
    """Return a range of samples with shape (time, channel), and NaN where the file has no row."""
    first_segment = max(1, int(np.searchsorted(segments[:, 1], start_index, side="right"))) - 1
    segments = segments[first_segment:]
    segments = segments[: np.searchsorted(segments[:, 1], stop_index)]

    # Each intersection of a segment with the requested range has a start and a stop sample index,
    # and the offset that converts its sample indices to rows.
    segment_rows, segment_starts, segment_lengths = segments.T
    clipped_starts = np.maximum(start_index, segment_starts)
    clipped_stops = np.minimum(stop_index, segment_starts + segment_lengths)
    row_offsets = segment_rows - segment_starts
    is_intersecting = clipped_starts < clipped_stops
    intersections = np.c_[clipped_starts, clipped_stops, row_offsets][is_intersecting].tolist()
    sample_count = stop_index - start_index
    if not intersections:
        return make_nan_block(sample_count, raw.channel_count)

    first_start, _, first_row_offset = intersections[0]
    _, last_stop, last_row_offset = intersections[-1]
    start_row = first_start + first_row_offset
    stop_row = last_stop + last_row_offset
    rows = raw.read_rows(start_row, stop_row)
    expected_shape = (stop_row - start_row, raw.channel_count)
    if rows.shape != expected_shape:
        raise RecordingError(
            f"a read returned samples with shape {rows.shape}; expected {expected_shape}, "
            "according to the file's header"
        )
    if len(intersections) == 1 and len(rows) == sample_count:
        return rows

    samples = np.full((sample_count, raw.channel_count), np.nan, np.result_type(rows, np.float32))
    for clipped_start, clipped_stop, row_offset in intersections:
        source_rows = rows[clipped_start + row_offset - start_row :][: clipped_stop - clipped_start]
        samples[clipped_start - start_index : clipped_stop - start_index] = source_rows
    return samples


def _apply_options(recording: Recording, options: FileOptions) -> Recording:
    """Fill in missing metadata from `options`, and reject options that contradict the file."""
    rate_hz = options.rate_hz
    spacing_m = options.spacing_m
    carries = options.carries
    # A file states that it contains phase, but not whether the phase is wrapped.
    file_quantity = (recording.carries or "").removeprefix("wrapped_")
    is_quantity_mismatch = bool(file_quantity) and file_quantity not in (carries or "")

    if options.are_defaults:
        rate_hz = None
        if recording.spacing_m:
            spacing_m = None
        # The daemon's clips contain strain rate, regardless of the quantity that its feed carries.
        is_daemon_clip = (
            recording.format == "npz" and recording.start_ns is not None and not recording.dataset
        )
        if is_daemon_clip or is_quantity_mismatch:
            carries = None

    if is_mismatch(rate_hz, recording.rate_hz, RATE_TOLERANCE):
        raise RecordingError(
            f"recorded at {recording.rate_hz:g} Hz, which contradicts --rate {rate_hz:g}"
        )
    if is_mismatch(spacing_m, recording.spacing_m):
        raise RecordingError(
            f"its channels are {recording.spacing_m:g} m apart, which contradicts --spacing "
            f"{spacing_m:g}"
        )
    if carries and is_quantity_mismatch:
        raise RecordingError(f"contains {recording.carries}, which contradicts --carries {carries}")

    return replace(
        recording,
        spacing_m=recording.spacing_m or spacing_m,
        carries=carries or recording.carries,
        phase_period=options.phase_period if carries else None,
    )
