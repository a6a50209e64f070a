"""Implements the daemon's detection thread, which gives each stream its own `StreamProcessor`.

It also handles the feed's faults and counters, and the timeouts that apply when no samples arrive.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from edge import loop
from edge.alarms.arming import ArmingState
from edge.core.errors import DasedgeError
from edge.core.faults import Fault
from edge.core.records import FeedCounts
from edge.core.stream import FileCursor, Gap, SampleBlock, Source, StreamStart
from edge.feeds.intake import IntakeItem
from edge.pipeline.pipeline import PipelineStep
from edge.service.commissioner import Commissioner
from edge.service.file_position import FilePosition
from edge.service.stream_processor import StreamProcessor, StreamServices
from edge.site.loading import LoadedSite
from edge.storage.journal import Journal

# Stream time does not advance without samples, so open alarms are ended after this timeout.
ALARM_IDLE_TIMEOUT_S = 30.0
# Buffered history rows are saved after this long without samples.
HISTORY_IDLE_TIMEOUT_S = 2.0
# This is the shortest gap that no front end fills in. It prevents the offset between two spliced
# streams from being detected as an impact.
SPLICE_GAP_SAMPLES = 2
# A restart within this time of the previous restart is treated as part of a restart loop.
RESTART_LOOP_WINDOW_S = 600.0


class FeedRunner:
    """Processes the successive streams of one feed.

    One thread calls the methods. Another may read the attributes, and replace `arming`.

    Args:
        site: The initial site.
        services: The parts of the daemon that each stream's processor uses.
        journal: The source of `commission` commands, and the store of a directory feed's position.

    Attributes:
        stream_processor: The current stream's processor, or None if no stream is being processed.
        arming: The current arming state.
        latest_sample_s: The Unix time at which the latest analysed block ends, if there is one.
        heartbeat_at_s: The monotonic time at which the intake's counters last arrived. They are
            queued behind the samples, so their arrival shows that both processes make progress.
    """

    def __init__(self, site: LoadedSite, services: StreamServices, journal: Journal) -> None:
        self.site = site
        self._services = services
        self._reporter = services.reporter
        self._clocks = services.clocks
        self._commissioner = Commissioner(
            journal.commands, services.health, services.floor_store, self._reporter, self._clocks
        )
        self.stream_processor: StreamProcessor | None = None
        self.arming = ArmingState()
        self.latest_sample_s: float | None = None
        self._file_position = FilePosition(journal)
        self.heartbeat_at_s = self._clocks.get_monotonic_time_s()
        self._previous_stream_end_s = 0.0
        # Infinity disables the idle timeouts until the next samples arrive.
        self._last_sample_at_s = math.inf

    @property
    def time_s(self) -> float:
        """The stream time of the next sample, which continues from one stream to the next."""
        processor = self.stream_processor
        return processor.detectors.time_s if processor else self._previous_stream_end_s

    def apply_site(self, site: LoadedSite) -> None:
        """Use `site` for the current stream and for later ones.

        Raises:
            DasedgeError: `site` is incompatible with the current stream. Nothing is changed.
        """
        if self.stream_processor:
            self.stream_processor.apply_site(site)
        self.site = site

    def run(self, feed: Iterable[IntakeItem]) -> Iterator[None]:
        """Process `feed`, and yield between blocks so that the caller can call `apply_site`."""
        spliced_feed = splice_restarts(feed, self._clocks.get_monotonic_time_s)
        for source, items in loop.split_streams(spliced_feed):
            processed_items = self._process_stream(source, items) if source else items
            for item in processed_items:
                self._handle_item(item)
                if processor := self.stream_processor:
                    processor.set_arming(self._select_arming())
                cursor = self._file_position.cursor
                self._commissioner.poll_commands(is_streaming=processor is not None, cursor=cursor)
                yield
        self._file_position.save_cursor(now_s=math.inf)

    def _select_arming(self) -> ArmingState:
        return self._file_position.select_arming(self.site.settings, self.arming)

    def _process_stream(self, source: Source, items: Iterator[IntakeItem]) -> Iterator[object]:
        """Run `items` through a new processor.

        If the stream is incompatible with the site, its items are yielded unprocessed, and the
        processor's construction is retried after each reload.
        """
        attempted_site = None
        for item in items:
            if self.site is not attempted_site:
                attempted_site = self.site
                try:
                    processor = StreamProcessor(
                        attempted_site,
                        source,
                        start_s=self._previous_stream_end_s,
                        services=self._services,
                    )
                except DasedgeError as error:
                    self._reporter.set_faults(site_mismatch=f"nothing is monitored: {error}")
                else:
                    self.stream_processor = processor
                    processor.set_arming(self._select_arming())
                    yield from processor.run(itertools.chain([item], items))
                    return
            yield item

    def _handle_item(self, item: object) -> None:
        """Apply a pipeline step, a fault, the counters or a cursor, and then the idle timeouts."""
        now_s = self._clocks.get_monotonic_time_s()
        if isinstance(item, PipelineStep):
            self._last_sample_at_s = now_s
            if isinstance(item.item, SampleBlock) and self.stream_processor:
                duration_s = len(item.item.samples) / self.stream_processor.source.rate_hz
                self.latest_sample_s = item.item.time_ns / 1e9 + duration_s
            elif item.item is None:
                # The stream has ended, so its processor must not receive a reload.
                self._previous_stream_end_s = self.time_s
                self.stream_processor = None
        elif isinstance(item, Fault):
            message = None if item.state == "clear" else item.message
            self._reporter.set_faults(**{item.kind: message})
        elif isinstance(item, FeedCounts):
            self._reporter.summary.feed_counts = item
            self.heartbeat_at_s = now_s
        elif isinstance(item, FileCursor):
            self._file_position.cursor = item
            self._services.health.coverage.set_allowance(item.allowance_s)
        self._file_position.save_cursor(now_s)

        idle_s = now_s - self._last_sample_at_s
        alarm_timeout_s = ALARM_IDLE_TIMEOUT_S + self._file_position.allowance_s
        if self.stream_processor and idle_s > HISTORY_IDLE_TIMEOUT_S:
            self.stream_processor.flush_history()
        if self.stream_processor and idle_s > alarm_timeout_s:
            self._last_sample_at_s = math.inf
            self.stream_processor.end_alarms()


def splice_restarts(
    feed: Iterable[IntakeItem], monotonic_clock: Callable[[], float]
) -> Iterator[IntakeItem]:
    """Yield the items of `feed`, replacing each `StreamStart` of a restart loop with a short gap.

    The network therefore keeps its streaming state while a sender restarts repeatedly. A restart
    is a new stream with the same shape as the previous one. `monotonic_clock` returns seconds.
    """
    source: Source | None = None
    restarted_at_s = -math.inf
    for item in feed:
        if not isinstance(item, StreamStart):
            yield item
            continue

        is_restart = source is not None and source.has_same_shape(item.source)
        is_restart_loop = is_restart and monotonic_clock() - restarted_at_s < RESTART_LOOP_WINDOW_S
        source = item.source
        restarted_at_s = monotonic_clock() if is_restart else -math.inf
        yield Gap(SPLICE_GAP_SAMPLES) if is_restart_loop else item
