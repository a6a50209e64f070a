"""Replays a recording through a model, with a site's channel map and with every zone armed.

Scoring and tracking are separate functions, so that callers can track the same hits with different
thresholds without running the network again.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from edge import Alarm, Detector, Model
from edge.core.records import Hit
from edge.model.manifest import Manifest
from edge.model.peaks import PeakAccumulator
from edge.pipeline.pipeline import Pipeline
from edge.pipeline.recording_pipeline import create_pipeline, create_tracker
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import Recording, RecordingInfo


def compute_hits(pipeline: Pipeline[Detector], blocks: Iterable[np.ndarray]) -> list[Hit]:
    """Run `pipeline` on `blocks`, (time, channel). The hits use the recording's channel indices."""
    return [hit for step in pipeline.run_blocks(blocks) for hit in step.hits]


def create_replay_pipeline(
    model: Model,
    info: RecordingInfo,
    site_context: SiteContext,
    threshold_shift_logits: float = 0.0,
    peaks: PeakAccumulator | None = None,
) -> Pipeline[Detector]:
    """Create a pipeline that only scores. The arguments are those of `create_pipeline`."""
    return create_pipeline(
        model,
        info,
        site_context,
        should_track=False,
        should_check_health=False,
        threshold_shift_logits=threshold_shift_logits,
        peaks=peaks,
    )


def track_hits(
    hits: list[Hit], manifest: Manifest, info: RecordingInfo, site_context: SiteContext
) -> list[Alarm]:
    """Merge `hits` from the recording `info` into alarms, with the thresholds of `manifest`.

    Returns:
        Every report of each alarm, including its end, on the channels of the site's line.
    """
    # The tracker arms every zone if the recording has no start time.
    untimed_info = replace(info, start_ns=None)
    tracker = create_tracker(manifest, untimed_info, site_context)
    return tracker.add(hits) + tracker.expire_alarms(math.inf)


def replay_recording(model: Model, recording: Recording, site_context: SiteContext) -> list[Alarm]:
    """Return every report of the alarms that `model` raises on `recording`."""
    pipeline = create_replay_pipeline(model, recording, site_context)
    hits = compute_hits(pipeline, recording.iter_blocks())
    return track_hits(hits, model.manifest, recording, site_context)
