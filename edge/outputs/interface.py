"""The interface between the daemon and its outputs.

An output receives an `OutputContext` and implements `Output`. It reads the journal and immutable
status snapshots from its own thread, so a slow output cannot delay detection.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from edge.alarms.arming import DisarmStatus
from edge.core.faults import get_fault_severity
from edge.core.records import FeedCounts, Record, Severity
from edge.core.stream import Source
from edge.core.version import VERSION
from edge.outputs.other_sites import OtherSite
from edge.site.channel_map import ChannelMap
from edge.site.loading import LoadedSite
from edge.storage.journal import Journal
from edge.storage.sample_buffer import SampleBuffer
from edge.storage.waterfall import Waterfall

MAX_STATUS_AGE_S = 10.0
"""After this time without progress, detection counts as stopped, whatever the status contains."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """A snapshot of the daemon's state. The field names are the JSON keys of `to_record`."""

    last_progress_at_s: float = 0.0
    """The monotonic time of the last progress of the intake and the detector, or 0 before any."""
    time: str = ""
    """The daemon's wall-clock time, as an ISO 8601 UTC timestamp."""
    version: str = VERSION
    temperature_c: float | None = None
    throttled: bool | None = None
    """Whether the board has lowered its speed. This and the temperature are None if unknown."""
    clock_trusted: bool = True
    """Whether the system clock is trusted, which schedules require."""
    stream_s: float = 0.0
    """The stream time of the next sample."""
    latency_s: float | None = None
    """The age of the latest analysed sample, or None before the first."""
    feed: FeedCounts = field(default_factory=FeedCounts)
    """The feed's cumulative counters."""
    load: float = 0.0
    """The fraction of the time for which the detector is busy."""
    windows: int = 0
    """The number of windows analysed since the daemon started."""
    windows_passed_gate: int = 0
    alarms: int = 0
    """The number of alarms raised since the daemon started."""
    notifications: int = 0
    """The number of alarm records since the daemon started that had `notify` set."""
    open_severities: Mapping[Severity, int] = field(default_factory=dict)
    """The number of alarms that have not ended, by severity."""
    zones: tuple[str, ...] = ()
    """The name of every zone, in the order of the site file."""
    zone_severities: dict[str, Severity] = field(default_factory=dict)
    """The highest severity of the open alarms that have been in each zone, by name."""
    permits: list[Record] = field(default_factory=list)
    """The permits whose `state` is "active" or "planned"."""
    off_watch: dict[str, DisarmStatus] = field(default_factory=dict)
    """The disarmed zones, by name."""
    faults: dict[str, str] = field(default_factory=dict)
    """The message of each open fault, by kind."""
    outputs: dict[str, str | None] = field(default_factory=dict)
    """The error message of each output, or None if it is working, by name."""
    watched_share: float = 0.0
    """The fraction of the armed channels whose plausible samples have recently been scored."""
    fault_since: dict[str, str] = field(default_factory=dict)
    """The UTC timestamp at which each open fault opened, by kind."""
    fault_notified: dict[str, str] = field(default_factory=dict)
    """The UTC timestamp at which each open fault opened or last became worse, by kind."""
    commissioned: bool = False
    """Whether an operator has accepted the baseline."""
    sensitivity_loss_db: dict[str, float] = field(default_factory=dict)
    """The highest rise of in-band noise above the baseline, by zone. "" is outside every zone."""
    desensitised: list[dict[str, Any]] = field(default_factory=list)
    """The channel ranges in which a site bundle has raised a threshold or learnt a nuisance."""
    recent: dict[str, int] = field(default_factory=dict)
    """The sample, frame and window counts of the last minute."""
    unwatched: list[dict[str, Any]] = field(default_factory=list)
    """The unmonitored channel ranges, each with the keys `first`, `stop` and `since`."""

    @property
    def open_alarms(self) -> int:
        """The number of alarms that have not ended, except for those with the severity `info`."""
        return sum(count for severity, count in self.open_severities.items() if severity != "info")

    @property
    def alarm_zones(self) -> frozenset[str]:
        """The names of the zones that one of `open_alarms` has been in."""
        severities = self.zone_severities.items()
        return frozenset(zone for zone, severity in severities if severity != "info")

    @property
    def fault_severities(self) -> dict[str, Severity]:
        """The severity of each open fault, by kind."""
        return {kind: get_fault_severity(kind) for kind in self.faults}

    @property
    def is_live(self) -> bool:
        """Whether the intake and the detector have made progress within `MAX_STATUS_AGE_S`."""
        return (
            bool(self.last_progress_at_s)
            and time.monotonic() - self.last_progress_at_s < MAX_STATUS_AGE_S
        )

    @property
    def is_detecting(self) -> bool:
        """False once no channel at all is monitored, whatever the cause."""
        return self.is_live and (self.watched_share > 0 or "not_watching" not in self.faults)

    def to_record(self) -> dict[str, Any]:
        """Convert the status to the JSON object that the console and MQTT publish."""
        excluded_names = ("last_progress_at_s", "zones")
        record = {name: value for name, value in vars(self).items() if name not in excluded_names}
        return record | {
            "online": self.is_live,
            "feed": vars(self.feed),
            "open_alarms": self.open_alarms,
            "open_severities": dict(self.open_severities),
            "fault_severities": self.fault_severities,
            "alarm_zones": sorted(self.alarm_zones),
            "off_watch": {
                zone_name: disarm_status._asdict()
                for zone_name, disarm_status in self.off_watch.items()
            },
        }


class Output(Protocol):
    """A running output. Its constructor starts it."""

    address: str
    """The address on which the output listens, or an empty string if it does not listen."""

    @property
    def error_message(self) -> str | None:
        """The reason that the output is failing, or None. The `output_failing` fault shows it."""

    def close(self) -> None:
        """Stop the output, and release its threads, sockets and pins."""


@runtime_checkable
class RemoteOutput(Protocol):
    """An output that connects to a remote endpoint, which `edge-daemon check` tests."""

    def probe_connection(self) -> str | None:
        """Return the reason that the endpoint is unreachable, or None. This can take seconds."""


class StreamView(NamedTuple):
    """The stream that the daemon is processing, with its recent levels and samples."""

    source: Source
    channel_map: ChannelMap
    waterfall: Waterfall | None
    buffer: SampleBuffer | None


class SiteView(NamedTuple):
    """The site and the stream that the console displays."""

    site: LoadedSite
    feed_url: str
    stream: StreamView | None
    """None while the daemon is not processing a stream."""


class OutputContext(NamedTuple):
    """The parts of the daemon that an output can access. Any thread may call the functions."""

    site_name: str
    journal: Journal
    get_status: Callable[[], Status]
    get_site_view: Callable[[], SiteView]
    list_other_sites: Callable[[], list[OtherSite]] = list
