"""Reads a feed in a child process, so that neither detection nor an output can delay the reads.

The child process sends its counts twice a second, whether or not samples arrive. If it exits or
stops sending, the parent replaces it and opens the `intake_restarted` fault.
"""

import gc
import multiprocessing
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from msgspec.structs import replace

from edge.core.errors import DasedgeError, FeedError
from edge.core.faults import CLEAR_MESSAGE, Fault, FaultTracker
from edge.core.heap import configure_heap_retention
from edge.core.records import FeedCounts
from edge.core.stream import FileCursor, StreamItem
from edge.feeds import handoff
from edge.feeds.reader import POLL_TIMEOUT_S, FeedReader, open_transport
from edge.feeds.requirements import FeedRequirements
from edge.site.feed_url import FeedUrl, resolve_feed_url

# After a stop request, the child reads data that the transport has buffered for at most this long.
FINAL_DRAIN_TIMEOUT_S = 1.0
HEARTBEAT_TIMEOUT_S = 5.0
# A replacement child has this long to send its first message.
STARTUP_TIMEOUT_S = 20.0
RESTART_DELAY_S = 1.0
EXIT_TIMEOUT_S = 1.0
# `intake_restarted` stays open long enough for a system that polls once a minute to read it.
RESTART_FAULT_HOLD_S = 90.0
MAX_FAILED_INPUTS = 64
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

IntakeItem = StreamItem | FileCursor | Fault | FeedCounts | None
"""None means that the child process sent nothing for `POLL_TIMEOUT_S`."""


class ChildContext(NamedTuple):
    """The arguments of the child process."""

    url: FeedUrl
    must_open: bool
    requirements: FeedRequirements
    """The initial requirements, which the parent may replace through `pipe`."""
    initial_counts: FeedCounts | None
    """The counts of the child that this one replaces, if any."""
    cursor: FileCursor | None
    failed_inputs: tuple[bytes, ...]
    """The input that each of the latest earlier children was reading when it failed."""
    pipe: Connection
    memory: handoff.SharedBuffer


FeedServer = Callable[[ChildContext], None]
"""Reads a feed in the child process, and raises DasedgeError if it cannot open the feed.

It sends the feed's URL, then the indices of the filled slots, and finally None.
"""


