"""Sends samples to a feed as a sensor would, optionally over a simulated unreliable link.

The `feed` and `demo` commands, the tests and the benchmarks use it in place of a real sensor.
"""

import random
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from edge.core.errors import FeedError
from edge.core.stream import Source
from edge.feeds.decoders import native
from edge.feeds.decoders.text import encode_lines
from edge.feeds.transports.addresses import create_socket
from edge.feeds.transports.datagram_writer import DatagramWriter
from edge.feeds.transports.serial_port import open_port
from edge.site.feed_url import FeedUrl

# This is the largest UDP payload that fits Ethernet's 1,500-byte MTU over IPv4.
ETHERNET_DATAGRAM_BYTES = 1472
SEND_INTERVAL_S = 0.01
# A reordered packet is delayed by at most this many packets.
MAX_REORDER_PACKETS = 4


@dataclass(frozen=True)
class LinkImpairment:
    """The fractions of packets that a simulated link loses, reorders and corrupts."""

    loss_fraction: float = 0.0
    reorder_fraction: float = 0.0
    corruption_fraction: float = 0.0
    seed: int = 0


@dataclass
class SendTotals:
    """The running totals of `send_blocks`."""

    sample_count: int = 0
    """The number of time steps, including those in packets that the simulated link lost."""
    packet_count: int = 0
    byte_count: int = 0


def send_blocks(
    blocks: Iterable[np.ndarray],
    rate_hz: float,
    url: FeedUrl,
    speed: float = 1.0,
    impairment: LinkImpairment | None = None,
    frame_bytes: int = ETHERNET_DATAGRAM_BYTES,
    encode_packets: Callable[[int, np.ndarray], list[bytes]] | None = None,
    should_offload: bool = True,
) -> Iterator[SendTotals]:
    """Send blocks of samples as one stream. Nothing is sent until the result is iterated.

    Args:
        blocks: Consecutive arrays of shape (time, channel).
        rate_hz: The sample rate.
        url: The feed's URL, as given to the daemon that receives it.
        speed: The sending speed, as a multiple of real time.
        impairment: The loss, reordering and corruption to simulate, if any.
        frame_bytes: The maximum size of a native frame.
        encode_packets: An encoder to use instead of the format that `url` selects. It takes the
            index of the first time step and samples of shape (time, channel).
        should_offload: Whether to use UDP segmentation offload. See `DatagramWriter`.

    Yields:
        The same `SendTotals` object, updated after each batch of about `SEND_INTERVAL_S`.

    Raises:
        FeedError: If the connection fails, or `url` is an OptoDAS feed.
    """
    link = _SimulatedLink(impairment or LinkImpairment())
    stream_id = random.getrandbits(16)
    samples_per_batch = max(1, round(SEND_INTERVAL_S * rate_hz * speed))
    totals = SendTotals()

    with _open_writer(url, should_offload) as write_packets:
        start_monotonic_s: float | None = None
        start_time_ns = 0
        for block in _convert_to_wire_dtype(blocks):
            source = Source(stream_id, block.shape[1], rate_hz)
            # Start timing after the first block is available, because it may be slow to generate.
            if start_monotonic_s is None:
                start_monotonic_s = time.monotonic()
                start_time_ns = time.time_ns()

            for offset in range(0, len(block), samples_per_batch):
                samples = block[offset : offset + samples_per_batch]
                if encode_packets is not None:
                    packets = encode_packets(totals.sample_count, samples)
                else:
                    packets = _encode_for_url(
                        url=url,
                        source=source,
                        start_index=totals.sample_count,
                        samples=samples,
                        frame_bytes=frame_bytes,
                        time_ns=start_time_ns + round(1e9 * totals.sample_count / rate_hz),
                    )
                packets = link.transform_packets(packets)
                totals.sample_count += len(samples)

                # Wait until a real sensor would have acquired the last time step of the batch.
                due_at_s = start_monotonic_s + totals.sample_count / rate_hz / speed
                time.sleep(max(0, due_at_s - time.monotonic()))

                write_packets(packets)
                totals.packet_count += len(packets)
                totals.byte_count += sum(map(len, packets))
                yield totals
        write_packets(link.delayed_packets)


def _encode_for_url(
    url: FeedUrl,
    source: Source,
    start_index: int,
    samples: np.ndarray,
    frame_bytes: int,
    time_ns: int,
) -> list[bytes]:
    """Encode `samples`, of shape (time, channel), in the format that `url` selects."""
    if url.options.format == "text":
        return encode_lines(start_index, samples, url.options.counter_bits)

    frames = native.encode_frames(
        source, start_index, samples, max_bytes=frame_bytes, time_ns=time_ns
    )
    if url.scheme == "udp":
        return frames
    return [native.append_crc(frame) for frame in frames]


