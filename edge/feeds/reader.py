"""Connects a feed's transport, decoder, timestamper and sequencer into one reader.

The intake process and `edge-daemon sniff` both use it, so they interpret a feed in the same way.
"""

import select
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from edge.core.clock import Clocks
from edge.core.errors import FeedError
from edge.core.stream import Source, StreamItem
from edge.feeds.block_pool import BlockPool
from edge.feeds.decoders.bursts import merge_trailing_fragments
from edge.feeds.decoders.layout import LayoutDecoder
from edge.feeds.decoders.native import NativeDecoder
from edge.feeds.decoders.text import TextDecoder
from edge.feeds.frames import BlockAllocator, Decoder, Frame
from edge.feeds.health import FeedHealth
from edge.feeds.sequencer import Sequencer
from edge.feeds.timestamps import Timestamper
from edge.feeds.transports.interface import Transport
from edge.feeds.transports.reopening import ReopeningTransport
from edge.feeds.transports.resolver import Resolver
from edge.feeds.transports.serial_port import SerialTransport
from edge.feeds.transports.tcp import TcpTransport
from edge.feeds.transports.udp import UdpTransport
from edge.feeds.transports.zeromq import OptoDasTransport
from edge.site.feed_url import FeedUrl

POLL_TIMEOUT_S = 0.1
DROP_CHECK_INTERVAL_S = 0.25
# Name lookups delay the daemon's start by at most this long, and then continue in the background.
STARTUP_LOOKUP_TIMEOUT_S = 1.0


def open_transport(
    url: FeedUrl, must_open: bool = True, pool: BlockPool | None = None
) -> Transport:
    """Open the transport that `url` selects, with the decoder for the feed's format.

    Args:
        url: The feed's URL and settings.
        must_open: Whether an unavailable device, address or host name is an error. If not, the
            transport's reads raise FeedError, and retry, until it is available.
        pool: The shared memory into which large blocks are received or decoded.

    Raises:
        DasedgeError: If the feed's extra is missing, or if `must_open` is set and the feed cannot
            be opened.
    """
    if url.is_directory:
        raise FeedError(f"{url.text} has no packets; run edge-daemon info on the directory instead")
    resolver = Resolver() if must_open else Resolver(STARTUP_LOOKUP_TIMEOUT_S)
    decoder = _create_decoder(url, pool.allocate_block if pool else np.empty)
    transport_factories: dict[str, Callable[[], Transport]] = {
        "udp": lambda: UdpTransport(url, decoder, resolver, pool),
        "tcp": lambda: TcpTransport(url, decoder, resolver),
        "serial": lambda: SerialTransport(url, decoder),
        "optodas": lambda: OptoDasTransport(url, resolver),
    }
    return ReopeningTransport(url.text, transport_factories[url.scheme], must_open)


def _create_decoder(url: FeedUrl, allocate_block: BlockAllocator) -> Decoder:
    settings = url.settings
    if settings.layout:
        return LayoutDecoder(
            settings.layout, settings.rate_hz, settings.channels, allocate_block, settings.spacing_m
        )
    if settings.rate_hz and url.options.format == "text":
        return TextDecoder(settings.rate_hz, url.options.counter_bits)
    return NativeDecoder(allocate_block)


class FeedReader:
    """Reads ordered, timestamped stream items from a transport.

    Args:
        transport: The open transport, which the caller must close.
        url: The feed's URL and settings.
        validate_source: A function that raises StreamError for a stream that must be rejected.
        clocks: The source of wall and monotonic time. The default is the system's clocks.

    Attributes:
        health: The feed's counts and faults.
        sequencer: The stage that orders the frames.
    """

    def __init__(
        self,
        transport: Transport,
        url: FeedUrl,
        validate_source: Callable[[Source], None],
        clocks: Clocks | None = None,
    ) -> None:
        self._clocks = clocks or Clocks()
        self.transport = transport
        self.health = FeedHealth(self._clocks.get_monotonic_time_s(), url.has_sample_counter)
        self.sequencer = Sequencer(self.health, validate_source)
        self._timestamper = Timestamper(
            self.health, should_use_board_clock=url.settings.clock == "board", clocks=self._clocks
        )
        self._next_drop_check_s = 0.0

    def wait(self, batch_interval_s: float, *extra_selectables: Any) -> None:
        """Wait until the next read is due. Return immediately if the transport has pending data.

        Args:
            batch_interval_s: The time to sleep first, so that packets accumulate into a burst. It
                is limited to the transport's `max_read_interval_s`.
            extra_selectables: After the sleep, the wait ends when the transport or one of these
                is readable, or after `POLL_TIMEOUT_S`.
        """
        if self.transport.has_pending_data:
            return
        time.sleep(min(batch_interval_s, self.transport.max_read_interval_s))
        selectables = [*self.transport.get_selectables(), *extra_selectables]
        select.select(selectables, [], [], POLL_TIMEOUT_S)

    def read(self, is_final: bool = False) -> list[StreamItem]:
        """Read one burst without blocking, and return the stream items that are ready.

        Set `is_final` on the last read, to flush the frames that are buffered for reordering.
        """
        health = self.health
        health.now_s = self._clocks.get_monotonic_time_s()

        try:
            decode_results = list(merge_trailing_fragments(self.transport.read(health.now_s)))
        except FeedError as error:
            decode_results = []
            health.report_unavailable(str(error))

        if is_final or health.now_s >= self._next_drop_check_s:
            self._next_drop_check_s = health.now_s + DROP_CHECK_INTERVAL_S
            health.record_kernel_drops(self.transport.kernel_drop_count)

        frames = [result for result in decode_results if isinstance(result, Frame)]
        self._timestamper.assign_timestamps(frames)
        return self.sequencer.push(decode_results, is_final)
