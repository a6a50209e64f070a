"""Tests of the timer that holds a transient fault open."""

import pytest

from edge.core.fault_timer import FaultTimer


@pytest.mark.parametrize(("should_replace", "expected_message"), [(False, "a"), (True, "b")])
def test_repeated_report_extends_the_hold(should_replace, expected_message):
    timer = FaultTimer(should_replace_message=should_replace)
    assert timer.get_message(0) is None
    timer.report_fault("a", now_s=0, hold_s=5)
    timer.report_fault("b", now_s=4, hold_s=5)
    assert timer.get_message(9) == expected_message
    assert timer.get_message(9.1) is None
    assert timer.last_message == expected_message


def test_report_after_expiry_has_a_new_message():
    timer = FaultTimer()
    timer.report_fault("a", now_s=0, hold_s=5)
    timer.report_fault("b", now_s=6, hold_s=1)
    assert timer.get_message(7) == "b"
