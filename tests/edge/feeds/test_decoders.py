"""Tests that the decoders reproduce the samples in valid packets, and reject invalid ones."""

import json
import struct
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.core.stream import SampleBlock
from edge.feeds.decoders.layout import LayoutDecoder
from edge.feeds.decoders.layout_header import HeaderReader
from edge.feeds.decoders.native import NativeDecoder
from edge.feeds.decoders.optodas import OptoDasDecoder
from edge.feeds.decoders.text import TextDecoder
from edge.feeds.frames import Datagrams, Frame, RejectedPackets
from edge.site.loading import load_site
from edge.site.packet_layout import HeaderField, PacketLayout
from edge.site.site_file import read_site
from tests.edge.harness import OPTODAS_HEADER, Receiver
from tests.helpers import REPOSITORY_ROOT, pack_frames

SINTELA_LAYOUT = read_site(REPOSITORY_ROOT / "deploy/sites/sintela.toml").feed.layout
FPGA_LAYOUT = read_site(REPOSITORY_ROOT / "deploy/sites/fpga.toml").feed.layout


def pack_sintela_packet(samples, start_index, version=3, data_type=0, rate_hz=4000, channel_step=1):
    """Return `samples`, of shape (time, channel), as a packet of Sintela channels from 200."""
    sync_word = 0x11223344
    header_bytes = 96
    time_ns = 0
    sample_count, channel_count = samples.shape
    header = struct.pack(
        "<IIIQQIIff8xII16xB",
        sync_word,
        header_bytes,
        version,
        start_index,
        time_ns,
        channel_count,
        sample_count,
        rate_hz,
        4.8,
        200,
        channel_step,
        data_type,
    )
    return header.ljust(header_bytes, b"\0") + samples.astype("<f4").tobytes()


def pack_payload(samples, layout):
    """Encode `samples`, of shape (time, channel), in the sample type and orders of `layout`."""
    values = samples.ravel("C" if layout.sample_order == "time" else "F").tolist()
    if layout.sample_type == "float32":
        byte_order_prefix = "<" if layout.byte_order == "little" else ">"
        return struct.pack(f"{byte_order_prefix}{len(values)}f", *values)
    return b"".join(
        value.to_bytes(layout.sample_bytes, layout.byte_order, signed=value < 0) for value in values
    )


def to_datagrams(packets):
    """Return `packets` as one zero-padded burst."""
    sizes = [len(packet) for packet in packets]
    slots = np.zeros((len(packets), 40 + max(sizes)), np.uint8)
    for slot, packet in zip(slots, packets, strict=True):
        slot[: len(packet)] = np.frombuffer(packet, np.uint8)
    return Datagrams(slots, np.array(sizes))


def decode_to_samples(decoder, packets, chunk_bytes):
    """Return the samples that `decoder` and a sequencer produce from `packets`.

    The packets are delivered as a byte stream in chunks of `chunk_bytes`, or as datagrams if that
    is None.
    """
    if chunk_bytes is None:
        receiver = Receiver(lambda burst: decoder.decode_datagrams(to_datagrams(burst)))
        receiver.receive_packets(packets)
    else:
        content = b"".join(packets)
        offsets = range(0, len(content), chunk_bytes)
        receiver = Receiver(lambda chunks: decoder(b"".join(chunks)))
        receiver.receive_packets([content[offset : offset + chunk_bytes] for offset in offsets])

    receiver.finish()
    blocks = [item.samples for item in receiver.items if isinstance(item, SampleBlock)]
    return np.concatenate(blocks)


