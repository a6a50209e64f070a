"""Tests that a quota evicts files in the order of writing, whatever the clock does."""

import os
import shutil
from contextlib import closing

import numpy as np

from edge.recordings.clip import Clip, write_clip
from edge.storage.clip_store import ClipId, ClipStore, get_clip_path, list_clip_ids
from edge.storage.history_file import list_history_files, read_blocks
from edge.storage.history_store import HistoryStore
from edge.storage.write_order import append_to_write_order, sort_by_write_order
from tests.helpers import EPOCH_S, REPOSITORY_ROOT

CLIP = Clip(np.zeros((100_000, 1), "i1"), rate_hz=1000)
THREE_CLIP_QUOTA_BYTES = 350_000
STORED_STATE_DIRECTORY = REPOSITORY_ROOT / "tests/stored/release-0.3.0/line/state"


def test_history_evicts_in_write_order_while_the_clock_steps_back_between_restarts(tmp_path):
    shutil.copytree(STORED_STATE_DIRECTORY / "history", tmp_path / "history")
    block = next(read_blocks(tmp_path, 0, np.inf))
    written_paths = list(tmp_path.glob("history/*"))
    rng = np.random.default_rng(0)

    for run_index in range(40):
        start_s = EPOCH_S - 3600 * run_index
        rows = rng.integers(256, size=block.decode_rows().shape, dtype=np.uint8)
        with closing(HistoryStore(tmp_path, quota_bytes=15_000)) as store:
            store.save_block(block.layout, start_s, list(rows), disarmed_zones={})
        paths = {path for _, path in list_history_files(tmp_path)}
        (new_path,) = paths - set(written_paths)
        os.utime(new_path, (start_s, start_s))
        written_paths.append(new_path)
        assert paths == set(written_paths[-len(paths) :])

    assert 2 < len(paths) < 20
    assert len((tmp_path / "history.order").read_text().split()) == len(paths)


def test_clips_are_evicted_in_write_order_while_the_clock_steps_back_between_restarts(tmp_path):
    # The first id is random, as after a disk failure, and the clip of alarm 2 is written twice.
    alarm_ids = [10**15 + 7, 2, 1, 2, 4, 3, 5]
    for run_index, alarm_id in enumerate(alarm_ids):
        with closing(ClipStore(tmp_path, THREE_CLIP_QUOTA_BYTES)) as store:
            store.save_clip(ClipId(alarm_id), CLIP)
        wall_s = EPOCH_S - 3600 * run_index
        os.utime(get_clip_path(tmp_path, alarm_id), (wall_s, wall_s))
        newest_ids = list(dict.fromkeys(alarm_ids[run_index::-1]))[:3]
        assert set(list_clip_ids(tmp_path)) == set(newest_ids)


def test_unlisted_clips_are_evicted_first_in_order_of_id(tmp_path):
    for alarm_id in (9, 10, 11):
        path = get_clip_path(tmp_path, alarm_id)
        write_clip(CLIP, path)
        os.utime(path, (EPOCH_S - alarm_id, EPOCH_S - alarm_id))
    with closing(ClipStore(tmp_path, THREE_CLIP_QUOTA_BYTES)) as store:
        store.save_clip(ClipId(1), CLIP)
        store.save_clip(ClipId(2), CLIP)
    assert sorted(list_clip_ids(tmp_path)) == [1, 2, 11]


def test_truncated_log_line_does_not_affect_later_files(tmp_path):
    directory = tmp_path / "files"
    (tmp_path / "files.order").write_bytes(b"first\nsec\xff\x00")
    append_to_write_order(directory / "third")
    paths = [directory / "third", directory / "first"]
    assert sort_by_write_order(directory, paths, fallback_key=lambda _: 0) == paths[::-1]
