"""Collects a model's hits on threat-free signal: a background, nuisance clips or the history.

A survey stores the hits, so that higher thresholds can be evaluated by running only the tracker.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np

from calibration.data.background import Background
from calibration.scoring.nuisance import (
    DAY_S,
    NuisanceRate,
    compute_monitored_extent,
    compute_poisson_upper_bound,
    count_nuisance_alarms,
    list_ended_durations_s,
)
from calibration.scoring.replay import compute_hits, create_replay_pipeline, track_hits
from edge import Alarm, Model
from edge.alarms.policy import AlarmPolicy
from edge.alarms.zones import compute_min_shift_logits
from edge.core.clock import format_utc_time
from edge.core.errors import DataError
from edge.core.records import Hit, WindowCounts
from edge.core.text import escape_unprintable
from edge.model.manifest import Manifest, as_logit
from edge.pipeline.recording_faults import RecordingFaults
from edge.pipeline.recording_pipeline import create_pipeline
from edge.pipeline.site_context import SiteContext
from edge.recordings.clip import read_clip
from edge.recordings.readers import open_recording
from edge.recordings.recording import Recording, RecordingInfo
from edge.storage.history_file import LOGIT_QUANTISER, HistoryBlock, HistoryLayout, read_blocks

UnixTimeRange = tuple[float, float]
"""A start and an end, as Unix times in seconds."""

# The maximum number of hits that are loaded from the history.
MAX_HITS = 5_000_000
# The number of times that the end of an evidence clip is scored, including the original.
REPLAY_COUNT = 3
# The clips of a survey are offset in time by this interval, so that their alarms never merge.
_CLIP_INTERVAL_S = DAY_S

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """The hits of `model` during `duration_s` of threat-free signal."""

    model: Model
    line_info: RecordingInfo
    """The line to whose channels `hits` refer."""
    site_context: SiteContext
    hits: list[Hit]
    duration_s: float
    format_time: Callable[[float], str]
    """Converts the time of a hit to a phrase that locates it for the user."""
    has_confirmed_hits: bool = False
    """Whether one hit suffices for an alarm, because the hits are confirmed, as in the history."""
    window_counts: WindowCounts | None = None
    """The scorer's counters. Only a survey of a background has them."""

    @property
    def monitored_extent(self) -> float:
        """The length of the line in km, or the number of sensors."""
        _, extent = compute_monitored_extent(
            self.model.manifest, self.line_info.channel_count, self.line_info.spacing_m
        )
        return extent

    def compute_alarm_reports(
        self, label: str | None = None, manifest: Manifest | None = None
    ) -> list[Alarm]:
        """Track the hits, and return every report of the resulting alarms.

        Args:
            label: If given, only the hits of this label are tracked.
            manifest: If given, its thresholds replace those of the model.
        """
        manifest = manifest or self.model.manifest
        if self.has_confirmed_hits:
            tracking = msgspec.structs.replace(manifest.tracking, confirm_windows=1)
            manifest = msgspec.structs.replace(manifest, tracking=tracking)
        hits = [hit for hit in self.hits if label is None or hit.label == label]
        return track_hits(hits, manifest, self.line_info, self.site_context)

    def compute_ended_alarms(self) -> list[Alarm]:
        """Return the final report of each alarm, with the model's own thresholds."""
        return [alarm for alarm in self.compute_alarm_reports() if alarm.state == "end"]

    def compute_nuisance_rate(self, label: str, manifest: Manifest | None = None) -> NuisanceRate:
        """Return the rate of `label` alarms, with the thresholds of `manifest` if it is given."""
        durations_s = list_ended_durations_s(self.compute_alarm_reports(label, manifest))
        return self.convert_count_to_rate(count_nuisance_alarms(durations_s))

    def convert_count_to_rate(self, alarm_count: int) -> NuisanceRate:
        """Return the rate that `alarm_count` alarms represent over the survey's exposure."""
        unit, extent = compute_monitored_extent(
            self.model.manifest, self.line_info.channel_count, self.line_info.spacing_m
        )
        return NuisanceRate(alarm_count, extent * self.duration_s / DAY_S, unit)

    def compute_required_duration_s(self, max_alarms_per_day: float) -> float:
        """Return the alarm-free time after which the rate's upper bound is `max_alarms_per_day`."""
        return compute_poisson_upper_bound(0) / max_alarms_per_day / self.monitored_extent * DAY_S


def _is_in_spans(unix_s: float, spans: Sequence[UnixTimeRange]) -> bool:
    return any(since_s <= unix_s <= until_s for since_s, until_s in spans)


