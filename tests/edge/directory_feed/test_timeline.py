"""Test how a directory feed joins its files, and where it resumes."""

import os
import shutil

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.core.stream import FileCursor, Gap, SampleBlock, StreamStart
from edge.directory_feed.reader import RepeatedFile
from tests.edge.directory_feed.feed_harness import (
    FILE_SAMPLES,
    NOISE,
    RATE_HZ,
    Feed,
    get_file_samples,
    update_mtime,
    write_file,
)
from tests.edge.harness import EPOCH_NS, EPOCH_S


def start_feed(directory):
    """Return a feed that has read file 0."""
    write_file(directory, 0)
    return Feed(directory).advance_time()


def test_first_start_begins_with_the_latest_file_at_its_start_time(tmp_path):
    for file_index in [*range(18), 19, 18]:
        write_file(tmp_path, file_index)
    (tmp_path / "0.npz").write_bytes(b"damaged")
    os.utime(tmp_path / "0.npz", (1e9, 1e9))

    feed = Feed(tmp_path).advance_time(15)
    np.testing.assert_array_equal(feed.samples, get_file_samples(19))
    assert feed.list_events(SampleBlock)[0].time_ns == EPOCH_NS + 38 * 10**9


def test_damaged_file_is_named_and_becomes_a_gap(tmp_path):
    feed = start_feed(tmp_path)
    damaged_path = write_file(tmp_path, 1)
    os.truncate(damaged_path, 5000)
    update_mtime(damaged_path)
    write_file(tmp_path, 2)
    feed.advance_time()

    ((kind, message),) = feed.faults
    assert kind == "data_loss"
    assert message.startswith(f"skipped {damaged_path}: damaged")
    assert feed.list_events(Gap) == [Gap(FILE_SAMPLES)]
    assert feed.list_events(SampleBlock)[-1].time_ns == EPOCH_NS + 4 * 10**9


def test_overlap_copy_and_move_repeat_no_sample(tmp_path):
    feed = start_feed(tmp_path)
    write_file(tmp_path, 1, samples=NOISE[1500:4000], offset_s=-0.5)
    feed.advance_time()
    shutil.copy(tmp_path / "0.npz", tmp_path / "copy.npz")
    feed.advance_time()
    write_file(tmp_path, 2)
    feed.advance_time()
    (tmp_path / "done").mkdir()
    (tmp_path / "1.npz").rename(tmp_path / "done/1.npz")
    feed.advance_time().assert_continuous(get_file_samples(0, 3), repeat_count=3)


def test_changed_geometry_starts_a_new_stream(tmp_path):
    feed = start_feed(tmp_path)
    write_file(tmp_path, 1, samples=get_file_samples(1)[:, :5])
    feed.advance_time(4)
    assert [start.source.channel_count for start in feed.list_events(StreamStart)] == [8, 5]
    assert [kind for kind, _ in feed.faults] == ["stream_changed"]


def test_file_that_contradicts_the_site_is_named(tmp_path):
    path = write_file(tmp_path, 0)
    ((kind, message),) = Feed(tmp_path, channels=9).advance_time(4).faults
    assert kind == "feed_mismatch"
    assert f"{path}: the feed has 8 channels" in message


@pytest.mark.parametrize("offset_s", [-3600, 86_400 * 200])
def test_clock_jump_restarts_the_stream_and_loses_no_sample(tmp_path, offset_s):
    feed = start_feed(tmp_path)
    for file_index in (1, 2):
        write_file(tmp_path, file_index, offset_s=offset_s)
        feed.advance_time()
    np.testing.assert_array_equal(feed.samples, get_file_samples(0, 3))
    assert len(feed.list_events(StreamStart)) == 2
    assert [kind for kind, _ in feed.faults] == ["sender_clock"]


def test_late_file_is_analysed_and_its_gap_is_counted_once(tmp_path):
    feed = start_feed(tmp_path)
    for file_index in (2, 1, 3):
        write_file(tmp_path, file_index)
        feed.advance_time()
    expected_samples = np.concatenate([get_file_samples(index) for index in (0, 2, 1, 3)])
    np.testing.assert_array_equal(feed.samples, expected_samples)
    assert feed.list_events(Gap) == [Gap(FILE_SAMPLES)]


