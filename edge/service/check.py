"""Checks whether this board can run a site, for `edge-daemon check`.

No check reads the feed or connects to its sender, so they can run before the sender has started, or
beside a daemon.
"""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from edge.core.clock import Clocks, WallClock
from edge.core.cpu import count_usable_cores
from edge.core.errors import FeedError, StateError
from edge.core.files import DISK_RESERVE_BYTES, get_free_bytes
from edge.core.heap import configure_heap_retention
from edge.core.stream import SampleBlock, Source
from edge.directory_feed.server import validate_directory
from edge.feeds.reader import open_transport
from edge.feeds.transports.udp import create_receive_socket
from edge.outputs.interface import OutputContext, RemoteOutput, SiteView, Status
from edge.outputs.lgpio_import import preload_lgpio
from edge.service.core import DaemonCore
from edge.service.outputs import OutputSet, list_cursor_names, validate_outputs
from edge.service.stream_processor import StreamProcessor
from edge.site.feed_url import FeedUrl, resolve_feed_url
from edge.site.loading import LoadedSite, build_declared_source
from edge.site.route import Route
from edge.site.settings import EvidenceSettings, Site
from edge.storage.journal import Journal
from edge.storage.journal_client import JournalClient
from edge.storage.sample_buffer import plan_buffer
from edge.storage.state_directory import is_state_locked

SPEED_TEST_MAX_CHANNELS = 4096
# The speed test times at least this much stream, and runs for at least half as much CPU time.
SPEED_TEST_DURATION_S = 2.0
# The channel spacing that is assumed if only the feed's own metadata would give it.
ASSUMED_SPACING_M = 1.0
# Buffer sizes are estimated for int16 samples.
SAMPLE_BYTES = 2
# The socket buffer must hold the feed for this long, since the intake process can be delayed.
SOCKET_BUFFER_S = 0.15
# The remaining CPU time is reserved for reading the feed and for imperfect scaling across threads.
USABLE_CPU_FRACTION = 0.6
WARNING_CHECK_NAME = "warning"


class CheckResult(NamedTuple):
    """The result of one check. The field names are the keys of the JSON record."""

    what: str
    """The name of the check, or `WARNING_CHECK_NAME` for a warning."""
    ok: bool
    message: str


def check_site(loaded_site: LoadedSite, state_directory: Path) -> Iterator[CheckResult]:
    """Run each check that applies to `loaded_site` and `state_directory`, and yield its result.

    Raises:
        DasedgeError: The feed lacks its extra, an output lacks its extra, secret or certificate, or
            the declared feed is incompatible with the site.
    """
    settings = loaded_site.settings
    source = build_declared_source(loaded_site)
    feed_url = resolve_feed_url(settings.feed)
    if settings.feed.spacing_m is None and feed_url.has_spacing_metadata:
        source = source._replace(spacing_m=ASSUMED_SPACING_M)

    site_summary = f"{len(settings.zones):,} zone(s), {len(settings.sensors):,} sensor(s)"
    yield CheckResult("site", ok=True, message=site_summary)
    yield from _describe_models(loaded_site)
    for warning in loaded_site.warnings:
        yield _make_warning(warning)

    yield _check_outputs(loaded_site, state_directory)
    # A stream's own metadata can determine its positions, unless the site has marks.
    has_known_positions = not feed_url.has_position_metadata or (
        settings.feed.spacing_m and settings.line.marks
    )
    if settings.zones and settings.feed.channels and has_known_positions:
        yield _check_zones(loaded_site, source)
    if loaded_site.route and settings.feed.channels:
        yield _check_route(loaded_site, loaded_site.route, source)
    if settings.schedules or settings.suppressions:
        yield _check_clock(settings)
    yield _check_state_directory(state_directory)

    yield _check_feed(feed_url, state_directory)
    if feed_url.scheme == "udp":
        yield _check_socket_buffer(feed_url, source)

    yield _describe_evidence_buffer(loaded_site, source)
    yield _check_speed(loaded_site, source)


def _make_warning(message: str) -> CheckResult:
    return CheckResult(WARNING_CHECK_NAME, ok=True, message=message)


def _describe_models(loaded_site: LoadedSite) -> Iterator[CheckResult]:
    """Yield a result for each model. Loading the site has already run the self-tests."""
    for manifest, model_id in zip(loaded_site.manifests, loaded_site.model_ids, strict=True):
        provenance = manifest.trained_on
        training_data = "simulation only" if provenance.simulated else provenance.data
        message = f"{model_id} passes its self-test; trained on {training_data}"
        yield CheckResult("model", ok=True, message=message)