def build_background_survey(
    model: Model,
    background: Background,
    site_context: SiteContext,
    excluded_spans: Sequence[UnixTimeRange] = (),
) -> Survey:
    """Run `model` on `background`, and collect its hits.

    If the background's files have start times, the survey omits `excluded_spans`, and the hits in
    zones that `site_context` had disarmed at the time.

    Raises:
        DataError: The background is too short, or lies entirely within `excluded_spans`.
    """
    line_info = background.info
    duration_s = background.duration_s
    min_duration_s = model.manifest.front_end.min_duration_s
    if duration_s < min_duration_s:
        raise DataError(
            f"the background lasts {duration_s:.1f} s, but the model needs at least "
            f"{min_duration_s:g} s"
        )

    pipeline = create_pipeline(model, line_info, site_context, should_track=False)
    faults = RecordingFaults(line_info, site_context)
    hits = []
    for step in pipeline.run_blocks(background.iter_blocks()):
        hits += step.hits
        # A damaged range raises no nuisance alarm, so its thresholds would be set on no evidence.
        for fault in faults.process_reports(step.health_reports):
            if fault["notify"]:
                log.warning(
                    "Note: the background, at %.0f s: %s",
                    fault["start_s"],
                    escape_unprintable(fault["message"]),
                )
    if background.to_unix_s(0) is not None:
        hits, excluded_s = _apply_exclusions(hits, background, site_context, excluded_spans)
        duration_s -= excluded_s
    if duration_s <= 0:
        raise DataError(
            "all of the background coincides with alarms whose verdict is true; expected some "
            "threat-free time"
        )

    offset_s = background.sample_range.start / line_info.rate_hz

    def format_time(time_s: float) -> str:
        return f"{offset_s + time_s:.0f} s from its start"

    return Survey(
        model=model,
        line_info=line_info,
        site_context=site_context,
        hits=hits,
        duration_s=duration_s,
        format_time=format_time,
        window_counts=pipeline.detector.windows,
    )


def _apply_exclusions(
    hits: list[Hit],
    background: Background,
    site_context: SiteContext,
    excluded_spans: Sequence[UnixTimeRange],
) -> tuple[list[Hit], int]:
    """Remove the `hits` in `excluded_spans` or that would notify nobody, with a resolution of 1 s.

    Returns:
        The remaining hits, and the number of seconds of `background` within `excluded_spans`.
    """
    channel_map = site_context.build_channel_map(background.info)

    @cache
    def is_excluded(time_s: int) -> bool:
        return _is_in_spans(background.to_unix_s(time_s) or 0, excluded_spans)

    remaining_hits = []
    policy = AlarmPolicy(channel_map)
    for time_s, second_hits in groupby(hits, lambda hit: int(hit.end_s)):
        policy.set_arming(site_context.compute_arming(background.to_unix_s(time_s) or 0))
        for hit in second_hits:
            decision = policy.classify_activity(hit.channel, hit.label)
            if decision and decision.severity != "info" and not is_excluded(time_s):
                remaining_hits.append(hit)

    excluded_s = 0
    if excluded_spans:
        excluded_s = sum(is_excluded(time_s) for time_s in range(math.ceil(background.duration_s)))
    return remaining_hits, excluded_s


def build_clip_survey(model: Model, paths: Sequence[Path], headroom_logits: float) -> Survey:
    """Run `model` on evidence clips, and collect the hits near each clip's alarm.

    Args:
        model: The model to run.
        paths: One or more clips, all from the same line.
        headroom_logits: An offset that is added to every logit, so that thresholds which suppress
            the survey's alarms have this margin over the clips' true scores.
    """
    clips = [open_recording(path) for path in paths]
    line_info = clips[0].full_line_info
    merge_radius = model.manifest.tracking.compute_merge_radius_channels(line_info.spacing_m)
    radius_channels = merge_radius // 2

    hits = []
    for clip_index, clip in enumerate(clips):
        pipeline = create_replay_pipeline(model, clip, SiteContext(), -headroom_logits)
        blocks = _read_extended_clip(clip, model.manifest.front_end.warm_up_s)
        alarm_channel = read_clip(clip.path).alarm_channel
        offset_s = clip_index * _CLIP_INTERVAL_S

        for hit in compute_hits(pipeline, blocks):
            line_channel = clip.to_line_channel(hit.channel)
            if alarm_channel is None or abs(line_channel - alarm_channel) <= radius_channels:
                line_hit = Hit(
                    start_s=hit.start_s + offset_s,
                    end_s=hit.end_s + offset_s,
                    onset_s=hit.onset_s + offset_s,
                    channel=line_channel,
                    label=hit.label,
                    logit=hit.logit + headroom_logits,
                )
                hits.append(line_hit)

    def format_time(time_s: float) -> str:
        return f"in {clips[int(time_s // _CLIP_INTERVAL_S)].path.name}"

    return Survey(
        model=model,
        line_info=line_info,
        site_context=SiteContext(),
        hits=hits,
        duration_s=sum(clip.sample_count / clip.rate_hz for clip in clips),
        format_time=format_time,
    )


