"""Measures the speed of an `events` model, including its front end.

One benchmark varies the channel count. The other compares the time for one window of 12 channels
at 10 kHz with that of the STFT-AECNN paper's recipe in other libraries.
"""

from collections.abc import Iterator

import numpy as np

from bench.harness.rows import Row
from bench.harness.timing_comparison import TimingCase, compare_throughput
from calibration.data.layouts import BJTU_RATE_HZ
from edge import Detector, Model
from edge.simulate.events import SurfaceLine

DATA_DESCRIPTION = "simulated"
STACK_CHANNELS = 12
SINGLE_CLIP_RUN_COUNT = 20
CHANNEL_COUNTS = (12, 120, 1200, 12_000)
STREAM_DURATION_S = 20.0
MIN_STREAM_WINDOWS = 3
"""The minimum duration of a stream, in window lengths."""
BLOCK_S = 0.1


def _make_stream_case(
    model: Model, rate_hz: float, channel_count: int, *, duration_s: float, is_gate_enabled: bool
) -> TimingCase:
    """Return a case that streams simulated noise to a new detector. Its work unit is one window."""
    samples = SurfaceLine(channel_count, rate_hz).build_scene(duration_s).samples()
    blocks = np.array_split(samples, round(duration_s / BLOCK_S))

    def run_detector() -> int:
        detector = Detector(model, rate_hz, channel_count, gate=is_gate_enabled)
        for block in blocks:
            detector.push(block)
        return detector.windows.analysed

    window_count = run_detector()
    return TimingCase(run_detector, window_count)


def measure_scaling(model: Model, scale: float) -> Iterator[Row]:
    """Measure the channels that one core processes in real time, with and without the gate.

    The benchmark runs each of `CHANNEL_COUNTS` that is at most `scale` ** 2 times the largest.
    """
    rate_hz = model.manifest.front_end.rate_hz
    max_channel_count = CHANNEL_COUNTS[-1] * scale**2
    for channel_count in (count for count in CHANNEL_COUNTS if count <= max_channel_count):
        duration_s = float(np.clip(6000 / channel_count, 3, STREAM_DURATION_S))
        duration_s = max(duration_s, MIN_STREAM_WINDOWS * model.manifest.front_end.window_s)
        cases = {}
        for label_suffix, is_gate_enabled in (("", True), (", gate forced open", False)):
            case = _make_stream_case(
                model,
                rate_hz,
                channel_count,
                duration_s=duration_s,
                is_gate_enabled=is_gate_enabled,
            )
            cases[label_suffix] = case._replace(work_per_run=channel_count * duration_s)

        row_label = f"Channels per core at {rate_hz:g} Hz, with {channel_count:,} on the line"
        for label_suffix, throughput in compare_throughput(cases, round_count=3).items():
            yield Row(f"{row_label}{label_suffix}", throughput, "", DATA_DESCRIPTION)


def compare_with_peers(model: Model, scale: float) -> Iterator[Row]:
    """Compare the time for one window with that of the paper's recipe in the peers.

    `model` is timed with its gate disabled, both in a stream and on single clips that each need a
    new detector. `scale` multiplies the stream's duration.
    """
    from bench.papers.aecnn import AecnnPeers

    (clip,) = SurfaceLine(STACK_CHANNELS, BJTU_RATE_HZ).build_scene(1).blocks()

    def score_single_clips() -> None:
        for _ in range(SINGLE_CLIP_RUN_COUNT):
            detector = Detector(model, BJTU_RATE_HZ, STACK_CHANNELS, gate=False)
            detector.push(clip)
            detector.finish()

    peer_cases = AecnnPeers().build_timing_cases(clip)
    model_cases = {
        "in a stream": _make_stream_case(
            model,
            BJTU_RATE_HZ,
            STACK_CHANNELS,
            duration_s=max(4, STREAM_DURATION_S * scale),
            is_gate_enabled=False,
        ),
        "as a single clip": TimingCase(score_single_clips, SINGLE_CLIP_RUN_COUNT),
    }
    throughputs = compare_throughput(model_cases | peer_cases)

    for case_name, windows_per_s in throughputs.items():
        configuration = "gate forced open" if case_name in model_cases else "paper's recipe"
        row_label = f"One 10 kHz window, {configuration}, {case_name}"
        yield Row(row_label, 1000 / windows_per_s, "ms", DATA_DESCRIPTION)

    max_peer_throughput = max(throughputs[case_name] for case_name in peer_cases)
    for case_name, min_speed_up in (("in a stream", 5), ("as a single clip", 3)):
        speed_up = throughputs[case_name] / max_peer_throughput
        row_label = f"Speed-up over the fastest peer, {case_name}"
        yield Row(row_label, speed_up, "x", DATA_DESCRIPTION, at_least=min_speed_up)
