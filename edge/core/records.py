"""The data types that pass between stages: hits, alarms, counters and JSON records.

They are defined in the lowest layer so that the stages need not import each other.
docs/commands.md lists the fields that appear in the output.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

Record = dict[str, Any]
"""A JSON-serialisable output record, whose "type" key determines its other fields."""

AlarmState = Literal["start", "update", "end"]
Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""The severities in increasing order."""
VEHICLE = "vehicle"
VEHICLE_STOP = "vehicle_stop"
VEHICLE_LABELS = (VEHICLE_STOP, VEHICLE)
"""The labels that tracking adds to those of a model, in order of decreasing priority."""
# Records of these types report an operator's action, or a change in how the site is monitored.
CHANGE_RECORD_TYPES = ("suppression", "reloaded", "model", "commissioned", "annotation")


@dataclass(frozen=True)
class Alarm:
    """One report on an incident. Times are in seconds from the stream's first sample."""

    id: int
    """The identifier that is common to all reports on the incident."""
    state: AlarmState
    label: str
    score: float
    """The incident's highest score so far, from 0 to 1."""
    channel: int
    """The channel of the latest hit."""
    position_m: float | None
    """The position of `channel` along the fibre, or None if the channel spacing is unknown."""
    start_s: float
    """The estimated onset of the signal, which may be slightly early."""
    end_s: float
    """The end of the latest window whose score reached the threshold."""


@dataclass(frozen=True)
class SiteAlarm(Alarm):
    """A report to which a site's rules and permits have been applied."""

    severity: Severity = "critical"
    permit: str | None = None
    """The id of the permit that covers the activity."""


@dataclass(frozen=True)
class VehicleAlarm(SiteAlarm):
    """A report on a vehicle, on a stop, or on the continuous traffic in one zone."""

    speed_m_s: float | None = None
    """The speed along the fibre, which is positive towards higher channels."""
    path: tuple[tuple[float, int], ...] = ()
    """The stream time and channel of the latest observations."""
    is_crossing: bool = False
    vehicle_count: int = 1


@dataclass
class FeedCounts:
    """Counters of received and lost input. The field names are keys of the `summary` record."""

    channels: int | None = None
    """The stream's channel count, or None before a stream has started."""
    samples: int = 0
    """Time steps that were received for every channel."""
    samples_lost: int | None = 0
    """Time steps that were wholly or partly missing, or None if the feed has no counter."""
    samples_shed: int = 0
    """Time steps that were received but not analysed, because of overload."""
    frames_bad: int = 0
    """Frames or text lines that were unusable or contained NaN."""
    frames_late: int = 0
    """Duplicate frames, and frames that arrived after their samples were declared missing."""
    restarts: int = 0
    """Restarts of the sender."""
    kernel_drops: int = 0
    """Datagrams that the kernel dropped because the socket's receive buffer was full."""


@dataclass
class WindowCounts:
    """Counters of windows. One window covers one sensor, one tile, or one hop of one cell."""

    analysed: int = 0
    """Windows that had enough valid samples to be evaluated."""
    passed_gate: int = 0
    """Windows that the network scored."""


@dataclass
class Summary:
    """The totals that a live run or a scan reports when it ends."""

    feed_counts: FeedCounts = field(default_factory=FeedCounts)
    window_counts: WindowCounts = field(default_factory=WindowCounts)
    alarm_count: int = 0
    model: str = ""
    is_simulated_model: bool = False
    """Whether the model was trained on simulated data."""

    def to_record(self) -> Record:
        """Return the `summary` record."""
        return {
            "type": "summary",
            **vars(self.feed_counts),
            "alarms": self.alarm_count,
            "windows": self.window_counts.analysed,
            "windows_passed_gate": self.window_counts.passed_gate,
            "model": self.model,
            "simulated_model": self.is_simulated_model,
        }


class Hit(NamedTuple):
    """A score that reached its label's threshold, in the window from `start_s` to `end_s`."""

    start_s: float
    end_s: float
    onset_s: float
    """The estimated onset of the signal. It equals `start_s` unless the network is stateful."""
    channel: int
    label: str
    logit: float
    logit_margin: float = 0.0
    """For mutually exclusive labels, the amount by which `logit` exceeds the next highest."""
    strongest_channel: int | None = None
    """For a group of point sensors, the channel on which the signal level was highest."""
    zone: str | None = None
    severity: Severity = "critical"
    permit: str | None = None
    """The id of the permit that covers the hit. A site's tracker sets these last three fields."""


class Footprint(NamedTuple):
    """The channels on which a vehicle may be present in one hop. Positions are fractional."""

    start_channel: float
    stop_channel: float
    centre_channel: float
    level_db: float
    """The highest level above the noise floor."""
    logit: float
    """The highest logit of the network's `vehicle` cue."""
    is_start_clipped: bool = False
    is_stop_clipped: bool = False
    """Whether that edge is at an end of the monitored fibre, and may really be beyond it."""
    is_near_end: bool = False
    """Whether the source could leave the monitored fibre before the next hop."""


class MotionFrame(NamedTuple):
    """The footprints, in order of channel, of the hop that ends at the stream time `end_s`."""

    end_s: float
    footprints: list[Footprint]
    is_interrupted: bool = False
    """Whether samples are missing, so that the absence of a footprint shows nothing."""


def extract_alarm_fields(alarm: Alarm) -> Record:
    """Return the fields that every alarm record has, which are those of the class `Alarm`."""
    return {"type": "alarm"} | {name: getattr(alarm, name) for name in Alarm.__dataclass_fields__}


def is_more_severe(severity: Severity, other_severity: Severity) -> bool:
    """Return whether `severity` is higher than `other_severity`."""
    return SEVERITIES.index(severity) > SEVERITIES.index(other_severity)


def get_default_severity(label: str) -> Severity:
    """Return the severity of an alarm with `label` that no rule matches."""
    return "warning" if label in ("walking", VEHICLE) else "critical"


def build_suppression_record(
    state: str, zone: str | None, reason: str, source: str | None, until: str | None = None
) -> Record:
    """Build the record that reports a change in a zone's suppression.

    Args:
        state: The change: "start", "lifted" or "ended".
        zone: The name of the zone, or None for a permit that covers a range of positions.
        reason: Free text that explains the change.
        source: "operator" or "site file", or None if the suppression expired.
        until: The ISO 8601 end time of a suppression that starts.
    """
    return {
        "type": "suppression",
        "state": state,
        "zone": zone,
        "until": until,
        "reason": reason,
        "source": source,
    }
