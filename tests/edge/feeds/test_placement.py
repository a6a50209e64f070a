"""Tests that receiving payloads into shared memory gives the same samples as copying them."""

import socket
import struct
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from edge.core.stream import Gap, SampleBlock, Source
from edge.feeds import block_pool, handoff
from edge.feeds.decoders import irregular_bursts
from edge.feeds.decoders.native import encode_frames
from edge.feeds.reader import FeedReader, open_transport
from edge.feeds.transports import datagram_reader, udp
from edge.site.feed_url import parse_feed_url, resolve_feed_url
from edge.site.site_file import read_site

RATE_HZ = 1000
PACKET_CHANNELS = 300
LAYOUT = {
    "sync": "5aa5",
    "header_bytes": 8,
    "trailer_bytes": 3,
    "sample_type": "int16",
    "counter": {"offset": 2, "bytes": 2},
    "fragment": {"offset": 4, "bytes": 4},
    "packet_channels": PACKET_CHANNELS,
}
# Each value is a channel count, a sample type, and whether the packets follow `LAYOUT`.
FORMATS = {
    "short last fragment": (2000, "i2", False),
    "equal fragments": (1432, "i2", False),
    "float32": (1000, "f4", False),
    "several time steps": (100, "i2", False),
    "layout": (1000, "i2", True),
}


@pytest.fixture(autouse=True)
def predict_every_burst(monkeypatch):
    monkeypatch.setattr(udp, "MIN_BLOCK_BYTES", 0)
    monkeypatch.setattr(udp, "PREDICTION_PAUSE_READS", 0)
    monkeypatch.setattr(datagram_reader, "ROW_COMPLETION_TIMEOUT_S", 0)


def encode_packets(samples, is_layout):
    if not is_layout:
        return encode_frames(Source(1, samples.shape[1], RATE_HZ), 0, samples, 1472)
    return [
        struct.pack("<HHI", 0xA55A, index, fragment)
        + row[first:][:PACKET_CHANNELS].tobytes()
        + b"end"
        for index, row in enumerate(samples)
        for fragment, first in enumerate(range(0, len(row), PACKET_CHANNELS))
    ]


def apply_packet_errors(packets, rng):
    """Lose, repeat, delay, truncate and extend a few of `packets`, and add foreign datagrams."""
    impaired_packets = []
    for packet in packets:
        replacements = [
            [],
            [packet, packet],
            [packet[:50]],
            [packet + b"x"],
            [b"", packet],
            [bytes(3000), packet],
        ]
        impaired_packets += replacements[rng.integers(6)] if rng.random() < 0.02 else [packet]
        if len(impaired_packets) > 5 and rng.random() < 0.01:
            impaired_packets.append(impaired_packets.pop(-5))
    return impaired_packets


