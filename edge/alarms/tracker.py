"""Groups hits into incidents, and reports each incident as one alarm with one id.

One event produces hits in many windows and on several channels. An incident collects the hits that
are close in time and position. Its alarm starts after `confirm_windows` successive hits, is updated
while hits continue, and ends after `hold_s` without a hit.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from edge.core.records import Alarm, AlarmState, Hit, MotionFrame, Severity, is_more_severe
from edge.model.manifest import Manifest, as_score

# An alarm that continues to receive hits is updated at this interval, and also as soon as it
# changes label or enters a new zone.
UPDATE_INTERVAL_S = 5.0
# The remaining constants control the vote among mutually exclusive labels. For this many window
# lengths after its onset, an incident may change to any label.
RELABEL_WINDOWS = 3
# Accumulated votes decay with this half-life, in window lengths.
VOTE_HALF_LIFE_WINDOWS = 3
# A hit's vote is its logit margin, up to this limit.
MAX_VOTE_LOGITS = 10.0

_IncidentKey = tuple[int, str, str | None]


@dataclass
class _Incident:
    """The state of one sequence of related hits."""

    start_s: float
    latest_hit: Hit
    max_logit: float
    label: str
    votes: dict[str, float] = field(default_factory=dict)
    """The decayed sum of logit margins for each label."""
    reported_zones: set[str | None] = field(default_factory=set)
    unreported_zones: dict[str | None, float] = field(default_factory=dict)
    """The time of the first hit in each other zone that had a stronger hit beside it."""
    severity: Severity = "info"
    """The highest severity of its hits so far."""
    hit_count: int = 0
    alarm_id: int | None = None
    """None until the incident is confirmed."""
    last_report_s: float = 0.0


class Tracker:
    """Converts hits, in time order, to alarm reports.

    In each window, an incident moves to the strongest hit within the merge radius of its channel.

    Args:
        manifest: The model's manifest, which supplies the labels and the tracking settings.
        hop_s: The time between successive windows.
        spacing_m: The channel spacing, or None if it is unknown.
        alarm_ids: The source of alarm ids. By default, they count from 1.
        channel_count: The stream's channel count, for `set_thresholds`.
    """

    def __init__(
        self,
        manifest: Manifest,
        hop_s: float,
        spacing_m: float | None,
        alarm_ids: Iterator[int] | None = None,
        channel_count: int = 0,
    ) -> None:
        self.set_thresholds(manifest, channel_count)
        self._settings = manifest.tracking
        self._hop_s = hop_s
        self._spacing_m = spacing_m
        self._alarm_ids = alarm_ids or itertools.count(1)

        # Labels are listed in descending priority. On a line, an alarm prevents nearby incidents of
        # lower priority from starting, because a person who digs also produces footsteps.
        labels = manifest.labels
        self._higher_priority_labels = {label: labels[:index] for index, label in enumerate(labels)}

        radius_channels = self._settings.compute_merge_radius_channels(spacing_m)
        self._neighbour_offsets = sorted(range(-radius_channels, radius_channels + 1), key=abs)

        # The key is (channel, label, permit), with "" as the label if labels are mutually
        # exclusive. Permitted activity is thus never merged with any other.
        # Entries are ordered by their latest hit, so the first is always the next to expire.
        self._incidents: OrderedDict[_IncidentKey, _Incident] = OrderedDict()

    def set_thresholds(self, manifest: Manifest, channel_count: int) -> None:
        """Apply the per-channel thresholds of `manifest`, if it has any.

        They take effect only if `channel_count` equals the manifest's `line_channels`. The scorer
        has already applied the thresholds that are common to all channels.
        """
        self._label_columns = {label: column for column, label in enumerate(manifest.labels)}
        self._threshold_logits = (
            manifest.compute_override_logits(channel_count) if manifest.channel_thresholds else ()
        )

    def add(self, hits: list[Hit], motion_frames: Sequence[MotionFrame] = ()) -> list[Alarm]:
        """Process `hits`, and return the resulting start, update and end reports.

        `hits` must be in time order, and one window's hits must not be split between calls. Only
        a site's tracker uses `motion_frames`.
        """
        alarms = []
        accepted_hits = filter(self._should_accept_hit, hits)
        for end_s, window_hits in itertools.groupby(accepted_hits, attrgetter("end_s")):
            alarms += self.expire_alarms(end_s)
            for hit in sorted(window_hits, key=lambda hit: (hit.start_s, -hit.logit)):
                alarms += self._process_hit(hit)
        return alarms

    def expire_alarms(self, now_s: float) -> list[Alarm]:
        """Remove the incidents that have had no hit for `hold_s`, and return their end reports.

        Every hit up to the stream time `now_s` must already have been added. `math.inf` ends all
        open alarms.
        """
        alarms = []
        while self._incidents:
            incident = next(iter(self._incidents.values()))
            if now_s - incident.latest_hit.end_s <= self._settings.hold_s:
                break
            self._incidents.popitem(last=False)
            if incident.alarm_id is not None:
                alarms.append(self._report_incident(incident, "end", incident.latest_hit))
        return alarms

    def _should_accept_hit(self, hit: Hit) -> bool:
        """Return whether `hit` reaches the per-channel threshold, if its channel has one."""
        if hit.channel >= len(self._threshold_logits):
            return True
        column = self._label_columns[hit.label]
        return bool(hit.logit >= self._threshold_logits[hit.channel][column])

    def _process_hit(self, hit: Hit) -> list[Alarm]:
        """Add `hit` to an incident, and return the report that it causes, if any."""
        key_label = "" if self._settings.exclusive else hit.label
        nearby_keys = self._find_nearby_keys(hit, key_label)
        if not nearby_keys and self._has_higher_priority_alarm(hit):
            return []
        # A window's hits are processed strongest first, so this tests for a stronger nearby hit.
        for key in nearby_keys:
            if self._incidents[key].latest_hit.start_s == hit.start_s:
                return self._process_weaker_hit(self._incidents[key], hit)

        incident = self._pop_incident(nearby_keys, hit)
        self._incidents[hit.channel, key_label, hit.permit] = incident
        self._incidents.move_to_end((hit.channel, key_label, hit.permit))
        has_changed = self._settings.exclusive and self._update_label(incident, hit)
        has_changed |= _raise_severity(incident, hit)
        incident.latest_hit = hit
        incident.max_logit = max(incident.max_logit, hit.logit)
        incident.hit_count += 1

        if incident.alarm_id is None:
            if incident.hit_count >= self._settings.confirm_windows:
                return [self._report_incident(incident, "start", hit)]
        elif (
            has_changed
            or hit.zone not in incident.reported_zones
            or hit.end_s - incident.last_report_s >= UPDATE_INTERVAL_S
        ):
            return [self._report_incident(incident, "update", hit)]
        return []

    def _process_weaker_hit(self, incident: _Incident, hit: Hit) -> list[Alarm]:
        """Report `hit` only if it confirms activity in a zone that `incident` has not reported.

        A hit of a point sensor's group has already been moved to the group's strongest sensor.
        """
        if hit.zone in incident.reported_zones or hit.zone == incident.latest_hit.zone:
            return []
        first_hit_s = incident.unreported_zones.setdefault(hit.zone, hit.start_s)
        is_confirmed = first_hit_s < hit.start_s or self._settings.confirm_windows == 1
        if incident.alarm_id is None or not is_confirmed:
            return []
        _raise_severity(incident, hit)
        return [self._report_incident(incident, "update", hit)]

    def _find_nearby_keys(self, hit: Hit, key_label: str) -> list[_IncidentKey]:
        """Return the keys of the incidents with `key_label` near `hit`, nearest first."""
        keys = (
            (channel, key_label, hit.permit) for channel in self._iter_nearby_channels(hit.channel)
        )
        return [key for key in keys if key in self._incidents]

    def _pop_incident(self, nearby_keys: list[_IncidentKey], hit: Hit) -> _Incident:
        """Remove and return the incident that `hit` continues, or create one."""
        # Prefer a confirmed incident. The sort is stable, so the nearest one remains first.
        nearby_keys.sort(key=lambda key: self._incidents[key].alarm_id is None)
        incident = self._incidents.pop(nearby_keys[0]) if nearby_keys else None
        # Confirmation requires successive windows, so a missed window restarts the count.
        if incident is None or (
            incident.alarm_id is None
            and hit.start_s - incident.latest_hit.start_s > 1.5 * self._hop_s
        ):
            return _Incident(
                start_s=hit.onset_s, latest_hit=hit, max_logit=hit.logit, label=hit.label
            )
        return incident

    def _has_higher_priority_alarm(self, hit: Hit) -> bool:
        """Return whether, on a line, a nearby alarm with a higher-priority label covers `hit`.

        It must have been reported for the zone of `hit`, and be at least as severe.
        """
        if not self._settings.is_line:
            return False
        for label in self._higher_priority_labels[hit.label]:
            for key in self._find_nearby_keys(hit, label):
                incident = self._incidents[key]
                is_reported = hit.zone in incident.reported_zones
                if is_reported and not is_more_severe(hit.severity, incident.severity):
                    return True
        return False

    def _update_label(self, incident: _Incident, hit: Hit) -> bool:
        """Add the vote of `hit` to `incident`, and return whether the incident's label changed.

        After `RELABEL_WINDOWS` window lengths, the label can change only to one of higher priority
        or severity.
        """
        window_s = hit.end_s - hit.start_s
        elapsed_s = hit.end_s - incident.latest_hit.end_s
        decay = 0.5 ** (elapsed_s / (VOTE_HALF_LIFE_WINDOWS * window_s))
        votes = {label: decay * vote for label, vote in incident.votes.items()}
        votes[hit.label] = votes.get(hit.label, 0) + min(hit.logit_margin, MAX_VOTE_LOGITS)
        incident.votes = votes

        top_label = max(votes, key=votes.__getitem__)
        if top_label == incident.label:
            return False
        is_in_relabel_period = hit.start_s - incident.start_s < RELABEL_WINDOWS * window_s
        is_escalation = top_label in self._higher_priority_labels[incident.label] or (
            top_label == hit.label and is_more_severe(hit.severity, incident.severity)
        )
        if is_in_relabel_period or is_escalation:
            incident.label = top_label
            return True
        return False

    def _iter_nearby_channels(self, channel: int) -> Iterable[int]:
        """Iterate over the channels within the merge radius of `channel`, nearest first."""
        return (channel + offset for offset in self._neighbour_offsets)

    def _report_incident(self, incident: _Incident, state: AlarmState, hit: Hit) -> Alarm:
        """Report `incident` at `hit`, and allocate its alarm id if this is the first."""
        if incident.alarm_id is None:
            incident.alarm_id = next(self._alarm_ids)
        incident.last_report_s = hit.end_s
        incident.reported_zones.add(hit.zone)

        position_m = None if self._spacing_m is None else round(hit.channel * self._spacing_m, 3)
        alarm = Alarm(
            id=incident.alarm_id,
            state=state,
            label=incident.label,
            score=round(as_score(incident.max_logit), 4),
            channel=hit.channel,
            position_m=position_m,
            start_s=round(incident.start_s, 6),
            end_s=round(hit.end_s, 6),
        )
        return self._complete_alarm(alarm, incident.severity, hit)

    def _complete_alarm(self, alarm: Alarm, severity: Severity, hit: Hit) -> Alarm:
        """Return `alarm`, to which a site's tracker adds `severity` and the permit of `hit`."""
        return alarm


def _raise_severity(incident: _Incident, hit: Hit) -> bool:
    """Give `incident` the severity of `hit` if that is higher, and return whether it was."""
    is_higher = hit.label == incident.label and is_more_severe(hit.severity, incident.severity)
    if is_higher:
        incident.severity = hit.severity
    return is_higher
