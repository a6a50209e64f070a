"""The benchmark rules for a user's model, which is any bundle other than a shipped one.

This project's targets, peer implementations and simulated scenes were designed for the shipped
models. A user's model is therefore compared only with its own network on other runtimes, and a part
whose workload does not match the model is skipped.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from bench.events.quality import SIMULATED_CLIP_SHAPE
from bench.harness.network_runners import compare_latencies, make_float_runner, make_network_runner
from bench.harness.rows import Row
from bench.harness.timed_models import TimedModel
from bench.health import scenario, soak
from bench.perimeter import channel_pooling, quality
from calibration.data.layouts import BJTU_RATE_HZ
from edge import DasedgeError
from edge.core.errors import StreamError, require_extra
from edge.core.text import escape_unprintable
from edge.front_ends.streaming import MACHINERY
from edge.model.manifest import Manifest
from edge.simulate import tunnel
from edge.simulate.events import THREAT_GENERATORS
from edge.testing import line_workload


class Requirement(NamedTuple):
    """The properties of a part's workload that a model must support."""

    rate_hz: float | None = None
    """The lowest sample rate of the workload, or None if it depends on the model or the data."""
    labels: tuple[str, ...] = ()
    """The labels that the part scores. If there are any, the model needs at least one of them."""


_DIGGING = ("digging",)
_BLOWS = (tunnel.THREAT_LABEL,)
# A part in this process raises StreamError for an unsupported rate, so `rate_hz` is necessary only
# for a part that starts a daemon, or that would fail late.
LINE_REQUIREMENTS = {
    **dict.fromkeys(("street", "scenes", "railway", "nuisances"), Requirement(labels=_DIGGING)),
    **dict.fromkeys(
        ("scan", "history", "directory", "archive"), Requirement(line_workload.RATE_HZ)
    ),
    **dict.fromkeys(("live", "field"), Requirement(line_workload.RATE_HZ, _DIGGING)),
    "quality": Requirement(labels=(*_DIGGING, MACHINERY, "walking")),
    "quiet": Requirement(quality.QUIET_RATE_HZ),
    "choice": Requirement(channel_pooling.RATE_HZ, _DIGGING),
    "drills": Requirement(scenario.LINE_RATE_HZ, _DIGGING),
    "soak": Requirement(soak.LINE.rate_hz),
}
EVENT_REQUIREMENTS = {"quality": Requirement(BJTU_RATE_HZ, tuple(THREAT_GENERATORS))}
POINT_SENSOR_REQUIREMENTS = {
    "machines": Requirement(labels=(MACHINERY,)),
    **dict.fromkeys(("drills", "console"), Requirement(tunnel.RATE_HZ, _BLOWS)),
}
CLIP_PARTS = ("machines", "quality", "speed", "live", "field", "soak")
"""The point-sensor parts that use the clips of `--data`, or else simulated clips."""
TRAINING_REASON = "training uses this project's recipes, and does not measure the given bundle"
REASON_BY_PROJECT_PART = {
    "claims": "the papers' results apply only to the papers' recipes",
    **dict.fromkeys(("rotation", "learning", "ablations"), TRAINING_REASON),
}

log = logging.getLogger(__name__)


def log_skip(subject: str, reason: object) -> None:
    """Log a one-line warning that the measurement `subject` was skipped because of `reason`."""
    log.warning("%s", escape_unprintable(f"Skipped {subject}: {reason}"))


def find_skip_reason(part_name: str, manifest: Manifest, *, has_data: bool) -> str | None:
    """Return why the workload of `part_name` does not match `manifest`, or None if it does.

    `part_name` must be a part of that kind of model. `has_data` is whether `--data` was given.
    """
    front_end = manifest.front_end
    if manifest.tracking.exclusive:
        requirements = EVENT_REQUIREMENTS
        clip_s = SIMULATED_CLIP_SHAPE[0] / BJTU_RATE_HZ
        if part_name == "quality" and not has_data and front_end.min_duration_s > clip_s:
            return (
                f"the simulated clips last {clip_s:g} s, and the model needs "
                f"{front_end.min_duration_s:g} s; pass --data"
            )
    elif manifest.tracking.is_line:
        requirements = LINE_REQUIREMENTS
    else:
        requirements = POINT_SENSOR_REQUIREMENTS
        has_simulated_format = (
            front_end.rate_hz == tunnel.RATE_HZ and tunnel.THREAT_LABEL in manifest.labels
        )
        if part_name in CLIP_PARTS and not has_data and not has_simulated_format:
            return (
                f"the simulated clips have the label {tunnel.THREAT_LABEL} at {tunnel.RATE_HZ:g} "
                f"Hz, and the model has {', '.join(manifest.labels)} at {front_end.rate_hz:g} Hz; "
                "pass --data"
            )

    rate_hz, labels = requirements.get(part_name, Requirement())
    if labels and set(labels).isdisjoint(manifest.labels):
        return (
            f"the workload has events labelled {', '.join(labels)}, and the model's labels are "
            f"{', '.join(manifest.labels)}"
        )
    if rate_hz:
        try:
            front_end.validate_rate_hz(rate_hz)
        except StreamError as error:
            return describe_stream_error(error)
    return None


def describe_stream_error(error: StreamError) -> str:
    """Return the reason for skipping a part whose stream the model rejected with `error`."""
    return f"the model cannot process the workload: {error}"


def compare_runtimes(timed_model: TimedModel) -> Iterator[Row]:
    """Yield the time of the model's own network on each runtime, and the int8 graph's speed-ups.

    Every runtime receives the same features. A runtime whose graph is unavailable is skipped.
    """
    runners = {"dasedge, int8": make_network_runner(timed_model.model)}
    run_float_network = make_float_runner(timed_model)
    if run_float_network:
        runners["LiteRT, float32"] = run_float_network
    else:
        log_skip("LiteRT, float32", "the bundle has no float graph; export it again to add one")

    try:
        with require_extra("peers", "The comparison"):
            from bench.harness.onnx_model import load_onnx_model
        runners["ONNX Runtime, float32"] = make_network_runner(load_onnx_model(timed_model))
    except DasedgeError as error:
        log_skip("ONNX Runtime", error)

    int8_row, *peer_rows = compare_latencies("Network alone", runners, window_count=1)
    yield int8_row
    for row in peer_rows:
        yield row
        speed_up = row.value / int8_row.value
        yield Row("  speed-up of int8 over this runtime", speed_up, "x", row.data)