def _check_outputs(loaded_site: LoadedSite, state_directory: Path) -> CheckResult:
    """Open and probe each output, unless a running daemon holds its port, pins or topic."""
    settings = loaded_site.settings
    output_names = ", ".join(validate_outputs(settings))
    if not output_names:
        return CheckResult("outputs", ok=True, message="standard output only")
    if is_state_locked(state_directory):
        return _make_warning(f"{output_names} not tested, since the daemon is running")

    if settings.relay:
        preload_lgpio()
    site_view = SiteView(loaded_site, settings.feed.url, None)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(
            Journal(Path(temporary_directory), list_cursor_names(settings), wall_s=0)
        ) as journal,
    ):
        context = OutputContext(settings.name, journal, Status, lambda: site_view)
        with closing(OutputSet(settings, context)) as outputs:
            probe_errors = {
                name: output.probe_connection()
                for name, output in outputs.open_outputs.items()
                if isinstance(output, RemoteOutput)
            }
            error_messages = outputs.error_messages | probe_errors

    failures = [f"{name}: {message}" for name, message in error_messages.items() if message]
    return CheckResult("outputs", ok=not failures, message="; ".join(failures) or output_names)


def _check_zones(loaded_site: LoadedSite, source: Source) -> CheckResult:
    """Check that the channels of `source` cover every zone."""
    mismatch = loaded_site.build_channel_map(source).describe_out_of_range_entries()
    return CheckResult("zones", ok=not mismatch, message=mismatch or "the feed covers every zone")


def _check_route(loaded_site: LoadedSite, route: Route, source: Source) -> CheckResult:
    """Check that `route` has coordinates for the first and last channels of `source`."""
    end_positions_m = loaded_site.build_channel_map(source).positions_m[[0, -1]]
    is_covered = np.isnan(end_positions_m).any() or all(
        route.interpolate_coordinates(position_m) for position_m in end_positions_m.tolist()
    )
    extent = "covers the line" if is_covered else "is shorter than the line"
    message = f"{route.length_m:,.0f} m, which {extent}"
    return CheckResult("route", ok=bool(is_covered), message=message)


def _check_clock(settings: Site) -> CheckResult:
    wall_clock = WallClock(Clocks(), last_reading=None, trust_clock=settings.trust_clock)
    is_trusted = wall_clock.get_trusted_time_s() is not None
    message = "trusted" if is_trusted else "not trusted, so zones will stay armed"
    return CheckResult("clock", ok=is_trusted, message=message)


def _check_state_directory(state_directory: Path) -> CheckResult:
    """Check that `state_directory` can be written or created, and that its disk has free space."""
    candidate_paths = (state_directory, *state_directory.absolute().parents)
    existing_path = next(path for path in candidate_paths if path.exists())
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
        return CheckResult("state", ok=False, message=f"{state_directory} cannot be written")

    free_bytes = get_free_bytes(state_directory)
    message = f"{state_directory} has {free_bytes / 1e9:,.1f} GB free"
    return CheckResult("state", ok=free_bytes > DISK_RESERVE_BYTES, message=message)


def _check_feed(feed_url: FeedUrl, state_directory: Path) -> CheckResult:
    """Open and close the feed, or report its state in a running daemon, which holds it open."""
    if is_state_locked(state_directory):
        return _check_daemon_feed(state_directory)

    try:
        if feed_url.is_directory:
            validate_directory(Path(feed_url.address))
        else:
            open_transport(feed_url).close()
    except FeedError as error:
        return CheckResult("feed", ok=False, message=str(error))
    hint = (
        "info describes its files"
        if feed_url.is_directory
        else "sniff tests whether samples arrive"
    )
    message = f"{feed_url.text} can be opened; edge-daemon {hint}"
    return CheckResult("feed", ok=True, message=message)


def _check_daemon_feed(state_directory: Path) -> CheckResult:
    """Check that the daemon on `state_directory` does not have `feed_unavailable` open."""
    try:
        faults = JournalClient(state_directory).read_faults()
    except StateError as error:
        return _make_warning(f"the feed is not tested, since the daemon is running and {error}")

    latest_fault = {fault["kind"]: fault for fault in faults}.get("feed_unavailable")
    if latest_fault and latest_fault["state"] != "clear":
        message = f"the running daemon reports feed_unavailable: {latest_fault['message']}"
        return CheckResult("feed", ok=False, message=message)
    return CheckResult("feed", ok=True, message="the running daemon has opened its feed")


