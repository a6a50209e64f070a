"""Measures a line model's throughput at several channel counts, and compares it with the peers.

The unit, channels per core, is the channel-seconds of signal that are analysed in one second of CPU
time.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bench.harness.rows import Row
from bench.harness.timing_comparison import TimingCase, compare_throughput
from edge import Detector, Model
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.testing.line_workload import RATE_HZ, SPACING_M, LineWorkload

DATA_DESCRIPTION = "simulated"
CHANNEL_COUNTS = (128, 1_250, 12_500, 37_500, 375_000)
RESAMPLED_RATES_HZ = (250, 2_000, 10_000)
PEER_CHANNEL_COUNT = 1536
PEER_HOP_COUNT = 16


def _make_detector_case(
    model: Model, channel_count: int, hop_count: int, rate_hz: float = RATE_HZ
) -> TimingCase:
    """Return a case that pushes `hop_count` hops to a detector that is past its first window.

    The case's work unit is one channel-second.
    """
    front_end = model.manifest.front_end
    workload = LineWorkload(channel_count)
    detector = Detector(model, rate_hz, channel_count, SPACING_M)
    hop_samples = round(front_end.hop_s * rate_hz)
    blocks = [
        workload.get_samples(hop_index * hop_samples, hop_samples)
        for hop_index in range(min(hop_count, 9))
    ]

    def push_hops(push_count: int) -> None:
        for hop_index in range(push_count):
            detector.push(blocks[hop_index % len(blocks)])

    push_hops(front_end.min_samples // front_end.hop_samples + 2)
    channel_seconds = channel_count * hop_count * hop_samples / rate_hz
    return TimingCase(partial(push_hops, hop_count), channel_seconds)


def measure_scaling(model: Model, scale: float) -> Iterator[Row]:
    """Measure the channels that one core processes in real time, on lines of several lengths.

    The benchmark runs each of `CHANNEL_COUNTS` that is at most `scale` ** 2 times the largest.
    It then runs the second length at each of `RESAMPLED_RATES_HZ` that `model` accepts.
    """
    max_channel_count = CHANNEL_COUNTS[-1] * scale**2
    for channel_count in (count for count in CHANNEL_COUNTS if count <= max_channel_count):
        hop_count = int(np.clip(100_000 // channel_count, 1, 36))
        throughputs = compare_throughput(
            {"ours": _make_detector_case(model, channel_count, hop_count)}, round_count=3
        )
        row_label = f"Channels per core, with {channel_count:,} on the line"
        yield Row(row_label, throughputs["ours"], "", DATA_DESCRIPTION)

    channel_count = CHANNEL_COUNTS[1]
    for rate_hz in RESAMPLED_RATES_HZ:
        if rate_hz < model.manifest.front_end.min_rate_hz:
            continue
        case = _make_detector_case(model, channel_count, hop_count=8, rate_hz=rate_hz)
        throughput = compare_throughput({"ours": case}, round_count=3)["ours"]
        row_label = f"Channels per core, with {channel_count:,} on the line at {rate_hz:,} Hz"
        yield Row(row_label, throughput, "", DATA_DESCRIPTION)


def compare_with_peers(model: Model) -> Iterator[Row]:
    """Compare the throughput of `model` with that of `LinePeer`.

    The peer is timed twice: transforming every channel, and transforming one channel of each cell.
    """
    from bench.perimeter.peers import LinePeer

    front_end = model.manifest.front_end
    assert isinstance(front_end, PerimeterFrontEnd)
    peer = LinePeer(front_end)
    cell_channels = front_end.count_cell_channels(SPACING_M)
    block = LineWorkload(PEER_CHANNEL_COUNT).get_samples(0, PEER_HOP_COUNT * front_end.hop_samples)
    channel_seconds = block.size / RATE_HZ

    run_every_channel = partial(peer.compute_logits, block, cell_channels)
    run_one_channel = partial(peer.compute_logits, block[:, ::cell_channels], 1)
    throughputs = compare_throughput(
        {
            "ours": _make_detector_case(model, PEER_CHANNEL_COUNT, 2 * PEER_HOP_COUNT),
            "every channel": TimingCase(run_every_channel, channel_seconds),
            "one channel per cell": TimingCase(run_one_channel, channel_seconds),
        }
    )

    for case_name, min_speed_up in (("every channel", 10), ("one channel per cell", 2)):
        row_label = f"Channels per core, PyWavelets + PyTorch on {case_name}"
        yield Row(row_label, throughputs[case_name], "", DATA_DESCRIPTION)
        speed_up = throughputs["ours"] / throughputs[case_name]
        row_label = "  our speed-up over this peer"
        yield Row(row_label, speed_up, "x", DATA_DESCRIPTION, at_least=min_speed_up)
