"""Constants and helpers that several test modules of the `edge` package use.

They run parts of the daemon in the test's own process, which is faster than starting a daemon.
"""

import numpy as np

from edge.core.clock import Clocks
from edge.core.stream import Gap, SampleBlock, Source
from edge.feeds.decoders.bursts import merge_trailing_fragments
from edge.feeds.decoders.native import NativeDecoder
from edge.feeds.frames import Datagrams
from edge.feeds.health import FeedHealth
from edge.feeds.sequencer import Sequencer
from edge.health.snapshot_history import CONFIRM_SNAPSHOTS
from edge.recordings.clip import Clip, write_clip
from edge.service.core import DaemonCore
from edge.service.stream_processor import StreamProcessor
from edge.site.loading import load_site
from edge.site.site_file import read_site
from tests.helpers import EPOCH_S

LOOPBACK_URL = "udp://127.0.0.1:0"
# These are keyword arguments for `write_site_file`.
PERIMETER_SITE_OPTIONS = {"feed": "spacing_m = 5", "models": '"perimeter"'}
SAMPLES_PER_MESSAGE = 200
# This header describes four int16 channels at 4 kHz, with a spacing of 2 m.
OPTODAS_HEADER = {
    "nChannels": 4,
    "nPackagesPerMessage": SAMPLES_PER_MESSAGE,
    "bytesPerPackage": 8,
    "dataType": "short",
    "dt": 250,
    "dtUnit": "us",
    "dx": 0.5,
    "roiTable": [{"roiStart": 0, "roiEnd": 12, "roiDec": 4}],
}
EPOCH_NS = EPOCH_S * 10**9


def decode_native_datagrams(packets):
    """Decode `packets` as one burst, with non-zero padding that the decoder must ignore."""
    row_bytes = 40 + max(map(len, packets))
    slots = np.array([np.frombuffer(packet.ljust(row_bytes, b"?"), np.uint8) for packet in packets])
    sizes = np.array([len(packet) for packet in packets])
    return NativeDecoder().decode_datagrams(Datagrams(slots, sizes))


class Receiver:
    """A decoder and a sequencer on a simulated clock. The methods that drive them return `self`.

    Args:
        decode: A function from a list of packets to decode results.
        has_sample_counter: Whether the packets are numbered, so that losses can be counted.

    Attributes:
        counts: The feed's counts.
        items: Every stream item that the sequencer has emitted.
        faults: Every fault change that has been reported.
    """

    def __init__(self, decode=decode_native_datagrams, has_sample_counter=True):
        self._health = FeedHealth(0.0, has_sample_counter)
        self._sequencer = Sequencer(self._health, validate_source=lambda source: None)
        self._decode = decode
        self.counts = self._health.counts
        self.items = []
        self.faults = []

    def receive_packets(self, packets, batch_size=7, interval_s=0.001):
        """Deliver `packets` in bursts of `batch_size`, with one burst every `interval_s`."""
        for offset in range(0, len(packets), batch_size):
            decode_results = list(self._decode(packets[offset : offset + batch_size]))
            self._process_burst(decode_results, elapsed_s=interval_s)
        return self

    def advance_time(self, duration_s):
        """Simulate `duration_s` without packets, polling every 0.1 s."""
        for _ in range(round(duration_s * 10)):
            self._process_burst([], elapsed_s=0.1)
        return self

    def finish(self):
        """Flush the buffered frames, as the intake does when it stops."""
        self._process_burst([], elapsed_s=0, is_final=True)
        return self

    def _process_burst(self, decode_results, elapsed_s, is_final=False):
        self._health.now_s += elapsed_s
        merged_results = list(merge_trailing_fragments(decode_results))
        self.items += self._sequencer.push(merged_results, is_final)
        self.faults += self._health.poll_fault_changes(is_final)

    @property
    def opened_faults(self):
        """The message of each kind of fault that has opened, even if it has since cleared."""
        return {fault.kind: fault.message for fault in self.faults if fault.state == "open"}

    @property
    def delivered_samples(self):
        """All emitted samples, with shape (time, channel) and NaN in the gaps."""
        blocks = []
        for item in self.items:
            if isinstance(item, Gap):
                blocks.append(np.full((item.sample_count, self.counts.channels), np.nan))
            elif isinstance(item, SampleBlock):
                blocks.append(item.samples)
        return np.concatenate(blocks)

    def assert_delivered(self, *expected_blocks):
        """Assert that the emitted samples equal the concatenation of `expected_blocks`."""
        np.testing.assert_array_equal(self.delivered_samples, np.concatenate(expected_blocks))


def run_stream_processor(
    state_directory,
    items,
    channel_count,
    rate_hz=1000,
    model="perimeter",
    spacing_m=5,
    commission=False,
):
    """Run a `StreamProcessor` over one stream, and return the records that it publishes.

    Args:
        state_directory: The daemon's state directory. Its noise floors are deleted first, so the
            fibre's baseline is the only signal state that persists from an earlier call.
        items: The stream's sample blocks and gaps.
        channel_count: The number of channels in the stream.
        rate_hz: The sample rate.
        model: The name of the model to run.
        spacing_m: The channel spacing, or None for separate sensors.
        commission: Whether to commission the line on the first five seconds of the items.
    """
    settings = read_site(
        None, models=[model], feed={"spacing_m": spacing_m}, evidence={"quota_mb": 0}
    )
    site = load_site(settings)
    for floor_path in state_directory.glob("floor-*"):
        floor_path.unlink()

    source = Source(0, channel_count, rate_hz)
    with DaemonCore(site, state_directory, (), Clocks()) as core:
        processor = StreamProcessor(site, source, 0, core.services)
        for _ in processor.run(items):
            health = core.services.health
            if commission and health.report_count >= CONFIRM_SNAPSHOTS:
                commission = False
                health.accept_baseline(health.monitor.measure_baseline())
    return list(core.journal.terminal_queue)


def read_all_samples(recording, sample_range=None):
    """Return the samples of `recording`, or of its `sample_range`, with shape (time, channel)."""
    return np.concatenate(list(recording.iter_blocks(sample_range)))


def write_clip_segments(directory, samples, rate_hz, spacing_m, sample_ranges):
    """Write one clip to `directory` for each (start, stop) pair of indices in `sample_ranges`.

    `samples` has shape (time, channel), and starts at `EPOCH_NS`. The file names count down, so
    that a reader must order the clips by their timestamps.
    """
    directory.mkdir(exist_ok=True)
    for clip_index, (start_index, stop_index) in enumerate(sample_ranges):
        start_time_ns = EPOCH_NS + round(1e9 * start_index / rate_hz)
        clip = Clip(samples[start_index:stop_index], rate_hz, spacing_m, start_time_ns)
        write_clip(clip, directory / f"{99 - clip_index}.npz")