def _read_extended_clip(clip: Recording, warm_up_s: float) -> list[np.ndarray]:
    """Return the samples of `clip`, followed by repeats of the part after its warm-up.

    A clip ends soon after its alarm starts, but the source may continue. The repeats simulate that.
    """
    samples = clip.read_samples()
    warm_up_samples = min(round(warm_up_s * clip.rate_hz), len(samples) // 2)
    event_samples = samples[warm_up_samples:]

    # Each repeat is offset to start at the preceding sample's value, which avoids a discontinuity.
    offset_per_repeat = samples[-1] - event_samples[0].astype(float)
    repeats = [event_samples + offset_per_repeat * index for index in range(1, REPLAY_COUNT)]
    return [samples, *repeats]


def build_history_survey(
    model: Model,
    state_directory: Path,
    span_s: UnixTimeRange,
    site_context: SiteContext,
    excluded_spans: Sequence[UnixTimeRange],
) -> Survey:
    """Collect hits from the logits that the daemon stored in its history.

    If the line's channel count changed, only the history since the last change is used.

    Args:
        model: The model whose network produced the logits. Those of other networks are ignored.
        state_directory: The directory that contains the history.
        span_s: The period to read.
        site_context: The site, whose most sensitive zone determines the lowest logit of a hit.
        excluded_spans: Periods to omit. A block is omitted if its start or end is in one of them.

    Raises:
        DataError: The period has no usable history, or more than `MAX_HITS` hits.
    """
    threshold_logits = [as_logit(threshold) for threshold in model.manifest.thresholds.values()]
    min_logits = np.array(threshold_logits) + compute_min_shift_logits(site_context.site)

    line_info = None
    hits: list[Hit] = []
    duration_s = 0.0
    for block in read_blocks(state_directory, *span_s):
        layout = block.layout
        network_planes = _find_network_planes(layout, model.network_id)
        if network_planes is None:
            continue

        if line_info is None or line_info.channel_count != layout.channels:
            line_info = RecordingInfo(
                path=state_directory,
                rate_hz=model.manifest.front_end.rate_hz,
                channel_count=layout.channels,
                sample_count=0,
                spacing_m=layout.spacing_m,
            )
            hits = []
            duration_s = 0.0
        if _is_in_spans(block.start_s, excluded_spans) or _is_in_spans(block.end_s, excluded_spans):
            continue

        # Plane 0 holds the levels, in which code 0 means that a cell had no valid data.
        max_codes = block.decode_maxima()
        monitored_fraction = float((max_codes[0] > 0).mean())
        duration_s += (block.end_s - block.start_s) * monitored_fraction

        # The rows are decompressed only if the block's maxima show that it has a hit.
        first_plane, labels = network_planes
        planes = slice(first_plane, first_plane + len(min_logits))
        if (LOGIT_QUANTISER.decode(max_codes[planes]) >= min_logits[:, None]).any():
            hits += _iter_block_hits(block, planes, min_logits, labels)
        if len(hits) > MAX_HITS:
            raise DataError(
                f"the history has more than {MAX_HITS:,} hits in the selected period; select a "
                "shorter period with --since and --until"
            )

    if line_info is None or not duration_s:
        raise DataError(
            f"{state_directory}: contains no threat-free history of {model.model_id} in the "
            "selected period. Specify the model that was running, or pass --background"
        )

    hits.sort(key=lambda hit: hit.end_s)
    return Survey(
        model=model,
        line_info=line_info,
        site_context=site_context,
        hits=hits,
        duration_s=duration_s,
        format_time=lambda unix_s: f"at {format_utc_time(unix_s)}",
        has_confirmed_hits=True,
    )


def _find_network_planes(
    layout: HistoryLayout, network_id: str
) -> tuple[int, Sequence[str]] | None:
    """Return the index of a network's first plane and its labels, or None if it has no planes."""
    first_plane = 1
    for descriptor in layout.models:
        if descriptor.network_id == network_id:
            return first_plane, descriptor.labels
        first_plane += len(descriptor.labels)
    return None


def _iter_block_hits(
    block: HistoryBlock, planes: slice, min_logits: np.ndarray, labels: Sequence[str]
) -> Iterator[Hit]:
    """Yield a hit for each logit in `planes` that is armed and at least its label's minimum."""
    layout = block.layout
    # The extra element is selected by zone index -1, so a cell outside all zones is always armed.
    is_zone_armed = np.array([zone not in block.disarmed_zones for zone in layout.zones] + [True])
    # The shape is (row, label, cell).
    logits = LOGIT_QUANTISER.decode(block.decode_rows()[:, planes])
    is_hit = (logits >= min_logits[:, None]) & is_zone_armed[layout.zone_indices]

    for row_index, label_index, cell_index in np.argwhere(is_hit).tolist():
        start_s = block.start_s + row_index * layout.row_s
        yield Hit(
            start_s=start_s,
            end_s=start_s + layout.row_s,
            onset_s=start_s,
            channel=int(layout.middle_channels[cell_index]),
            label=labels[label_index],
            logit=float(logits[row_index, label_index, cell_index]),
        )