def test_file_waits_for_an_earlier_one_that_is_still_growing(tmp_path):
    content = write_file(tmp_path, 1).read_bytes()
    (tmp_path / "1.npz").unlink()
    feed = start_feed(tmp_path)
    write_file(tmp_path, 2)
    for length in [*range(1000, 11_000, 1000), len(content)]:
        (tmp_path / "1.npz").write_bytes(content[:length])
        feed.advance_time(0.4)
    feed.advance_time().assert_continuous(get_file_samples(0, 3))


def test_old_files_are_skipped_unless_the_feed_is_silent(tmp_path):
    feed = start_feed(tmp_path)
    offset_s = -200 * 86_400
    old_mtime_s = EPOCH_S + offset_s
    os.utime(write_file(tmp_path, 1, offset_s=offset_s), (old_mtime_s,) * 2)
    feed.advance_time().assert_continuous(get_file_samples(0), repeat_count=1)

    # The recorder's clock, which also sets the modification times, has been set back.
    feed.advance_time(10)
    for file_index in (2, 3):
        os.utime(
            write_file(tmp_path, file_index, offset_s=offset_s), (old_mtime_s + file_index,) * 2
        )
        feed.advance_time()
    np.testing.assert_array_equal(feed.samples[FILE_SAMPLES:], get_file_samples(2, 4))


def test_files_without_a_start_time_end_at_their_modification_time(tmp_path):
    feed = Feed(tmp_path, rate_hz=RATE_HZ, spacing_m=5, carries="phase")
    for file_index in range(2):
        np.save(tmp_path / f"{file_index}.npy", get_file_samples(file_index))
        update_mtime(tmp_path / f"{file_index}.npy")
    feed.advance_time().assert_continuous(np.diff(NOISE[:4000], axis=0, prepend=NOISE[:1]))
    assert feed.cursor.next_time_ns == (tmp_path / "1.npy").stat().st_mtime_ns


@pytest.mark.parametrize("is_timed", [True, False])
@settings(max_examples=15)
@given(order=st.permutations(range(1, 7)), stop_counts=st.lists(st.integers(1, 6), max_size=3))
def test_restarts_deliver_every_sample_once(tmp_path_factory, is_timed, order, stop_counts):
    directory = tmp_path_factory.mktemp("feed")
    # Each file lasts 12 s, and is therefore delivered in three blocks.
    samples = np.random.default_rng(1).integers(1, 999, (7, 12_000, 2), "i2")

    def write_long_file(file_index):
        if is_timed:
            write_file(directory, file_index, samples=samples[file_index], offset_s=10 * file_index)
        else:
            np.save(directory / f"{file_index}.npy", samples[file_index])
            update_mtime(directory / f"{file_index}.npy")

    write_long_file(0)
    feed = Feed(directory, rate_hz=RATE_HZ, spacing_m=5).advance_time()
    for file_index in order if is_timed else sorted(order):
        write_long_file(file_index)

    blocks = []
    for stop_count in [*stop_counts, None]:
        # The daemon stops after `stop_count` cursors, and stores the last of them as JSON.
        cursor_indices = [i for i, event in enumerate(feed.events) if isinstance(event, FileCursor)]
        if cursor_indices:
            last_index = cursor_indices[:stop_count][-1]
            stored_cursor = msgspec.json.encode(feed.events[last_index])
            del feed.events[last_index + 1 :]
        blocks.append(feed.samples.reshape(-1, 2))
        assert feed.faults == feed.list_events(Gap) == feed.list_events(RepeatedFile) == []
        cursor = msgspec.json.decode(stored_cursor, type=FileCursor)
        feed = Feed(directory, cursor, rate_hz=RATE_HZ, spacing_m=5).advance_time()
    blocks.append(feed.samples.reshape(-1, 2))
    np.testing.assert_array_equal(np.concatenate(blocks), samples.reshape(-1, 2))


def test_files_deleted_while_the_daemon_was_stopped_are_a_gap(tmp_path):
    cursor = start_feed(tmp_path).cursor
    (tmp_path / "0.npz").unlink()
    write_file(tmp_path, 3)
    assert Feed(tmp_path, cursor).advance_time().list_events(Gap) == [Gap(2 * FILE_SAMPLES)]


def test_backlog_that_waits_for_over_a_minute_is_reported(tmp_path):
    feed = start_feed(tmp_path)
    for file_index in (1, 2):
        write_file(tmp_path, file_index)
    feed.advance_time(0.2)
    feed.clocks.now_s += 70
    feed.advance_time()
    assert {kind for kind, _ in feed.faults} == {"feed_delayed"}
