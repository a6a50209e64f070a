"""Reports files whose samples are constant.

A failed recorder can write zeros. Such a file raises no alarm, and must not be mistaken for a
recording of a quiet fibre.
"""

from collections import Counter
from collections.abc import Iterator

from edge.core.errors import RecordingError
from edge.core.records import Record
from edge.recordings.concatenation import RecordingPart
from edge.recordings.file_faults import make_failure_record, make_file_fault
from edge.recordings.recording import RecordingInfo

# Shorter constant intervals are not reported, because audio files are often padded with silence.
MIN_CONSTANT_DURATION_S = 10.0
# A file counts as not analysed if at least this fraction of its time steps is constant.
NOT_ANALYSED_CONSTANT_FRACTION = 0.99


def iter_constant_signal_faults(
    parts: list[RecordingPart], constant_sample_counts: Counter[str]
) -> Iterator[Record]:
    """Yield a fault for each file of a stream that is wholly or partly constant.

    Args:
        parts: The parts of the stream.
        constant_sample_counts: For each file path, the time steps in which no channel changes.

    Yields:
        `not_analysed` for a file that is constant throughout, and `frozen_channels` for one that
        is constant for a total of at least `MIN_CONSTANT_DURATION_S`.
    """
    info_by_file = {str(part.info.path): part.info for part in parts}
    used_sample_counts = Counter[str]()
    for part in parts:
        used_sample_counts[str(part.info.path)] += len(part.sample_range)

    for file, constant_count in constant_sample_counts.items():
        info = info_by_file[file]
        # `missing_sample_count` includes the outages, which the parts already exclude.
        present_count = (
            used_sample_counts[file] - info.missing_sample_count + _count_outage_samples(info)
        )
        if constant_count >= NOT_ANALYSED_CONSTANT_FRACTION * present_count:
            error = RecordingError(f"{file}: not analysed: its samples never change")
            yield make_failure_record(file, error)
        elif constant_count >= MIN_CONSTANT_DURATION_S * info.rate_hz:
            message = f"{file}: no sample changes for {constant_count / info.rate_hz:,.0f} s"
            yield make_file_fault(file, "frozen_channels", message)


def _count_outage_samples(info: RecordingInfo) -> int:
    return sum(stop_index - start_index for start_index, stop_index in info.outages)
