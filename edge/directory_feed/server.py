"""Runs a directory feed in the intake process.

A thread reads the files, because opening one can take seconds and a network share can hang. The
main thread therefore still sends its heartbeat, and opens `silent_feed`. It takes the next block
only when the previous one has a slot, so the feed waits for the detector and never sheds samples.
"""

import os
import queue
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from edge.core.clock import Clocks
from edge.core.errors import FeedError, RecordingError
from edge.core.stream import FileCursor, Gap, SampleBlock, StreamStart
from edge.directory_feed.reader import POLL_INTERVAL_S, DirectoryReader, FeedEvent, RepeatedFile
from edge.feeds import handoff
from edge.feeds.frames import RejectedPackets
from edge.feeds.health import DEFAULT_FAULT_HOLD_S, FeedHealth
from edge.feeds.intake import ChildContext
from edge.feeds.reader import POLL_TIMEOUT_S

MAX_QUEUED_BLOCKS = 2
UNAVAILABLE_HOLD_S = 1.0


def validate_directory(path: Path) -> None:
    """Raise FeedError unless the directory at `path` can be listed."""
    try:
        os.scandir(path).close()
    except OSError as error:
        raise FeedError(f"cannot list {path}: {error.strerror}") from error


def serve_directory(context: ChildContext, state_directory: Path | None) -> None:
    """Send the samples of the feed's files to the parent, until it requests a stop.

    Files in `state_directory` are ignored.
    """
    if context.must_open:
        validate_directory(Path(context.url.address))
    # A reader's lock would make the recorder fail if it opened the file again to append to it.
    os.environ["HDF5_USE_FILE_LOCKING"] = "FALSE"
    context.pipe.send(context.url.text)

    reader = DirectoryReader(
        requirements=context.requirements,
        cursor=context.cursor,
        excluded_directory=state_directory,
        announce_file=partial(_announce_file, context),
        clocks=Clocks(),
    )
    batches = queue.Queue[list[FeedEvent]](MAX_QUEUED_BLOCKS)
    if context.cursor:
        batches.put([context.cursor])
    thread = threading.Thread(target=_run_reader, args=(reader, batches, context), daemon=True)
    thread.start()

    health = FeedHealth(time.monotonic(), is_paced=False)
    health.counts = context.initial_counts or health.counts
    pool = handoff.create_block_pool(context.memory)
    outbox = handoff.Outbox(context.pipe, context.memory, health, pool)
    dispatcher = _EventDispatcher(health, outbox)
    while not outbox.is_stop_requested:
        if not thread.is_alive():
            # The parent reports this, and replaces the process.
            raise FeedError("its reader failed")
        events: list[FeedEvent] = []
        if outbox.has_backlog:
            context.pipe.poll(POLL_TIMEOUT_S)
            health.record_arrival()
        else:
            with suppress(queue.Empty):
                events = batches.get(timeout=POLL_TIMEOUT_S)
        health.now_s = time.monotonic()
        outbox.read_replies()
        reader.requirements = outbox.requirements or reader.requirements
        for event in events:
            dispatcher.dispatch_event(event)
        outbox.send(health.poll_fault_changes())
    outbox.close(health.poll_fault_changes(is_final=True))


def _run_reader(
    reader: DirectoryReader, batches: queue.Queue[list[FeedEvent]], context: ChildContext
) -> None:
    while True:
        for events in reader.read_events():
            batches.put(events)
        handoff.write_current_input(context.memory, b"")
        if not reader.has_ready_files:
            time.sleep(POLL_INTERVAL_S)


def _announce_file(context: ChildContext, path: Path) -> None:
    """Tell the parent which file is being read, and refuse one that ended two earlier processes."""
    encoded_path = os.fsencode(path)
    if context.failed_inputs.count(encoded_path) > 1:
        raise RecordingError(f"{path}: the process that reads the feed failed twice on it")
    handoff.write_current_input(context.memory, encoded_path)


class _EventDispatcher:
    """Applies a reader's events to the feed's counts and faults, and queues its stream items."""

    def __init__(self, health: FeedHealth, outbox: handoff.Outbox) -> None:
        self._health = health
        self._outbox = outbox
        self._has_stream = False
        self._has_stream_samples = False

    def dispatch_event(self, event: FeedEvent) -> None:
        health = self._health
        if isinstance(event, RepeatedFile):
            health.counts.frames_late += 1
        elif isinstance(event, RejectedPackets):
            self._report_problem(event)
        elif isinstance(event, FileCursor):
            health.allowance_s = event.allowance_s
            self._outbox.put([event])
        else:
            health.record_arrival()
            health.record_delivery(event)
            self._queue_stream_item(event)

    def _queue_stream_item(self, item: StreamStart | SampleBlock | Gap) -> None:
        if isinstance(item, StreamStart):
            self._health.counts.restarts += self._has_stream
            self._has_stream = True
            self._has_stream_samples = False
        elif isinstance(item, SampleBlock):
            self._has_stream_samples = True
        elif not self._has_stream_samples:
            return  # A gap before the first sample is counted, but is not part of the stream.
        self._outbox.put([item])

    def _report_problem(self, report: RejectedPackets) -> None:
        health = self._health
        assert report.fault_kind is not None
        if report.fault_kind == "feed_unavailable":
            health.report_fault(report.fault_kind, report.reason, UNAVAILABLE_HOLD_S)
            return
        if report.packet_count:
            health.record_arrival()
            health.record_bad_packets(report.reason, report.packet_count)
        # The fault must stay open until the next file, and each report must name its own file.
        hold_s = DEFAULT_FAULT_HOLD_S + health.allowance_s
        health.report_fault(report.fault_kind, report.reason, hold_s, should_replace=True)
