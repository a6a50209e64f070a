"""Tests `OverloadControl` with a simulated load, so that the machine's speed has no effect."""

import numpy as np

from edge import Detector
from edge.service.overload import OverloadControl
from edge.simulate.line import Line
from tests.helpers import simulate_line_samples

LINE = Line(120, 5.0, 500, seed=2)


def test_partitions_rotate_under_overload_so_that_each_is_monitored(perimeter):
    events = [("hand digging", position_m, 0, 240, 22) for position_m in (80, 520)]
    one_second_blocks = np.split(simulate_line_samples(LINE, 240, *events), 240)
    detector = Detector(perimeter, 500, LINE.channels, 5)
    window_s = perimeter.manifest.front_end.min_duration_s
    control = OverloadControl(LINE.channels, spacing_m=5, now_s=0)

    alarms = []
    fault_messages = []
    for now_s, block in enumerate(one_second_blocks, 1):
        # The board can process a third of the line for the first 120 s, and then all of it.
        active_channels = control.active_channels
        load = 3 * len(active_channels) / LINE.channels if now_s < 120 else 0.1
        if load > 1:
            alarms += detector.skip(len(block))
            control.record_shed_interval(start_s=now_s - 1, end_s=now_s, now_s=now_s)
        else:
            alarms += detector.push(block)

        control.record_busy_time(min(1, load), now_s=now_s, stream_s=now_s, window_s=window_s)
        if control.active_channels != active_channels:
            detections = detector.restart_run(control.active_channels)
            alarms += [alarm for detection in detections for alarm in detection.alarms]
        fault_messages.append(control.fault_message or "")

    assert "every channel was unmonitored from 0.0 to 1.0 s" in fault_messages[0]
    expected_ranges = "channels 0 to 29 (0 to 150 m) and channels 60 to 119"
    assert any(expected_ranges in message for message in fault_messages)
    assert {round(alarm.position_m, -2) for alarm in alarms if alarm.end_s < 120} == {100, 500}
    assert control.active_channels == range(LINE.channels)
    assert control.fault_message is None