def _check_socket_buffer(feed_url: FeedUrl, source: Source) -> CheckResult:
    # The buffer's size is independent of the feed's host, whose name may not resolve.
    loopback_url = msgspec.structs.replace(feed_url, address="127.0.0.1")
    with create_receive_socket(loopback_url)[0] as test_socket:
        granted_bytes = test_socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    # The kernel counts about twice a datagram's size against the buffer.
    required_bytes = 2 * SOCKET_BUFFER_S * source.channel_count * source.rate_hz * SAMPLE_BYTES

    message = f"{granted_bytes / 1e6:.2f} MB granted, {required_bytes / 1e6:.2f} MB needed"
    if granted_bytes < required_bytes:
        message += "; install deploy/90-dasedge.conf to raise net.core.rmem_max"
    return CheckResult("socket buffer", ok=granted_bytes >= required_bytes, message=message)


def _describe_evidence_buffer(loaded_site: LoadedSite, source: Source) -> CheckResult:
    plan = plan_buffer(loaded_site, source, SAMPLE_BYTES)
    duration_s = plan.row_count * plan.decimation_factor / source.rate_hz
    stored_rate_hz = source.rate_hz / plan.decimation_factor
    channels = "every channel" if plan.channel_step == 1 else f"one channel in {plan.channel_step}"
    message = (
        f"{plan.size_bytes / 1e6:,.1f} MB of int16 hold {duration_s:.1f} s "
        f"at {stored_rate_hz:g} Hz, of {channels}"
    )
    return CheckResult("evidence", ok=True, message=message)


def _check_speed(loaded_site: LoadedSite, source: Source) -> CheckResult:
    """Check that the detection load of `source` fits in the usable cores.

    The load is proportional to the channel count, so at most `SPEED_TEST_MAX_CHANNELS` channels
    are timed, and the result is scaled.
    """
    configure_heap_retention()
    test_source = source._replace(channel_count=min(source.channel_count, SPEED_TEST_MAX_CHANNELS))
    load = _measure_load(loaded_site, test_source)
    load *= source.channel_count / test_source.channel_count
    core_count = count_usable_cores()
    is_fast_enough = load < USABLE_CPU_FRACTION * core_count

    outcome = "keeps up" if is_fast_enough else "does not keep up"
    channels = f"{source.channel_count:,} channel(s)"
    if not loaded_site.settings.feed.channels:
        channels += " (set feed.channels or --channels to the actual count)"
    message = (
        f"{outcome}: with the gate open, {channels} at {source.rate_hz:,g} Hz "
        f"use {load:.1%} of one core of {core_count}"
    )
    return CheckResult("speed", ok=is_fast_enough, message=message)


def _measure_load(loaded_site: LoadedSite, source: Source) -> float:
    """Return the CPU seconds needed per second of a stream of noise, with the gate open."""
    hop_s = min(manifest.front_end.hop_s for manifest in loaded_site.manifests)
    block_sample_count = max(1, round(min(hop_s / 6, 0.05) * source.rate_hz))
    noise_shape = (3, block_sample_count, source.channel_count)
    blocks = cycle(np.random.default_rng(0).integers(-50, 50, noise_shape, np.int16))

    settings_without_clips = msgspec.structs.replace(
        loaded_site.settings, evidence=EvidenceSettings(quota_mb=0)
    )
    site_without_clips = replace(loaded_site, settings=settings_without_clips)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        DaemonCore(
            site_without_clips, Path(temporary_directory), (), Clocks(), is_gate_enabled=False
        ) as core,
    ):
        processor = StreamProcessor(loaded_site, source, start_s=0.0, services=core.services)
        loop_steps = processor.run(SampleBlock(block, 0) for block in blocks)
        detectors = processor.detectors

        # Exclude the warm-up from the measurement: nothing is scored until a window is full.
        while detectors.time_s < 1.3 * detectors.window_s:
            next(loop_steps)

        stream_start_s = detectors.time_s
        cpu_start_s = time.process_time()
        while (
            time.process_time() - cpu_start_s < SPEED_TEST_DURATION_S / 2
            or detectors.time_s - stream_start_s < SPEED_TEST_DURATION_S
        ):
            next(loop_steps)
        return (time.process_time() - cpu_start_s) / (detectors.time_s - stream_start_s)
