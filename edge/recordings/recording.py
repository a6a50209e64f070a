"""Define a validated recording, its metadata, and the options with which it is opened.

These types are independent of the file format, so their users need no format-specific code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from edge.core.errors import RecordingError, StreamError
from edge.core.limits import RATE_TOLERANCE, is_mismatch
from edge.core.stream import BLOCK_SAMPLES, DistanceMarks
from edge.core.table_cells import TableLocale
from edge.dsp.quantity import Quantity, StrainRateConverter
from edge.recordings.clip import parse_evidence_id
from edge.site.packet_layout import PacketLayout
from edge.site.settings import FeedSettings

MIN_BLOCK_SAMPLES = 64
# The maximum number of NaN values (samples times channels) that reading a whole file may allocate
# for its gaps.
MAX_MISSING_VALUES_IN_MEMORY = 1 << 28
# The exceptions that the operating system or a library raises for an unreadable or damaged file.
_LIBRARY_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    ValueError,
    LookupError,
    TypeError,
)

BlockReader = Callable[[range], Iterator[np.ndarray]]
"""A function that yields a range of samples in blocks. The range's `step` is the block length."""


class FileOptions(NamedTuple):
    """The values of `--rate`, `--spacing`, `--carries` and `--dataset`, or a site's equivalents.

    They supply metadata that a file lacks. It is an error if they contradict the file's metadata,
    unless `are_defaults` is set.
    """

    rate_hz: float | None = None
    spacing_m: float | None = None
    carries: Quantity | None = None
    dataset: str | None = None
    are_defaults: bool = False
    """Whether a file's metadata overrides these values.

    It is set for a site's values, because a file may have been decimated when it was saved.
    """
    layout: PacketLayout | None = None
    """The site's `[feed.layout]`, which describes raw binary files."""
    channel_count: int | None = None
    """The site's `feed.channels`, for raw binary files."""
    phase_period: float | None = None
    """The sample value that corresponds to one cycle of wrapped phase."""
    locale: TableLocale = TableLocale()
    """How dates and numbers are written in a text file."""

    @staticmethod
    def from_feed(feed: FeedSettings, dataset: str | None = None) -> "FileOptions":
        """Return options that select `dataset`, with the settings of `feed` as defaults."""
        return FileOptions(
            rate_hz=feed.rate_hz,
            spacing_m=feed.spacing_m,
            carries=feed.carries,
            dataset=dataset,
            are_defaults=True,
            layout=feed.layout,
            channel_count=feed.channels,
            phase_period=feed.effective_phase_turn,
        )


@dataclass(frozen=True)
class RecordingInfo:
    """The validated metadata of a file. It holds no samples, so it is cheap to keep or pickle."""

    path: Path
    rate_hz: float
    channel_count: int
    sample_count: int
    """The number of samples per channel from the first to the last, including missing ones."""
    spacing_m: float | None = None
    start_ns: int | None = None
    """The Unix time of the first sample."""
    carries: Quantity | None = None
    """The measured quantity. Samples are treated as strain rate if it is None."""
    format: str = ""
    first_channel: int = 0
    """The line's channel number for the file's channel 0, if the file covers part of a line."""
    channel_step: int = 1
    """The difference between the line's channel numbers for adjacent channels of the file."""
    line_channel_count: int | None = None
    marks: DistanceMarks = ()
    """The line's distance marks. They are empty if distance is channel number times spacing."""
    phase_period: float | None = None
    """The sample value that corresponds to one cycle of wrapped phase, if it is configured."""
    outages: tuple[tuple[int, int], ...] = ()
    """The start and stop sample indices of each long gap. Gaps of any length are read as NaN."""
    missing_sample_count: int = 0
    """The number of samples per channel in all gaps, including the outages."""
    dataset: str | None = None
    faults: tuple[tuple[str, str], ...] = ()
    """The kind and message of each fault that reports missing or repeated samples."""
    notes: tuple[str, ...] = ()
    """Messages for the user about content that was ignored, or assumptions that were made."""

    @property
    def is_evidence(self) -> bool:
        """Whether the file's name is that of an alarm's or a labelled span's clip."""
        return parse_evidence_id(self.path) is not None

    @property
    def full_line_info(self) -> "RecordingInfo":
        """The metadata of the full line from which the file's channels were extracted.

        If the file does not store the line's channel count, the line ends at its last channel.
        """
        channel_count = self.line_channel_count or self.to_line_channel(self.channel_count - 1) + 1
        spacing_m = self.spacing_m / self.channel_step if self.spacing_m else self.spacing_m
        return RecordingInfo(
            path=self.path.parent,
            rate_hz=self.rate_hz,
            channel_count=channel_count,
            sample_count=self.sample_count,
            spacing_m=spacing_m,
            marks=self.marks,
        )

    @property
    def standalone_info(self) -> "RecordingInfo":
        """A copy whose channels are numbered from 0, with marks that preserve their positions."""
        marks = self.marks
        if marks and (self.first_channel or self.channel_step > 1):
            marks = tuple(
                (channel, self.compute_position_m(channel) or 0.0)
                for channel in range(self.channel_count)
            )
        return replace(self, first_channel=0, channel_step=1, line_channel_count=None, marks=marks)

    @property
    def contiguous_ranges(self) -> list[range]:
        """The ranges of sample indices that the outages separate."""
        start_indices = [0, *(outage_stop for _, outage_stop in self.outages)]
        stop_indices = [*(outage_start for outage_start, _ in self.outages), self.sample_count]
        return [
            range(start_index, stop_index)
            for start_index, stop_index in zip(start_indices, stop_indices, strict=True)
        ]

    def to_line_channel(self, channel: int) -> int:
        """Convert the file's `channel` index to the line's channel number."""
        return self.first_channel + channel * self.channel_step

    def compute_position_m(self, channel: int) -> float | None:
        """Return the result of `compute_positions_m` for one `channel`."""
        positions_m = self.compute_positions_m(np.array([channel]))
        return None if positions_m is None else round(float(positions_m[0]), 3)

    def compute_positions_m(self, channels: np.ndarray) -> np.ndarray | None:
        """Return the positions of the file's `channels`, without regard to any site file.

        The result is None if the file has neither distance marks nor a spacing.
        """
        if self.marks:
            line_channels = self.first_channel + channels * self.channel_step
            return np.interp(line_channels, *np.transpose(self.marks))
        return None if self.spacing_m is None else channels * float(self.spacing_m)

    def create_converter(self) -> StrainRateConverter:
        """Return a new, stateful converter from the file's quantity to strain rate."""
        return StrainRateConverter(self.carries or "strain_rate", self.phase_period, self.spacing_m)

    def is_same_fibre_segment(self, other: "RecordingInfo") -> bool:
        """Return whether `other` starts at the same position and has the same direction."""
        if self.first_channel != other.first_channel:
            return False
        if not (self.marks or other.marks):
            return True

        last_common_channel = min(self.channel_count, other.channel_count) - 1
        differences_m = [
            abs((self.compute_position_m(channel) or 0) - (other.compute_position_m(channel) or 0))
            for channel in (0, last_common_channel)
        ]
        return max(differences_m) <= (self.spacing_m or 0) / 2

    def validate_continuation(self, first_info: "RecordingInfo") -> None:
        """Check that this file can continue the stream whose first file is `first_info`.

        Raises:
            RecordingError: The channel count, sample rate, spacing, quantity or fibre segment
                differs.
        """
        is_rate_mismatch = is_mismatch(self.rate_hz, first_info.rate_hz, RATE_TOLERANCE)
        if self.channel_count != first_info.channel_count or is_rate_mismatch:
            raise RecordingError(
                f"{self.path}: {self.channel_count} channel(s) at {self.rate_hz:g} Hz cannot "
                f"follow {first_info.channel_count} channel(s) at {first_info.rate_hz:g} Hz"
            )

        if is_mismatch(self.spacing_m, first_info.spacing_m):
            raise RecordingError(
                f"{self.path}: its channel spacing is {self.spacing_m:g} m; expected "
                f"{first_info.spacing_m:g} m, as in {first_info.path}"
            )

        # Phase that appears wrapped in one file may span more than one cycle in the next.
        quantities = {str(info.carries).removeprefix("wrapped_") for info in (self, first_info)}
        if len(quantities) > 1:
            raise RecordingError(
                f"{self.path}: its quantity is {self.carries or 'unspecified'}, but that of "
                f"{first_info.path} is {first_info.carries or 'unspecified'}"
            )

        if not self.is_same_fibre_segment(first_info):
            raise RecordingError(
                f"{self.path}: covers a different segment of the fibre from {first_info.path}"
            )


