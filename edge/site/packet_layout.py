"""The schema of `[feed.layout]`, which describes a sensor's binary packet format.

With a layout, a new packet format needs configuration instead of a new decoder. docs/feeds.md
describes each key.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from edge.core.limits import MAX_CHANNELS
from edge.core.settings import Positive, Settings

MAX_PACKET_BYTES = 32 << 20

ByteOffset = Annotated[int, Meta(ge=0, le=4096)]
SampleType = Literal[
    "int8", "uint8", "int16", "uint16", "int24", "uint24", "int32", "uint32", "float32", "float64"
]
HEADER_FIELD_NAMES = (
    "counter",
    "time_s",
    "time_ns",
    "steps",
    "channels",
    "fragment",
    "first_channel",
    "rate_hz",
    "spacing_m",
    "start_channel",
    "channel_step",
)
"""The attributes of `PacketLayout` that are optional header fields."""


class HeaderField(Settings, frozen=True, kw_only=True):
    """The location of an unsigned integer in the packet header."""

    offset: ByteOffset
    """The offset in bytes from the start of the packet."""
    bytes: Annotated[int, Meta(ge=1, le=8)]
    """The width of the integer in bytes."""


class ConstantField(HeaderField, frozen=True, kw_only=True):
    """A header field that must equal `value`, such as the format version of the layout."""

    name: Annotated[str, Meta(max_length=200)]
    value: Annotated[int, Meta(ge=0)]

    def __post_init__(self) -> None:
        limit = min(256**self.bytes, 2**63)
        if self.value >= limit:
            raise ValueError(
                f"value is {self.value}; expected less than {limit} for bytes = {self.bytes}"
            )


class NumberField(HeaderField, frozen=True, kw_only=True):
    """A header field that describes the stream, such as its sample rate."""

    type: Literal["uint", "float"] = "uint"
    scale: Positive = 1.0
    """The factor that converts the field's value to the unit of its key."""

    def __post_init__(self) -> None:
        if self.type == "float" and self.bytes not in (4, 8):
            raise ValueError(f"bytes is {self.bytes}; expected 4 or 8 for type = 'float'")


class PacketLayout(Settings, frozen=True, kw_only=True):
    """The format of a packet that consists of a header, samples and a trailer.

    In a fragmented layout, each packet contains only a range of the channels, which its `fragment`
    or `first_channel` field identifies.
    """

    sample_type: SampleType
    byte_order: Literal["little", "big"] = "little"
    sample_order: Literal["time", "channel"] = "time"
    """The outer axis: "time" means (time, channel), and "channel" means (channel, time)."""
    sync: Annotated[str, Meta(pattern=r"^( ?[0-9a-fA-F]{2}){0,16}$")] = ""
    """The bytes that start every packet, in hexadecimal and in the order of arrival."""
    header_bytes: ByteOffset = 0
    """The size of the header, including the sync word."""
    trailer_bytes: ByteOffset = 0
    constants: Annotated[tuple[ConstantField, ...], Meta(max_length=32)] = ()
    counter: HeaderField | None = None
    """The field that holds the sequence counter. Without it, lost packets are not detected."""
    counter_bits: Annotated[int, Meta(ge=4, le=64)] | None = None
    """The width at which the counter wraps, if that is less than the width of its field."""
    counter_counts: Literal["steps", "blocks", "packets"] = "steps"
    """The unit of the counter. A block is as many time steps as one packet contains."""
    time_s: HeaderField | None = None
    time_ns: HeaderField | None = None
    """The fields that hold the seconds and the nanoseconds whose sum is the time since `epoch`."""
    epoch: datetime | None = None
    """The time at which the timestamp is 0, in UTC unless it has an offset. The default is 1970."""
    rate_hz: NumberField | None = None
    spacing_m: NumberField | None = None
    """The field that holds the distance between the sensor's channels, before `channel_step`."""
    start_channel: NumberField | None = None
    """The field that holds the sensor's channel number for channel 0 of the stream."""
    channel_step: NumberField | None = None
    """The field that holds the number of the sensor's channels for each one of the stream."""
    steps: HeaderField | None = None
    """The field that holds the packet's number of time steps."""
    channels: HeaderField | None = None
    """The field that holds the packet's number of channels."""
    fragment: HeaderField | None = None
    """The field that holds the fragment number, which starts at `first_fragment`."""
    first_channel: HeaderField | None = None
    """The field that holds the index of the packet's first channel."""
    first_fragment: Annotated[int, Meta(ge=0, le=1)] = 0
    packet_steps: Annotated[int, Meta(ge=1, le=1 << 20)] | None = None
    """The number of time steps in every packet, for a header that has no `steps` field."""
    packet_channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)] | None = None
    """The number of channels in each fragment except the last."""
    starts_aligned: bool = False
    """Whether the first byte of a serial feed is known to be the start of a time step."""

    def __post_init__(self) -> None:
        self._validate_header_size()
        self._validate_fragmentation()
        if self.epoch and not (self.time_s or self.time_ns):
            raise ValueError("epoch requires time_s or time_ns, but neither is set")
        counter_field_bits = 8 * self.counter.bytes if self.counter else 0
        if self.counter_bits and self.counter_bits > counter_field_bits:
            raise ValueError(
                f"counter_bits is {self.counter_bits}; expected at most {counter_field_bits}, the "
                "width of the counter field"
            )

    @property
    def sync_bytes(self) -> bytes:
        """The sync word, which is empty if the layout has none."""
        return bytes.fromhex(self.sync)

    @property
    def sample_bytes(self) -> int:
        """The size of one sample of one channel."""
        # Stripping the letters of "float" and "uint" leaves the width in bits.
        return int(self.sample_type.strip("floatuin")) // 8

    @property
    def is_fragmented(self) -> bool:
        """Whether the channels of one time step can be split across several packets."""
        return bool(self.fragment or self.first_channel)

    def _validate_header_size(self) -> None:
        if len(self.sync_bytes) > self.header_bytes:
            raise ValueError(
                f"header_bytes is {self.header_bytes}; expected at least {len(self.sync_bytes)}, "
                "because the header includes the sync word"
            )
        named_fields = [(name, getattr(self, name)) for name in HEADER_FIELD_NAMES]
        named_fields += [(constant.name, constant) for constant in self.constants]
        for name, field in named_fields:
            if not field:
                continue
            end_offset = field.offset + field.bytes
            if end_offset > self.header_bytes:
                raise ValueError(
                    f"header_bytes is {self.header_bytes}; expected at least {end_offset}, "
                    f"because the header includes the field {name}"
                )

    def _validate_fragmentation(self) -> None:
        if self.fragment and self.first_channel:
            raise ValueError("give fragment or first_channel, not both")
        if self.fragment and not self.packet_channels:
            raise ValueError("fragment requires packet_channels, which is not set")
        if self.first_channel and not (self.packet_channels or self.channels):
            raise ValueError(
                "first_channel requires packet_channels or channels, but neither is set"
            )
        if self.packet_channels and not self.is_fragmented:
            raise ValueError(
                "packet_channels requires fragment or first_channel, but neither is set"
            )
        if self.counter_counts == "packets" and self.first_channel and not self.packet_channels:
            raise ValueError(
                "counter_counts = 'packets' with first_channel requires packet_channels, which is "
                "not set"
            )
