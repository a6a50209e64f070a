"""The schema of a site file, which docs/site-file.md describes.

Each class is a TOML table, and each field is a key. msgspec validates a file against these
annotations, so an unknown key or an out-of-range value is reported by name.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, field

from edge.core.limits import MAX_CHANNELS
from edge.core.settings import Positive, Settings
from edge.dsp.quantity import Quantity
from edge.model.manifest import Channel
from edge.site.output_settings import (
    Console,
    Listener,
    Modbus,
    Mqtt,
    Name,
    Names,
    Notification,
    Relay,
    Webhook,
)
from edge.site.packet_layout import PacketLayout

MAX_ZONES = 2000
MAX_RULES = 2000
MAX_NOTIFICATIONS = 200
MAX_SUPPRESSIONS = 5000
MIN_PERMIT_LENGTH_M = 1.0
SENSITIVITY_LOGITS = {"lowest": 2.0, "low": 1.0, "normal": 0.0, "high": -1.0, "highest": -2.0}
"""The offset that each zone sensitivity adds to the alarm threshold."""

Metres = Annotated[float, Meta(ge=-1e7, le=1e7)]
Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
TimeOfDay = Annotated[str, Meta(pattern=r"^(([01]\d|2[0-3]):[0-5]\d|24:00)$")]


class FeedSettings(Settings, frozen=True, kw_only=True):
    """The `[feed]` table: the feed's address, and the format and geometry of its samples."""

    url: str = "udp://127.0.0.1:5005"
    rate_hz: Positive | None = None
    channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)] | None = None
    spacing_m: Positive | None = None
    carries: Quantity = "strain_rate"
    """The physical quantity that the samples measure."""
    phase_turn: Annotated[float, Meta(gt=0, le=2**32)] | None = None
    """The sample value that equals one full cycle of wrapped phase."""
    senders: tuple[str, ...] = ()
    """The addresses or host names that may send to the feed. If it is empty, any sender may."""
    clock: Literal["sender", "board"] = "sender"
    """The source of alarm times: the frames' timestamps, or the board's clock."""
    layout: PacketLayout | None = None

    @property
    def effective_phase_turn(self) -> float | None:
        """The sample value of one cycle of wrapped phase, or None to derive it from the dtype.

        The default for 24-bit samples is set here, because they are decoded to a wider dtype.
        """
        is_24_bit = self.layout is not None and self.layout.sample_bytes == 3
        return self.phase_turn or (2.0**24 if is_24_bit else None)


class LineSettings(Settings, frozen=True, kw_only=True):
    """The `[line]` table: the mapping from channels to positions and coordinates."""

    marks: tuple[tuple[Channel, Metres], ...] = ()
    """Channels with known positions along the route, in increasing order of channel."""
    slack: tuple[tuple[Channel, Channel], ...] = ()
    """The first and last channel of each slack loop, which adds no distance along the route."""
    route: str | None = None
    """The path of a GeoJSON, KML, KMZ or GPX file."""
    route_start_m: Metres = 0.0
    """The position of the route's first point."""


class Sensor(Settings, frozen=True, kw_only=True):
    """A `[[sensors]]` entry: the name and location of one point sensor."""

    channel: Channel
    name: Name
    position_m: Metres | None = None
    latitude: Annotated[float, Meta(ge=-90, le=90)] | None = None
    longitude: Annotated[float, Meta(ge=-180, le=180)] | None = None
    group: Name | None = None
    """An impact that several sensors of one group detect raises a single alarm."""

    def __post_init__(self) -> None:
        if (self.latitude is None) != (self.longitude is None):
            missing_key = "latitude" if self.latitude is None else "longitude"
            raise ValueError(f"{missing_key} is not set; give both coordinates, or neither")


class Period(Settings, frozen=True, kw_only=True):
    """A daily interval of a schedule, in the site's time zone.

    If `stop` is earlier than `start`, the period continues into the next day.
    """

    start: TimeOfDay = field(default="00:00", name="from")
    stop: TimeOfDay = field(default="24:00", name="to")
    days: Annotated[tuple[Day, ...], Meta(min_length=1)] | None = None
    """The days on which the period starts. None means every day."""

    def __post_init__(self) -> None:
        if self.start == self.stop:
            raise ValueError(
                f"from and to are both {self.start}; expected different times (a whole day is "
                "00:00 to 24:00)"
            )


class Zone(Settings, frozen=True, kw_only=True):
    """A `[[zones]]` entry: a named set of channels with its own alarm settings.

    Its extent is given by exactly one of `from_m` with `to_m`, `channels` and `sensors`.
    """

    name: Name
    from_m: Metres | None = None
    to_m: Metres | None = None
    """The end of the extent, which is exclusive."""
    channels: tuple[Channel, Channel] | None = None
    """The first and the last channel, which are both inclusive."""
    sensors: tuple[str, ...] = ()
    """The names of sensors or of sensor groups."""
    labels: Names | None = None
    """The labels that raise alarms in the zone. None means all, except for vehicles."""
    sensitivity: Literal["lowest", "low", "normal", "high", "highest"] = "normal"
    schedule: str | None = None
    """The name of the schedule during whose periods the zone is armed. None means always."""

    def __post_init__(self) -> None:
        is_in_metres = self.from_m is not None or self.to_m is not None
        extent_count = sum([is_in_metres, bool(self.channels), bool(self.sensors)])
        if extent_count != 1:
            raise ValueError(
                f"the zone has {extent_count} extents; expected exactly one of from_m with to_m, "
                "channels, and sensors"
            )
        if is_in_metres:
            if self.from_m is None or self.to_m is None:
                missing_key = "from_m" if self.from_m is None else "to_m"
                raise ValueError(f"{missing_key} is not set; expected both from_m and to_m")
            if self.from_m >= self.to_m:
                raise ValueError(
                    f"from_m must be less than to_m ({self.to_m}), but is {self.from_m}"
                )
        if self.channels and self.channels[0] > self.channels[1]:
            raise ValueError(
                f"channels is {list(self.channels)}; expected [first, last] with first at most last"
            )