@dataclass(frozen=True, kw_only=True)
class Recording(RecordingInfo):
    """A validated file whose samples can be read."""

    read: BlockReader

    @property
    def info(self) -> RecordingInfo:
        """The metadata without `read`, which may hold all of the file's samples in memory."""
        fields = {name: value for name, value in vars(self).items() if name != "read"}
        return RecordingInfo(**fields)

    def iter_raw_blocks(self, sample_range: range) -> Iterator[np.ndarray]:
        """Yield the unconverted samples in `sample_range`, in blocks with shape (time, channel)."""
        with prefix_errors(self.path):
            block_length = max(MIN_BLOCK_SAMPLES, BLOCK_SAMPLES // self.channel_count)
            yield from self.read(sample_range[::block_length])

    def iter_blocks(self, sample_range: range | None = None) -> Iterator[np.ndarray]:
        """Iterate over strain rate in blocks with shape (time, channel).

        `sample_range` defaults to the whole file.
        """
        if sample_range is None:
            sample_range = range(self.sample_count)
        return map(self.create_converter(), self.iter_raw_blocks(sample_range))

    def read_samples(
        self, sample_range: range | None = None, channel_slice: slice = slice(None)
    ) -> np.ndarray:
        """Load strain rate into one array with shape (time, channel).

        Args:
            sample_range: The sample indices to read. The default is the whole file.
            channel_slice: The channels to return.

        Raises:
            RecordingError: The file cannot be read, or `sample_range` is None and the file's gaps
                exceed `MAX_MISSING_VALUES_IN_MEMORY`.
        """
        missing_value_count = self.missing_sample_count * self.channel_count
        if sample_range is None and missing_value_count > MAX_MISSING_VALUES_IN_MEMORY:
            raise RecordingError(
                f"{self.path}: its gaps amount to {missing_value_count:,} missing values, but the "
                f"limit is {MAX_MISSING_VALUES_IN_MEMORY:,}; split the file at its long gaps"
            )
        return np.concatenate([block[:, channel_slice] for block in self.iter_blocks(sample_range)])


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Convert read errors to a `RecordingError` whose one-line message starts with `path`.

    A subclass of `RecordingError` keeps its type. An operating-system error is reported by its
    `strerror`, and any other library error is reported as a damaged file.
    """
    try:
        yield
    except (RecordingError, StreamError) as error:
        error_type = type(error) if isinstance(error, RecordingError) else RecordingError
        reason = str(error).removeprefix(f"{path}: ")
        raise error_type(f"{path}: {reason}") from error
    except _LIBRARY_ERRORS as error:
        reason = getattr(error, "strerror", None) or (
            f"damaged or not a {path.suffix or 'supported'} file: {error}"
        )
        raise RecordingError(f"{path}: {' '.join(reason.split())}") from error
