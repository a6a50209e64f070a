"""Tests the console's alarm list while the journal is failing."""

import time
from types import SimpleNamespace

import pytest

from edge.console.alarm_list import AlarmListReader
from edge.core.clock import format_utc_time
from edge.core.errors import StateError
from edge.storage.journal_client import JournalQuery


def test_unstored_acknowledgement_lasts_until_the_next_notification(tmp_path):
    def build_record(offset_s, should_notify):
        reported = format_utc_time(time.time() + offset_s)
        return {"type": "alarm", "id": 7, "notify": should_notify, "reported": reported}

    records = [build_record(-5, should_notify=True)]
    journal = SimpleNamespace(
        state_directory=tmp_path, error_message="disk full", get_unwritten_records=records.copy
    )
    reader = AlarmListReader(journal)

    def count_unacknowledged():
        return reader.read_alarm_list(JournalQuery(only="current"))["unacknowledged"]

    assert count_unacknowledged() == 1
    reader.acknowledge_in_memory([7], "Ada")
    records.append(build_record(1, should_notify=False))
    assert count_unacknowledged() == 0
    records.append(build_record(2, should_notify=True))
    assert count_unacknowledged() == 1

    # Without a fault that sounds, an unreadable journal must not look like an empty one.
    journal.error_message = None
    with pytest.raises(StateError):
        count_unacknowledged()
