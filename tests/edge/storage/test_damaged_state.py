"""Tests of a damaged, deleted or slow state directory.

Detection must continue, a fault must report the problem, and no alarm id may be reused.
"""

import random
import shutil
import threading
from contextlib import closing

import pytest

from edge.core.stream import SampleBlock
from edge.storage import event_log
from edge.storage import journal as journal_module
from edge.storage.journal import Journal
from edge.storage.journal_file import JournalFile
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import run_stream_processor
from tests.helpers import (
    filter_alarm_starts,
    get_daemon_faults,
    pack_frames,
    read_journal_alarms,
    send_datagrams,
    wait_until,
    write_site_file,
)

FAULT_RECORD = {"type": "fault", "kind": "k", "state": "clear", "message": "", "time": ""}
FILE_CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "overwritten": lambda path: path.write_bytes(b"junk" * 999),
    "deleted": lambda path: path.unlink(),
}


def detect_alarm_ids(state_directory, samples, **options):
    """Process `samples` with the `tunnel` model, and return the ids of the alarms that start."""
    records = run_stream_processor(
        state_directory,
        [SampleBlock(samples, 10**18)],
        channel_count=4,
        rate_hz=4000,
        model="tunnel",
        spacing_m=None,
        **options,
    )
    return [alarm["id"] for alarm in filter_alarm_starts(records)]


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_corrupt_journal_is_quarantined_and_ids_continue(tmp_path, samples, corruption):
    assert detect_alarm_ids(tmp_path, samples) == [1, 2, 3]
    FILE_CORRUPTIONS[corruption](tmp_path / "journal.sqlite")

    with closing(Journal(tmp_path, [], 0)) as journal:
        assert "damaged" in journal.loss_message
    quarantined_paths = list(tmp_path.glob("damaged-*/journal.sqlite"))
    assert len(quarantined_paths) == (0 if corruption == "deleted" else 1)

    assert detect_alarm_ids(tmp_path, samples) == [4, 5, 6]
    assert [alarm["id"] for alarm in read_journal_alarms(tmp_path)] == [4, 5, 6]


def test_bit_flip_in_journal_or_baseline_does_not_prevent_detection(tmp_path, samples):
    detect_alarm_ids(tmp_path / "intact", samples)
    rng = random.Random(0)
    for trial in range(40):
        state_directory = shutil.copytree(tmp_path / "intact", tmp_path / str(trial))
        (path,) = state_directory.glob("baseline*" if trial % 2 else "journal.sqlite")
        content = bytearray(path.read_bytes())
        offset = rng.choice([offset for offset, byte in enumerate(content) if byte])
        content[offset] ^= 1 << rng.randrange(8)
        path.write_bytes(content)

        (alarm_id,) = detect_alarm_ids(state_directory, samples[:12_000])
        assert alarm_id > 3


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_lost_baseline_is_a_fault_until_commissioned(tmp_path, samples, corruption):
    site_path = write_site_file(tmp_path)
    state_directory = tmp_path / "state"
    detect_alarm_ids(state_directory, samples)
    (baseline_path,) = state_directory.glob("baseline*")
    FILE_CORRUPTIONS[corruption](baseline_path)
    detect_alarm_ids(state_directory, samples)

    for is_fault_expected in (True, False):
        with DaemonProcess(str(site_path)) as daemon:
            send_datagrams(daemon.url, pack_frames(samples, 200))
            assert daemon.stop()["alarms"] == 3
        has_fault = ("baseline_lost", "open") in get_daemon_faults(daemon)
        assert has_fault == is_fault_expected
        detect_alarm_ids(state_directory, samples, commission=True)


def test_running_daemon_recreates_a_removed_state_directory(tmp_path, samples):
    state_directory = tmp_path / "state"
    with DaemonProcess(str(write_site_file(tmp_path))) as daemon:
        send_datagrams(daemon.url, pack_frames(samples, 200))
        wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 3)
        wait_until(lambda: any(state_directory.glob("baseline*")))

        state_directory.rename(tmp_path / "removed")
        wait_until(lambda: ("journal_lost", "open") in get_daemon_faults(daemon))

        send_datagrams(daemon.url, pack_frames(samples, 200, stream_id=2))
        wait_until(lambda: len(filter_alarm_starts(daemon.records)) == 6)
        wait_until(lambda: any(state_directory.glob("baseline*")))
        daemon.stop()

    assert [alarm["id"] for alarm in filter_alarm_starts(daemon.records)] == [1, 2, 3, 4, 5, 6]
    assert {4, 5, 6} <= {alarm["id"] for alarm in read_journal_alarms(state_directory)}


def test_blocked_commit_does_not_block_writes_or_delivery(tmp_path, monkeypatch):
    journal = Journal(tmp_path, ["output"], 0)
    original_commit_batch = JournalFile.commit_batch
    disk_recovered = threading.Event()

    def commit_after_recovery(*arguments):
        disk_recovered.wait()
        original_commit_batch(*arguments)

    monkeypatch.setattr(JournalFile, "commit_batch", commit_after_recovery)
    monkeypatch.setattr(journal_module, "COMMIT_TIMEOUT_S", 0.1)
    for _ in range(3):
        journal.write([FAULT_RECORD])
        journal.flush()
    entries = journal.read_undelivered_entries("output", max_count=9)
    assert [entry.record["journalled"] for entry in entries] == [False] * 3
    assert "takes over" in journal.error_message

    disk_recovered.set()
    wait_until(lambda: not journal.error_message and not journal.get_unwritten_records())
    entries = journal.read_undelivered_entries("output", max_count=9)
    assert [entry.serial for entry in entries] == [1, 2, 3]
    journal.close()


def test_event_log_is_pruned_while_an_output_is_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "RETAINED_EVENT_COUNT", 10)
    monkeypatch.setattr(event_log, "MAX_UNDELIVERED_EVENTS", 50)
    monkeypatch.setattr(event_log, "PRUNE_INTERVAL_EVENTS", 5)

    with closing(Journal(tmp_path, ["offline"], 0)) as journal:
        for _ in range(20):
            journal.write([FAULT_RECORD] * 10)
            journal.flush()
        entries = journal.read_undelivered_entries("offline", max_count=999)
        assert [entry.serial for entry in entries] == list(range(141, 201))