@given(
    sample_type=st.sampled_from(
        ["int8", "uint8", "int16", "uint16", "int24", "uint24", "int32", "float32"]
    ),
    byte_order=st.sampled_from(["little", "big"]),
    sample_order=st.sampled_from(["time", "channel"]),
    counter_unit=st.sampled_from(["steps", "blocks", "packets", None]),
    samples_per_packet=st.integers(1, 3),
    channels_per_packet=st.integers(2, 7),
    chunk_bytes=st.sampled_from([None, 1, 13, 999]),
)
def test_layout_decoder_round_trips_samples(
    sample_type,
    byte_order,
    sample_order,
    counter_unit,
    samples_per_packet,
    channels_per_packet,
    chunk_bytes,
):
    block_count = 120
    channel_count = 7
    min_value = 0 if sample_type.startswith("u") else -99
    shape = (block_count * samples_per_packet, channel_count)
    samples = np.random.default_rng(0).integers(min_value, 99, shape)
    layout = PacketLayout(
        sample_type=sample_type,
        byte_order=byte_order,
        sample_order=sample_order,
        sync="fe ed fa",
        header_bytes=6,
        trailer_bytes=1,
        counter=HeaderField(offset=3, bytes=1) if counter_unit else None,
        counter_counts=counter_unit or "steps",
        fragment=HeaderField(offset=4, bytes=2),
        first_fragment=1,
        packet_channels=channels_per_packet,
        packet_steps=samples_per_packet,
    )

    packets = []
    first_channels = range(0, channel_count, channels_per_packet)
    for block_index, block in enumerate(np.split(samples, block_count)):
        for fragment_number, first_channel in enumerate(first_channels, start=1):
            if counter_unit == "steps":
                count = block_index * samples_per_packet
            elif counter_unit == "blocks":
                count = block_index
            else:
                count = len(packets)
            # The counter starts at 250, so that it wraps early in the stream.
            counter = bytes([(count + 250) % 256])
            header = b"\xfe\xed\xfa" + counter + fragment_number.to_bytes(2, byte_order)
            fragment = block[:, first_channel : first_channel + channels_per_packet]
            packets.append(header + pack_payload(fragment, layout) + b"!")

    decoder = LayoutDecoder(layout, rate_hz=100, channel_count=channel_count)
    np.testing.assert_array_equal(decode_to_samples(decoder, packets, chunk_bytes), samples)


@pytest.mark.parametrize("chunk_bytes", [None, 777])
def test_sintela_layout_reads_shape_from_header(samples, chunk_bytes):
    packets = [
        pack_sintela_packet(samples[offset : offset + 50], start_index=9000 + offset)
        for offset in range(0, 4000, 50)
    ]
    decoder = LayoutDecoder(SINTELA_LAYOUT, rate_hz=4000, channel_count=None)
    np.testing.assert_array_equal(decode_to_samples(decoder, packets, chunk_bytes), samples[:4000])


def test_layout_reads_rate_and_geometry_from_header(samples):
    decoder = LayoutDecoder(SINTELA_LAYOUT, rate_hz=None, channel_count=None)
    packet = pack_sintela_packet(samples[:50], start_index=0, rate_hz=2000, channel_step=2)
    frame, *_ = decoder(packet * 2)
    assert (frame.source.rate_hz, frame.source.spacing_m) == (2000, 9.6)
    assert frame.source.marks[0] == (0, 200 * 4.8)


@pytest.mark.parametrize(
    ("epoch", "expected_s"), [(None, 70), ("1904-01-01T01:00:00+01:00", 70 - 2_082_844_800)]
)
def test_layout_timestamp_is_seconds_since_epoch_plus_nanoseconds(epoch, expected_s):
    layout = PacketLayout(
        sample_type="int16",
        header_bytes=8,
        time_s=HeaderField(offset=0, bytes=4),
        time_ns=HeaderField(offset=4, bytes=4),
        epoch=epoch and datetime.fromisoformat(epoch),
    )
    header = np.frombuffer(struct.pack("<II", 70, 123), "u1")
    assert HeaderReader(layout, 1000, None).read_time_ns(header) == expected_s * 10**9 + 123


