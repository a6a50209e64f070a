"""Test which files a directory feed reads, and when it takes them to be complete."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.edge.directory_feed.feed_harness import (
    FILE_SAMPLES,
    NOISE,
    RATE_HZ,
    Feed,
    get_file_samples,
    update_mtime,
    write_file,
)
from tests.edge.recordings.writers import WRITERS, ReferenceRecording, write_recording
from tests.helpers import EPOCH_S

UNTIMED_SETTINGS = {"rate_hz": RATE_HZ, "spacing_m": 5}


@pytest.mark.parametrize("writer_name", WRITERS)
def test_every_format_is_read_after_a_rename(tmp_path, writer_name):
    directory = tmp_path / "feed"
    directory.mkdir()
    path, options = write_recording(writer_name, tmp_path, ReferenceRecording(NOISE[:2000]))
    feed = Feed(
        directory, layout=options.layout, channels=options.channel_count, **UNTIMED_SETTINGS
    )

    temporary_path = shutil.copy(path, directory / f"{path.name}.tmp")
    assert not len(feed.advance_time(3).samples)
    temporary_path.rename(directory / path.name)
    feed.advance_time().assert_continuous(NOISE[:2000])


@pytest.mark.parametrize(
    "writer_name",
    [
        "npy",
        "clip_npz",
        "wav",
        "labview_text",
        "plain_hdf5",
        "headerless_binary",
        "packet_capture",
        "sintela",
    ],
)
def test_file_written_directly_with_pauses_is_read_once(tmp_path, writer_name):
    directory = tmp_path / "feed"
    directory.mkdir()
    path, options = write_recording(writer_name, tmp_path, ReferenceRecording(NOISE[:2000]))
    feed = Feed(
        directory, layout=options.layout, channels=options.channel_count, **UNTIMED_SETTINGS
    )

    with (directory / path.name).open("wb", buffering=0) as file:
        for chunk in np.array_split(np.frombuffer(path.read_bytes(), "u1"), 7):
            file.write(chunk.tobytes())
            feed.advance_time(3)
    feed.assert_continuous(NOISE[:2000])


def test_preallocated_file_is_held_until_its_end_is_written(tmp_path):
    feed = Feed(tmp_path, **UNTIMED_SETTINGS)
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "i2", (2000, 8))
    array[:1000] = NOISE[:1000]
    assert not len(feed.advance_time(5).samples)

    array[1000:] = NOISE[1000:2000]
    feed.advance_time().assert_continuous(NOISE[:2000])


def test_file_of_zeros_is_delivered_after_a_timeout(tmp_path):
    feed = Feed(tmp_path)
    write_file(tmp_path, 0, samples=0 * get_file_samples(0))
    feed.advance_time(11).assert_continuous(0 * get_file_samples(0))


def test_hdf5_file_is_held_while_another_process_has_it_open_for_writing(tmp_path):
    pytest.importorskip("h5py")
    path, _ = write_recording("plain_hdf5", tmp_path, ReferenceRecording(NOISE[:2000]))
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(); sys.stdin.read()"
    command = [sys.executable, "-u", "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        feed = Feed(tmp_path).advance_time(60)
        assert feed.events == []
    feed.advance_time().assert_continuous(NOISE[:2000])


def test_new_subdirectories_are_followed_and_other_entries_are_ignored(tmp_path):
    for day in range(100):
        (tmp_path / "2026" / f"{day:03d}").mkdir(parents=True)
    feed = Feed(tmp_path, state_directory=tmp_path / "state")
    (tmp_path / "latest").symlink_to(tmp_path / "2027")
    write_file(tmp_path / "2027/01/31", 0)
    feed.advance_time()

    write_file(tmp_path / "2027/02/01", 1)
    write_file(tmp_path / "state/clips", 7)
    write_file(tmp_path, 8, name=".8.npz.Xa4Pq1")
    (tmp_path / "recorder.log").write_text("started\n")
    (tmp_path / "settings.xml").write_text("<settings/>")
    os.mkfifo(tmp_path / "pipe.npz")
    feed.advance_time(15).assert_continuous(get_file_samples(0, 2))


def test_pattern_selects_one_product(tmp_path):
    feed = Feed(tmp_path, query="?pattern=*/dphi/*")
    write_file(tmp_path / "day/dphi", 0)
    write_file(tmp_path / "day/other", 0, samples=-get_file_samples(0))
    feed.advance_time().assert_continuous(get_file_samples(0))


def test_file_is_detected_although_the_directory_keeps_its_modification_time(tmp_path):
    os.utime(tmp_path, (1e9, 1e9))
    feed = Feed(tmp_path).advance_time()
    write_file(tmp_path, 0)
    os.utime(tmp_path, (1e9, 1e9))
    feed.advance_time(3).assert_continuous(get_file_samples(0))


def test_ring_of_overwritten_names_is_followed(tmp_path):
    feed = Feed(tmp_path)
    for file_index in range(16):
        write_file(tmp_path, file_index, name=f"{file_index % 7}.npz")
        feed.advance_time()
    feed.assert_continuous(get_file_samples(0, 16))


def test_missing_directory_is_reported_until_it_appears(tmp_path):
    feed = Feed(tmp_path / "share")
    assert feed.faults == [
        ("feed_unavailable", f"cannot list {tmp_path}/share: No such file or directory")
    ]
    feed.events.clear()
    for file_index in range(3):
        write_file(tmp_path / "share", file_index)
    feed.advance_time().assert_continuous(get_file_samples(2))


def test_files_of_single_channels_are_merged(tmp_path):
    obspy = pytest.importorskip("obspy")
    samples = np.tile(NOISE[: 2 * FILE_SAMPLES], 3) + np.arange(24, dtype="i4")

    def write_channel(file_index, channel):
        header = {"station": str(channel), "sampling_rate": RATE_HZ}
        header["starttime"] = EPOCH_S + 2 * file_index
        values = samples[file_index * FILE_SAMPLES :][:FILE_SAMPLES, channel].copy()
        path = tmp_path / f"{channel}.{file_index}.mseed"
        obspy.Trace(values, header).write(str(path), "MSEED")
        update_mtime(path)

    for channel in range(24):
        write_channel(0, channel)
    feed = Feed(tmp_path, spacing_m=5).advance_time()
    for channel in range(24):
        write_channel(1, channel)
        feed.advance_time(0.2)
    feed.advance_time().assert_continuous(samples)
