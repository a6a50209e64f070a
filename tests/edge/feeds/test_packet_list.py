"""Tests that verifying whole periods of a byte stream finds the same packets as parsing each."""

import math

import numpy as np
import pytest

from edge.feeds.decoders import packet_list
from edge.feeds.decoders.layout import LayoutDecoder
from edge.feeds.decoders.native import NativeDecoder, append_crc
from edge.feeds.frames import Frame
from edge.site.site_file import read_site
from tests.edge.feeds.test_placement import LAYOUT, RATE_HZ, encode_packets


def decode_chunks(chunks, shape, is_layout):
    """Return the decoded samples, with NaN for the others, and the number of rejected packets."""
    decoder = NativeDecoder()
    if is_layout:
        feed = {"url": "tcp://a:1", "layout": LAYOUT, "rate_hz": RATE_HZ, "channels": shape[1]}
        decoder = LayoutDecoder(read_site(None, feed=feed).feed.layout, RATE_HZ, shape[1])

    samples = np.full(shape, np.nan)
    rejected_count = 0
    for result in (result for chunk in chunks for result in decoder(chunk)):
        if not isinstance(result, Frame):
            rejected_count += result.packet_count
            continue
        for part in result.split_at_missing_packets():
            samples[part.start_index : part.stop_index, part.channel_slice] = part.samples
    return samples, rejected_count


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("is_layout", [False, True])
def test_periods_give_the_same_result_as_single_packets(is_layout, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    samples = rng.integers(-1000, 1000, (400, rng.choice([300, 1000, 3700]))).astype("i2")
    packets = encode_packets(samples, is_layout)
    if not is_layout:
        packets = [append_crc(packet) for packet in packets]
    for index in rng.integers(len(packets), size=seed):
        packet = packets[index]
        changed_packet = packet[:99] + bytes([packet[99] ^ 1]) + packet[100:]
        packets[index] = [b"", packet[:70], b"junk" + packet, changed_packet][rng.integers(4)]
    content = b"".join(packets)
    offsets = [0, *np.sort(rng.integers(len(content), size=5)).tolist(), None]
    chunks = [content[offsets[i] : offsets[i + 1]] for i in range(6)]

    append_calls = []
    append = packet_list.PacketList.append
    monkeypatch.setattr(
        packet_list.PacketList,
        "append",
        lambda *arguments, **options: append_calls.append(1) or append(*arguments, **options),
    )
    received, rejected_count = decode_chunks(chunks, samples.shape, is_layout)
    assert len(append_calls) < len(packets) / 2

    monkeypatch.setattr(packet_list, "MIN_PERIOD_COUNT", math.inf)
    expected, expected_rejected_count = decode_chunks(chunks, samples.shape, is_layout)
    np.testing.assert_array_equal(received, expected)
    assert rejected_count == expected_rejected_count
    assert (received == samples).mean() > 0.9