# The fuzz test overwrites part of each of these, so that its input reaches beyond the first check.
SEED_PACKETS = [
    b"",
    b"DASE\x01\x01",
    b"\xa5\x5a",
    b"1,2\n",
    pack_sintela_packet(np.ones((1, 2)), start_index=5),
    pack_frames(np.ones((2, 2), "i2"))[0],
    json.dumps(OPTODAS_HEADER).encode(),
    b"\x44\x33\x22\x11" + b"\xff" * 99,
]
# A mutation is a seed packet, a byte offset, and the bytes to write at that offset.
MUTATIONS = st.tuples(st.sampled_from(SEED_PACKETS), st.integers(0, 200), st.binary(max_size=40))
DECODER_FACTORIES = {
    "native": NativeDecoder,
    "text": lambda: TextDecoder(rate_hz=4000, counter_bits=16),
    "sintela": lambda: LayoutDecoder(SINTELA_LAYOUT, rate_hz=1000, channel_count=None),
    "fpga": lambda: LayoutDecoder(FPGA_LAYOUT, rate_hz=1000, channel_count=701),
    "headerless": lambda: LayoutDecoder(
        PacketLayout(sample_type="int24"), rate_hz=1000, channel_count=3
    ),
    "optodas": OptoDasDecoder,
}


@pytest.mark.parametrize("decoder_name", DECODER_FACTORIES)
@given(mutations=st.lists(MUTATIONS, min_size=1))
def test_arbitrary_bytes_decode_to_frames_or_rejections(decoder_name, mutations):
    packets = [
        packet[:offset] + replacement + packet[offset + len(replacement) :]
        for packet, offset, replacement in mutations
    ]
    decoder = DECODER_FACTORIES[decoder_name]()
    decode_results = [result for packet in packets for result in decoder(packet)]
    if decoder_name != "optodas":
        decode_results += decoder.decode_datagrams(to_datagrams(packets))

    for result in decode_results:
        assert isinstance(result, Frame | RejectedPackets)
        if isinstance(result, Frame):
            assert result.channel_slice.stop <= result.source.channel_count

    # The sequencer must also accept these results without raising an exception.
    Receiver(decode=lambda results: results).receive_packets(decode_results).finish()


@pytest.mark.parametrize(
    ("header_fields", "expected_text"),
    [({"version": 4}, "version is 4"), ({"data_type": 2}, "data type is 2")],
)
def test_packet_with_wrong_constant_is_rejected(header_fields, expected_text):
    decoder = LayoutDecoder(SINTELA_LAYOUT, rate_hz=4000, channel_count=None)
    packet = pack_sintela_packet(np.ones((5, 4)), start_index=0, **header_fields)
    (rejection,) = decoder(packet * 3)
    assert expected_text in rejection.reason


@pytest.mark.parametrize(
    ("regions", "expected_positions_m"),
    [
        ([(0, 12)], [0, 2, 4, 6]),
        ([(24_000, 24_012)], [12_000, 12_002, 12_004, 12_006]),
        ([(8, 12), (4000, 4004)], [4, 6, 2000, 2002]),
    ],
)
def test_optodas_regions_determine_channel_positions(regions, expected_positions_m):
    roi_table = [{"roiStart": start, "roiEnd": end, "roiDec": 4} for start, end in regions]
    header_message = json.dumps(OPTODAS_HEADER | {"roiTable": roi_table}).encode()
    decoder = OptoDasDecoder()
    assert list(decoder(header_message)) == []

    sample_message = bytes(8 + 8 * OPTODAS_HEADER["nPackagesPerMessage"])
    (frame,) = decoder(sample_message)
    site = load_site(read_site(None, models=["tunnel"]))
    assert site.build_channel_map(frame.source).positions_m.tolist() == expected_positions_m


@pytest.mark.parametrize(("version", "dx"), [(1, 1.25), (2, 5.0)])
def test_optodas_header_version_decides_whether_dx_is_decimated(version, dx):
    roi_table = [{"roiStart": 8, "roiEnd": 20, "roiDec": 4}]
    header = OPTODAS_HEADER | {"version": version, "dx": dx, "roiTable": roi_table}
    decoder = OptoDasDecoder()
    assert list(decoder(json.dumps(header).encode())) == []

    (frame,) = decoder(bytes(8 + 8 * OPTODAS_HEADER["nPackagesPerMessage"]))
    assert frame.source.spacing_m == 5
    assert frame.source.marks == ((0, 10), (3, 25))
