"""Decide which axis of a two-dimensional array is time, from the metadata that accompanies it.

A transposed recording gives no error and no alarm, so all of the available evidence is used.
"""

from collections.abc import Sequence

from edge.recordings.timestamps import split_words

TIME_AXIS_WORDS = {"time", "t", "nt", "sample", "samples"}
CHANNEL_AXIS_WORDS = {"distance", "dist", "position", "x", "nx", "channel", "channels", "locus"}
# Start and end times are rounded, so a length that they imply may have this relative error.
LENGTH_TOLERANCE = 0.25


def is_channel_major(
    shape: Sequence[int],
    *,
    timestamp_count: int | None = None,
    dimension_text: str = "",
    row_count: float | None = None,
    channel_count: float | None = None,
) -> bool:
    """Return whether `shape` is (channel, time). The first evidence that is decisive applies.

    Args:
        shape: The shape of the sample array.
        timestamp_count: The length of the file's vector of timestamps.
        dimension_text: The names of the axes in order, separated by commas.
        row_count: The number of time steps that the file's header states or implies.
        channel_count: The number of channels that the file's header states or implies.
    """
    if len(shape) != 2:
        return False
    if shape[0] != shape[1] and timestamp_count in shape:
        return timestamp_count == shape[1]

    for axis, name in enumerate(dimension_text.split(",")[:2]):
        for word in split_words(name):
            if word in TIME_AXIS_WORDS:
                return axis == 1
            if word in CHANNEL_AXIS_WORDS:
                return axis == 0

    if (time_axis := _find_axis_by_length(shape, row_count)) is not None:
        return time_axis == 1
    if (channel_axis := _find_axis_by_length(shape, channel_count)) is not None:
        return channel_axis == 0
    return shape[0] == 1


def _find_axis_by_length(shape: Sequence[int], expected_length: float | None) -> int | None:
    """Return the axis whose length is nearest to `expected_length`, or None if neither matches."""
    if not expected_length:
        return None
    errors = [abs(length - expected_length) for length in shape]
    if errors[0] == errors[1] or min(errors) > LENGTH_TOLERANCE * expected_length:
        return None
    return errors.index(min(errors))