def receive_bursts(bursts, channel_count, is_layout, pool):
    """Return the samples, with NaN for gaps, the counts, and the fraction that is in `pool`."""
    feed = {"url": "udp://127.0.0.1:0"}
    if is_layout:
        feed |= {"layout": LAYOUT, "rate_hz": RATE_HZ, "channels": channel_count}
    url = resolve_feed_url(read_site(None, feed=feed).feed)
    blocks = []
    pooled_row_count = 0
    with (
        closing(open_transport(url, pool=pool)) as transport,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        reader = FeedReader(transport, url, validate_source=lambda source: None)
        for burst in [*bursts, None]:
            for packet in burst or ():
                sender.sendto(packet, ("127.0.0.1", parse_feed_url(transport.url).port))
            for item in reader.read(is_final=burst is None):
                if isinstance(item, Gap):
                    blocks.append(np.full((item.sample_count, channel_count), np.nan))
                elif isinstance(item, SampleBlock):
                    blocks.append(item.samples.copy())
                    if pool and pool.find_offset(item.samples) is not None:
                        pooled_row_count += len(item.samples)
    samples = np.concatenate(blocks)
    return samples, reader.health.counts, pooled_row_count / len(samples)


def create_pool():
    return handoff.create_block_pool(handoff.allocate_shared_slots())


def split_into_bursts(packets, rng):
    boundaries = np.cumsum(rng.integers(30, 70, len(packets)))
    boundaries = [0, *boundaries[boundaries < len(packets)], len(packets)]
    return [packets[start:stop] for start, stop in pairwise(boundaries)]


@pytest.mark.parametrize("format_name", FORMATS)
def test_ordered_payloads_arrive_in_the_pool(format_name, monkeypatch):
    # The decoder cannot copy into the pool, so only the kernel can write to it.
    monkeypatch.setattr(block_pool, "MIN_BLOCK_BYTES", block_pool.CHUNK_BYTES + 1)
    # The history of a short line would otherwise hold more bursts than the pool has chunks.
    monkeypatch.setattr("edge.feeds.reassembly.HISTORY_S", 0.01)
    monkeypatch.setattr("edge.feeds.sequencer.TAKEOVER_DELAY_S", 0.01)
    channel_count, dtype, is_layout = FORMATS[format_name]
    rng = np.random.default_rng(0)
    samples = rng.integers(-30_000, 30_000, (400_000 // channel_count * 3, channel_count)).astype(
        dtype
    )
    bursts = split_into_bursts(encode_packets(samples, is_layout), rng)

    received, _, pooled_fraction = receive_bursts(bursts, channel_count, is_layout, create_pool())
    np.testing.assert_array_equal(received, samples)
    assert pooled_fraction > 0.85


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format_name", FORMATS)
def test_wrong_predictions_change_neither_samples_nor_counts(format_name, seed, monkeypatch):
    monkeypatch.setattr(block_pool, "CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr("edge.feeds.reassembly.STALL_TIMEOUT_S", 1000)
    channel_count, dtype, is_layout = FORMATS[format_name]
    rng = np.random.default_rng(seed)
    samples = rng.integers(-30_000, 30_000, (400_000 // channel_count * 3, channel_count)).astype(
        dtype
    )
    bursts = split_into_bursts(apply_packet_errors(encode_packets(samples, is_layout), rng), rng)

    expected, expected_counts, _ = receive_bursts(bursts, channel_count, is_layout, pool=None)
    received, counts, pooled_fraction = receive_bursts(
        bursts, channel_count, is_layout, create_pool()
    )
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(received, expected)
    assert counts == expected_counts
    assert pooled_fraction > 0.1


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_layout", [False, True])
def test_sorted_bursts_give_exactly_the_packets_that_arrived(is_layout, seed, monkeypatch):
    monkeypatch.setattr("edge.feeds.reassembly.STALL_TIMEOUT_S", 1000)
    monkeypatch.setattr("edge.feeds.reassembly.MAX_BLOCK_SAMPLES", 20_000)
    monkeypatch.setattr(irregular_bursts, "MIN_DISCONTINUITY_COUNT", 2)
    sorted_frames = []
    mark_missing_packets = irregular_bursts._mark_missing_packets

    def record_frame(*arguments, **options):
        sorted_frames.append(mark_missing_packets(*arguments, **options))
        return sorted_frames[-1]

    monkeypatch.setattr(irregular_bursts, "_mark_missing_packets", record_frame)
    rng = np.random.default_rng(seed)
    packet_channels = PACKET_CHANNELS if is_layout else 716
    channel_count = 6 * packet_channels - 100 * (seed % 2)
    samples = rng.integers(-30_000, 30_000, (700, channel_count)).astype("i2")
    packets = encode_packets(samples, is_layout)

    # Packets are lost, repeated, and delayed by up to 20 time steps.
    indices = np.arange(len(packets))
    is_lost = (rng.random(len(packets)) < 0.04) & (indices >= 6) & (indices < len(packets) - 6)
    indices = np.r_[indices[~is_lost], rng.choice(indices[~is_lost], 5)]
    delays = rng.integers(0, 120, len(indices)) * (rng.random(len(indices)) < 0.01 * (seed % 3))
    indices = indices[np.argsort(indices + delays, kind="stable")]
    bursts = split_into_bursts([packets[index] for index in indices], rng)

    is_missing = is_lost.reshape(-1, 6).repeat(packet_channels, axis=1)[:, :channel_count]
    received, counts, _ = receive_bursts(bursts, channel_count, is_layout, create_pool())
    np.testing.assert_array_equal(received, np.where(is_missing, np.nan, samples))
    assert sum(len(frame.missing_packets) for frame in sorted_frames) > is_lost.sum() / 4
    assert counts.samples_lost == is_missing.any(axis=1).sum()
    assert counts.frames_bad == 0


def test_chunk_is_reused_only_after_its_last_view_is_deleted():
    pool = create_pool()
    views = [pool.acquire_chunk()[10:].view("i2") for _ in range(block_pool.CHUNK_COUNT)]
    assert pool.acquire_chunk() is None
    assert pool.find_offset(pool.allocate_block((1000, 1000), np.dtype("i2"))) is None

    offset = pool.find_offset(views.pop(2))
    assert pool.find_offset(pool.acquire_chunk()) == offset - 10
