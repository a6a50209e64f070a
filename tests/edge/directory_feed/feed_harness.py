"""Runs a `DirectoryReader` on real files, with a simulated monotonic clock."""

import itertools
import os
import time

import numpy as np

import edge
from edge.core.clock import Clocks
from edge.core.stream import FileCursor, Gap, SampleBlock, StreamStart
from edge.directory_feed.reader import DirectoryReader, RepeatedFile
from edge.feeds.frames import RejectedPackets
from edge.feeds.requirements import build_site_requirements
from edge.recordings.clip import Clip, write_clip
from edge.site.site_file import read_site
from tests.edge.harness import EPOCH_NS

RATE_HZ = 1000
FILE_SAMPLES = 2000
NOISE = np.random.default_rng(0).integers(1, 999, (20 * FILE_SAMPLES, 8), "i2")
# Each file gets a later modification time, whatever the resolution of the file system's clock.
MTIMES_NS = itertools.count(time.time_ns(), 10**6)


def update_mtime(path):
    """Give `path` the next modification time."""
    mtime_ns = next(MTIMES_NS)
    os.utime(path, ns=(mtime_ns, mtime_ns))
    return path


def get_file_samples(start_index, stop_index=None):
    """Return the samples of the files from `start_index` up to `stop_index`, or of one file."""
    return NOISE[start_index * FILE_SAMPLES : (stop_index or start_index + 1) * FILE_SAMPLES]


def write_file(directory, file_index, name=None, samples=None, offset_s=0):
    """Write the clip that has `file_index` in the stream, with its time shifted by `offset_s`."""
    path = directory / (name or f"{file_index}.npz")
    start_ns = EPOCH_NS + round(1e9 * (file_index * FILE_SAMPLES / RATE_HZ + offset_s))
    samples = get_file_samples(file_index) if samples is None else samples
    write_clip(Clip(samples, RATE_HZ, 5, start_ns), path)
    return update_mtime(path)


class SimulatedClocks(Clocks):
    """The system's clocks, except that monotonic time advances only on request."""

    now_s = 0.0

    def get_monotonic_time_s(self):
        return self.now_s


class Feed:
    """A directory feed that has listed its directory once.

    Attributes:
        events: Every event that the reader has produced.
    """

    def __init__(self, directory, cursor=None, query="", state_directory=None, **feed_settings):
        feed_settings = {"url": f"file://{directory}{query}"} | feed_settings
        site = read_site(None, models=["perimeter"], feed=feed_settings)
        requirements = build_site_requirements(site, [edge.load_model("perimeter").manifest])
        self.clocks = SimulatedClocks()
        self.reader = DirectoryReader(
            requirements, cursor, state_directory, lambda path: None, self.clocks
        )
        self.events = []
        self.advance_time(0.2)

    def advance_time(self, duration_s=1.8):
        """Poll for `duration_s`, as the intake process does."""
        for _ in range(round(duration_s / 0.2)):
            self.clocks.now_s += 0.2
            self.events += itertools.chain.from_iterable(self.reader.read_events())
            while self.reader.has_ready_files:
                self.events += itertools.chain.from_iterable(self.reader.read_events())
        return self

    def list_events(self, event_type):
        """Return the events of `event_type`, in order."""
        return [event for event in self.events if isinstance(event, event_type)]

    @property
    def cursor(self):
        """The latest cursor."""
        return self.list_events(FileCursor)[-1]

    @property
    def faults(self):
        """The kind and message of each report."""
        return [(event.fault_kind, event.reason) for event in self.list_events(RejectedPackets)]

    @property
    def samples(self):
        """All the delivered samples, with shape (time, channel)."""
        blocks = [block.samples for block in self.list_events(SampleBlock)]
        return np.concatenate(blocks) if blocks else NOISE[:0]

    def assert_continuous(self, expected_samples, repeat_count=0):
        """Assert that `expected_samples` were delivered as one stream, with no gap or fault."""
        np.testing.assert_array_equal(self.samples, expected_samples)
        assert len(self.list_events(StreamStart)) == 1
        assert len(self.list_events(RepeatedFile)) == repeat_count
        assert self.list_events(Gap) == []
        assert self.faults == []