def _convert_to_wire_dtype(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Convert each block to the narrowest native sample type that represents it exactly.

    If there is no such type, convert it to float32. The stream's first time step is subtracted
    before that conversion, so that a large offset does not consume the precision.
    """
    channel_offsets = None
    for block in blocks:
        exact_dtypes = [
            dtype for dtype in native.SAMPLE_TYPES.values() if np.can_cast(block.dtype, dtype)
        ]
        if exact_dtypes:
            yield block.astype(exact_dtypes[0], copy=False)
        else:
            if channel_offsets is None:
                channel_offsets = np.nan_to_num(block[0].astype(np.float64), posinf=0, neginf=0)
            yield (block - channel_offsets).astype("<f4")


class _SimulatedLink:
    """Applies a `LinkImpairment` to a sequence of packets."""

    def __init__(self, impairment: LinkImpairment) -> None:
        self._impairment = impairment
        self._rng = np.random.default_rng(impairment.seed)
        # Each entry is the value of `_packet_count` at which a packet is due, and the packet.
        self._delay_queue: list[tuple[int, bytes]] = []
        self._packet_count = 0

    @property
    def delayed_packets(self) -> list[bytes]:
        """The reordered packets that are not yet due."""
        return [packet for _, packet in self._delay_queue]

    def transform_packets(self, packets: list[bytes]) -> list[bytes]:
        """Return the packets that leave the link while `packets` enter it."""
        probabilities = (
            self._impairment.loss_fraction,
            self._impairment.reorder_fraction,
            self._impairment.corruption_fraction,
        )
        if not any(probabilities):
            return packets

        output_packets = []
        for packet in packets:
            self._packet_count += 1
            is_lost, is_delayed, is_corrupted = self._rng.random(3) < probabilities
            if is_corrupted:
                packet = self._corrupt_packet(packet)
            if is_delayed and not is_lost:
                delay_packets = int(self._rng.integers(1, MAX_REORDER_PACKETS + 1))
                self._delay_queue.append((self._packet_count + delay_packets, packet))
            elif not is_lost:
                output_packets.append(packet)

            remaining_entries = []
            for due_count, delayed_packet in self._delay_queue:
                if due_count <= self._packet_count:
                    output_packets.append(delayed_packet)
                else:
                    remaining_entries.append((due_count, delayed_packet))
            self._delay_queue = remaining_entries
        return output_packets

    def _corrupt_packet(self, packet: bytes) -> bytes:
        """Truncate `packet`, or change one of its bytes, with equal probability."""
        offset = int(self._rng.integers(len(packet)))
        if self._rng.random() < 0.5:
            return packet[:offset]
        corrupted_byte = packet[offset] ^ self._rng.integers(1, 256)
        return packet[:offset] + bytes([corrupted_byte]) + packet[offset + 1 :]


def _open_tcp_connection(url: FeedUrl) -> socket.socket:
    """Connect if the daemon listens on `url`. Otherwise, wait for the daemon to connect."""
    if url.options.listen:
        return socket.create_connection((url.address, url.port))
    with socket.create_server((url.address, url.port)) as listener:
        connection, _ = listener.accept()
        return connection


@contextmanager
def _open_writer(url: FeedUrl, should_offload: bool) -> Iterator[Callable[[list[bytes]], object]]:
    """Yield a function that sends packets to `url`, and convert any OSError to a FeedError."""
    try:
        if url.scheme == "udp":
            # The socket is not connected, so that sending continues while no daemon is listening,
            # as it does for a real sensor.
            udp_socket, address = create_socket(url, socket.SOCK_DGRAM)
            with udp_socket:
                udp_socket.setblocking(True)
                yield DatagramWriter(udp_socket, address, should_offload)
        elif url.scheme == "tcp":
            with _open_tcp_connection(url) as connection:
                yield lambda packets: connection.sendall(b"".join(packets))
        elif url.scheme != "serial":
            raise FeedError(
                f"cannot send to {url.text}; expected a udp://, tcp:// or serial:// URL"
            )
        else:
            with open_port(url) as port:
                yield lambda packets: port.write(b"".join(packets))
                port.flush()
    except OSError as error:
        raise FeedError(f"cannot send to {url.text}: {error.strerror or error}") from error
