"""`edge-daemon demo`: runs the daemon on a simulated scene, so that it needs no sensor or data."""

import importlib.util
import itertools
import tempfile
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

from edge.commands import common
from edge.core.records import Alarm, Record
from edge.feeds.sender import send_blocks
from edge.model.bundle import read_bundle
from edge.model.loading import find_bundle
from edge.outputs.terminal import format_record, print_record
from edge.service.daemon import Daemon
from edge.simulate.demo_site import build_pipeline_scene, create_demo_site, has_pipeline_demo
from edge.simulate.scene import Event, Scene
from edge.simulate.scenes import build_scene_for_tracking
from edge.site.feed_url import parse_feed_url
from edge.testing.repetition import iter_dithered_blocks

EVENT_COLUMN_WIDTH = 44


@click.command(cls=common.Command)
@common.make_model_option("perimeter")
@click.option(
    "--seed", type=click.IntRange(0), default=0, help="The random seed that generates the scene."
)
@click.option(
    "--speed",
    type=common.FiniteFloatRange(0.1, 100),
    default=1.0,
    help="The playback speed, as a multiple of real time.",
)
@click.option(
    "--loop",
    "should_loop",
    is_flag=True,
    help="Repeat the scene until Ctrl-C, so that the console stays open.",
)
@click.option(
    "--console",
    "console_port",
    type=click.IntRange(0, 65_535),
    help="The port of the operator's console. Default: any free port.",
)
@common.json_option
def demo(
    model: str, seed: int, speed: float, should_loop: bool, console_port: int | None, as_json: bool
) -> None:
    """Run the daemon on a simulated scene.

    The scene is sent over loopback UDP, and the alarms are compared with the ground truth.
    """
    manifest = read_bundle(find_bundle(model)).manifest
    if has_pipeline_demo(manifest):
        scene = build_pipeline_scene(seed)
    else:
        scene = build_scene_for_tracking(manifest.tracking, seed)
    # All blocks are generated in advance, so that the simulation cannot delay the feed.
    blocks = list(scene.blocks())
    if console_port is None and importlib.util.find_spec("aiohttp"):
        console_port = 0

    with tempfile.TemporaryDirectory(prefix="dasedge-") as directory_name:
        state_directory = Path(directory_name)
        site = create_demo_site(state_directory, model, scene, console_port)
        daemon = Daemon(site, state_directory)
        (loaded_model,) = daemon.site.models.values()
        common.warn_if_simulated(loaded_model)
        click.echo(
            f"A simulated scene of {len(scene.truth)} events on {scene.channel_count:,} channels",
            err=as_json,
        )

        alarms_by_id: dict[int, Alarm] = {}
        stop_event = threading.Event()
        common.install_stop_handlers(stop_event.set)
        with ThreadPoolExecutor(max_workers=1) as executor:
            sender_future = executor.submit(
                _send_scene,
                daemon=daemon,
                blocks=iter_dithered_blocks(itertools.cycle(blocks)) if should_loop else blocks,
                rate_hz=scene.rate_hz,
                speed=speed,
                stop_event=stop_event,
            )
            try:
                for record in daemon.run():
                    # The ground truth applies only to the first pass, so a loop does not show it.
                    if record["type"] == "alarm" and not should_loop:
                        alarm = _parse_alarm(record)
                        alarms_by_id[alarm.id] = alarm
                        if alarm.state == "start" and not as_json:
                            truth = _describe_truth(alarm, scene)
                            click.echo(f"{format_record(record)}  <- {truth}")
                            continue
                    print_record(record, as_json)
            finally:
                stop_event.set()
    if should_loop:
        return

    # With --json, standard output is reserved for records, so the table goes to standard error.
    click.echo(f"\n{'Ground truth':<{EVENT_COLUMN_WIDTH}}Result", err=as_json)
    for event in scene.truth:
        if event.start_s < sender_future.result():
            event_alarms = [
                alarm for alarm in alarms_by_id.values() if _find_cause(alarm, scene) == event
            ]
            outcome = _describe_outcome(event, event_alarms, daemon.site.labels)
            click.echo(f"{_describe_event(event):<{EVENT_COLUMN_WIDTH}}{outcome}", err=as_json)
    if console_port is not None:
        click.echo("\nTo keep the console open, add --loop (with make, ARGS=--loop)", err=as_json)


def _send_scene(
    daemon: Daemon,
    blocks: Iterable[np.ndarray],
    rate_hz: float,
    speed: float,
    stop_event: threading.Event,
) -> float:
    """Send `blocks` until they end or `stop_event` is set, and then stop `daemon`.

    Returns:
        The duration of the samples that were sent, in seconds.
    """
    sent_duration_s = 0.0
    try:
        for totals in send_blocks(blocks, rate_hz, parse_feed_url(daemon.feed_url), speed):
            sent_duration_s = totals.sample_count / rate_hz
            if stop_event.is_set():
                break
    finally:
        daemon.stop()
    return sent_duration_s


def _parse_alarm(record: Record) -> Alarm:
    return Alarm(**{name: record[name] for name in Alarm.__dataclass_fields__})


def _describe_truth(alarm: Alarm, scene: Scene) -> str:
    event = _find_cause(alarm, scene)
    return f"truth: {_describe_event(event) if event else 'no event'}"


def _find_cause(alarm: Alarm, scene: Scene) -> Event | None:
    """Return the nearest event that matches the position and time of `alarm`, if there is one."""
    matching_events = (event for event in scene.truth if event.matches_alarm(alarm))
    return min(
        matching_events,
        key=lambda event: (event.label != alarm.label, abs(event.channel - alarm.channel)),
        default=None,
    )


def _describe_event(event: Event) -> str:
    return f"{event.kind or event.label} on channel {event.channel} at {event.start_s:.2f} s"


def _describe_outcome(event: Event, alarms: list[Alarm], threat_labels: Collection[str]) -> str:
    """Classify the `alarms` that `event` caused, for a model that detects `threat_labels`."""
    alarm_ids = ", ".join(f"#{alarm.id}" for alarm in alarms)
    if event.label not in threat_labels:
        return f"FALSE ALARM {alarm_ids}" if alarms else "no alarm, as expected"
    is_detected = any(alarm.label == event.label for alarm in alarms)
    return f"found: alarm {alarm_ids}" if is_detected else "MISSED"
