"""Tests that `FaultTracker` reports each change in a fault's state exactly once."""

from edge.core.faults import FaultTracker


def drain_states_and_messages(tracker, now_s=0):
    return [(fault.state, fault.message) for fault in tracker.drain_changes(now_s)]


def test_repeated_messages_produce_one_open_one_update_and_one_clear():
    tracker = FaultTracker()
    for message in (None, "at 100 m", "at 100 m", "at 200 m", None, None):
        tracker.set_conditions({"fibre_cut": message})

    assert drain_states_and_messages(tracker) == [
        ("open", "at 100 m"),
        ("update", "at 200 m"),
        ("clear", "no longer seen"),
    ]


def test_transient_fault_retains_first_message_until_latest_clear_time():
    tracker = FaultTracker()
    tracker.report_transient("data_loss", "first", now_s=0, hold_s=5)
    tracker.report_transient("data_loss", "second", now_s=3, hold_s=5)

    assert drain_states_and_messages(tracker, now_s=7) == [("open", "first")]
    assert drain_states_and_messages(tracker, now_s=9) == [("clear", "no longer seen")]
    assert drain_states_and_messages(tracker, now_s=10) == []