class Intake:
    """An iterable over the items of a feed, which starts and supervises the child process.

    The feed is open when the constructor returns, if it is available.

    Args:
        requirements: The feed to open, and the conditions that its streams must meet.
        serve: The function that the child runs. It must be picklable.
        must_open: Whether an unavailable feed is an error. If not, the child opens the
            `feed_unavailable` fault, and retries.
        cursor: The position from which a directory feed resumes.

    Attributes:
        url: The URL of the feed. If the feed is open, port 0 is replaced by the assigned port.

    Raises:
        DasedgeError: If the feed's settings are invalid, its extra is missing, or `must_open` is
            set and it cannot be opened.
    """

    def __init__(
        self,
        requirements: FeedRequirements,
        serve: FeedServer,
        must_open: bool = False,
        cursor: FileCursor | None = None,
    ) -> None:
        self._serve = serve
        self._must_open = must_open
        self._feed_url = resolve_feed_url(requirements.feed)
        self._requirements = requirements
        self._is_stop_requested = False
        # A replacement child continues from the latest counts.
        self._latest_counts: FeedCounts | None = None
        self._latest_cursor = cursor
        self._failed_inputs = deque[bytes](maxlen=MAX_FAILED_INPUTS)
        self._child_fault_kinds: set[str] = set()
        self._restart_faults = FaultTracker()
        self._restart_cause = ""

        # Forking is fast, and shares numpy's pages with the child. Freeze the existing objects,
        # because the garbage collector would write to their pages and so cause them to be copied.
        gc.freeze()
        self._start_child(multiprocessing.get_context("fork"), handoff.allocate_shared_slots())

        url_or_error = self._pipe.recv()
        if isinstance(url_or_error, DasedgeError):
            self.close()
            raise url_or_error
        self.url: str = url_or_error
        # A replacement child must bind the port that was assigned to this one.
        self._feed_url = resolve_feed_url(replace(requirements.feed, url=self.url))

    def stop(self) -> None:
        """Request that iteration end after the buffered samples have been delivered.

        This is safe to call from a signal handler or from another thread.
        """
        self._is_stop_requested = True

    def set_requirements(self, requirements: FeedRequirements) -> None:
        """Send new `requirements` to the child. Call this only from the thread that iterates."""
        self._requirements = requirements
        # If the child has exited, its replacement starts with the new requirements.
        with suppress(OSError):
            self._pipe.send(requirements)

    def close(self, timeout_s: float = EXIT_TIMEOUT_S) -> None:
        """Close the pipe, and kill the child if it has not exited within `timeout_s`."""
        self._pipe.close()
        self._process.join(timeout_s)
        self._process.kill()
        self._process.join(EXIT_TIMEOUT_S)

    def __iter__(self) -> Iterator[IntakeItem]:
        """Yield the feed's items until `stop` is called, and replace the child if it fails."""
        has_restarted = False
        while True:
            initial_timeout_s = STARTUP_TIMEOUT_S if has_restarted else HEARTBEAT_TIMEOUT_S
            try:
                yield from self._receive_items(initial_timeout_s)
                return
            except (EOFError, OSError):
                failure = "exited"
            except DasedgeError as error:
                failure = str(error)

            self.close(timeout_s=0)
            self._failed_inputs.append(handoff.read_current_input(self._memory))
            self._restart_cause = f"the process that reads the feed {failure}"
            yield from self._report_restart("is being replaced")
            if self._is_stop_requested:
                return

            # The replacement has no record of the faults that its predecessor opened.
            for kind in self._child_fault_kinds:
                yield Fault(kind, "clear", CLEAR_MESSAGE)
            self._child_fault_kinds.clear()

            if has_restarted:
                time.sleep(RESTART_DELAY_S)
            self._spawn_replacement()
            has_restarted = True

    def _spawn_replacement(self) -> None:
        # If this fails, the pipe stays closed, so the next receive fails and causes a retry.
        with suppress(OSError):
            # A fork would now copy the detector's buffers, and the locks that its threads hold.
            context = multiprocessing.get_context("spawn")
            memory = context.RawArray("B", handoff.SHARED_BYTES)
            self._start_child(context, memory)

    def _start_child(self, context: Any, memory: handoff.SharedBuffer) -> None:
        """Start a child with the multiprocessing `context`, and share `memory` with it."""
        parent_pipe, child_pipe = context.Pipe()
        child_context = ChildContext(
            url=self._feed_url,
            must_open=self._must_open,
            requirements=self._requirements,
            initial_counts=self._latest_counts,
            cursor=self._latest_cursor,
            failed_inputs=tuple(self._failed_inputs),
            pipe=child_pipe,
            memory=memory,
        )
        arguments = (self._serve, child_context, parent_pipe)
        process = context.Process(target=_run_child, args=arguments, name="dasedge-intake")
        process.start()
        child_pipe.close()

        self._pipe = parent_pipe
        self._process = process
        self._memory = memory

    def _receive_items(self, initial_timeout_s: float) -> Iterator[IntakeItem]:
        """Yield the items of the current child until it finishes.

        Raises:
            FeedError: If the child cannot open the feed, or sends nothing for `initial_timeout_s`
                at first or for `HEARTBEAT_TIMEOUT_S` later.
            EOFError, OSError: If the child has exited.
        """
        timeout_s = initial_timeout_s
        is_stop_sent = False
        # Sum the `select` timeouts, so that suspending the parent does not time out the child.
        idle_s = 0.0
        while idle_s < timeout_s:
            if self._is_stop_requested and not is_stop_sent:
                self._pipe.send(handoff.STOP_MESSAGE)
                is_stop_sent = True
                timeout_s = HEARTBEAT_TIMEOUT_S

            readable_pipes, _, _ = select.select([self._pipe], [], [], POLL_TIMEOUT_S)
            if not readable_pipes:
                idle_s += POLL_TIMEOUT_S
                yield None
                continue

            # A replacement child first sends its URL, which counts only as a heartbeat.
            match self._pipe.recv():
                case None:
                    return
                case DasedgeError() as error:
                    raise FeedError(f"failed ({error})")
                case list() as slot_index:
                    items = handoff.unpack_slot(slot_index, self._pipe, self._memory)
                    yield from map(self._track_item, items)
            idle_s = 0.0
            timeout_s = HEARTBEAT_TIMEOUT_S
            if self._restart_cause:
                yield from self._report_restart("has been replaced")
                self._restart_cause = ""
            yield from self._restart_faults.drain_changes(time.monotonic())
        raise FeedError("stopped responding")

    def _report_restart(self, progress: str) -> list[Fault]:
        """Open or update `intake_restarted`, and return the changes."""
        now_s = time.monotonic()
        message = f"{self._restart_cause}, and {progress}"
        self._restart_faults.report_transient(
            "intake_restarted", message, now_s, RESTART_FAULT_HOLD_S, should_replace=True
        )
        return self._restart_faults.drain_changes(now_s)

    def _track_item(self, item: IntakeItem) -> IntakeItem:
        """Record the child's counts, cursor and open faults for a restart, and return `item`."""
        if isinstance(item, FeedCounts):
            self._latest_counts = item
        elif isinstance(item, FileCursor):
            self._latest_cursor = item
        elif isinstance(item, Fault):
            if item.state == "clear":
                self._child_fault_kinds.discard(item.kind)
            else:
                self._child_fault_kinds.add(item.kind)
        return item


def _run_child(serve: FeedServer, context: ChildContext, parent_pipe: Connection) -> None:
    """Run the child process, which reads the feed until the parent requests a stop or exits.

    `parent_pipe` is the child's copy of the parent's end. It is closed here, so that the child's
    end reaches end-of-file when the parent exits.
    """
    # The parent requests a stop through the pipe. If it exits instead, the closed pipe raises an
    # exception that ends this process.
    for signal_number in (*STOP_SIGNALS, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    parent_pipe.close()
    configure_heap_retention()

    with suppress(EOFError, ConnectionError):
        try:
            serve(context)
        except DasedgeError as error:
            context.pipe.send(error)


def serve_packets(context: ChildContext) -> None:
    """The `FeedServer` for the feeds that have a transport."""
    pipe = context.pipe
    requirements = context.requirements
    pool = handoff.create_block_pool(context.memory)
    transport = open_transport(context.url, context.must_open, pool)
    pipe.send(transport.url)

    reader = FeedReader(transport, context.url, requirements.validate_source)
    health = reader.health
    health.counts = context.initial_counts or health.counts
    outbox = handoff.Outbox(pipe, context.memory, health, pool)

    while not outbox.is_stop_requested:
        reader.wait(requirements.batch_interval_s, pipe)
        outbox.read_replies()
        requirements = outbox.requirements or requirements
        reader.sequencer.validate_source = requirements.validate_source
        outbox.put(reader.read())
        outbox.send(health.poll_fault_changes())

    # Deliver the data that arrived before the stop request.
    deadline_s = time.monotonic() + FINAL_DRAIN_TIMEOUT_S
    outbox.put(reader.read())
    while transport.has_pending_data and health.now_s < deadline_s:
        outbox.put(reader.read())
    outbox.put(reader.read(is_final=True))
    outbox.close(health.poll_fault_changes(is_final=True))