class Suppression(Settings, frozen=True, kw_only=True):
    """A `[[suppressions]]` entry, which disarms a zone or a range of positions until a given time.

    A time without a UTC offset is in the site's time zone.
    """

    zone: str | None = None
    from_m: Metres | None = None
    to_m: Metres | None = None
    labels: Names | None = None
    """The labels to suppress. None means all labels."""
    start: datetime | None = field(default=None, name="from")
    until: datetime
    reason: str = ""

    def __post_init__(self) -> None:
        has_range = self.from_m is not None or self.to_m is not None
        if has_range == (self.zone is not None):
            received = "both" if has_range else "neither"
            raise ValueError(f"expected either zone, or from_m and to_m, but received {received}")
        if has_range and (self.from_m is None or self.to_m is None):
            raise ValueError("only one of from_m and to_m is set; expected both")
        if has_range and (self.to_m or 0) - (self.from_m or 0) < MIN_PERMIT_LENGTH_M:
            raise ValueError(
                f"from_m is {self.from_m:g} and to_m is {self.to_m:g}; expected metres, with to_m "
                f"at least {MIN_PERMIT_LENGTH_M:g} m greater"
            )

    @property
    def is_permit(self) -> bool:
        """Whether this is more specific than the immediate suppression of a whole zone."""
        return self.zone is None or self.labels is not None or self.start is not None


class Rule(Settings, frozen=True, kw_only=True):
    """A `[[rules]]` entry: the severity of the activity that matches all of its other keys."""

    zones: Names | None = None
    labels: Names | None = None
    schedule: str | None = None
    severity: Literal["ignore", "info", "warning", "critical"]


class VehicleSettings(Settings, frozen=True, kw_only=True):
    """The `[vehicles]` table."""

    stop_s: Annotated[float, Meta(ge=10, le=3600)] = 30
    """The time for which a vehicle must not move on, to raise `vehicle_stop`."""


class EvidenceSettings(Settings, frozen=True, kw_only=True):
    """The `[evidence]` table: the memory limit and the disk quota for evidence clips."""

    memory_mb: Annotated[float, Meta(ge=1, le=65_536)] = 200
    quota_mb: Annotated[float, Meta(ge=0, le=1e7)] = 1000


class HistorySettings(Settings, frozen=True, kw_only=True):
    """The `[history]` table: the disk quota for the history."""

    quota_mb: Annotated[float, Meta(ge=0, le=1e7)] = 2000


class Site(Settings, frozen=True, kw_only=True):
    """The top-level table of a site file. An output whose table is None is disabled."""

    version: Literal[1] = 1
    name: Name = "site"
    models: Annotated[tuple[str, ...], Meta(min_length=1, max_length=8)] = ()
    """The names of shipped models, or the paths of bundles."""
    state: str | None = None
    """The path of the state directory."""
    time_zone: str | None = None
    """An IANA time zone name."""
    trust_clock: bool = False
    """Whether to treat the system clock as synchronised, whatever the kernel reports."""
    feed: FeedSettings = FeedSettings()
    line: LineSettings = LineSettings()
    sensors: tuple[Sensor, ...] = ()
    zones: Annotated[tuple[Zone, ...], Meta(max_length=MAX_ZONES)] = ()
    schedules: dict[str, Annotated[tuple[Period, ...], Meta(min_length=1)]] = {}  # noqa: RUF012
    suppressions: Annotated[tuple[Suppression, ...], Meta(max_length=MAX_SUPPRESSIONS)] = ()
    rules: Annotated[tuple[Rule, ...], Meta(max_length=MAX_RULES)] = ()
    vehicles: VehicleSettings = VehicleSettings()
    evidence: EvidenceSettings = EvidenceSettings()
    history: HistorySettings = HistorySettings()
    mqtt: Mqtt | None = None
    webhook: Webhook | None = None
    notifications: Annotated[tuple[Notification, ...], Meta(max_length=MAX_NOTIFICATIONS)] = ()
    prometheus: Listener | None = None
    modbus: Modbus | None = None
    relay: Relay | None = None
    console: Console | None = None


RELOADABLE_KEYS = (
    "models",
    "time_zone",
    "line",
    "sensors",
    "zones",
    "schedules",
    "suppressions",
    "rules",
    "vehicles",
)
"""The keys that a reload can change.

The other keys configure sockets, pins or allocated memory, so a change to them requires a restart.
"""
