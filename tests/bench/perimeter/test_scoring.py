"""Alarms are matched with scenes, counted and converted to time in alarm as documented."""

import pytest

from bench.perimeter.railway import compute_alarm_time_s, group_records
from bench.perimeter.streams import count_excavation_alarms, report_detections
from bench.perimeter.threats import EXCAVATION_LABELS
from bench.perimeter.trials import GroundTruth
from edge import Alarm


def make_alarm(label="digging", state="start", channel=10, start_s=70, end_s=80):
    return Alarm(
        id=0,
        state=state,
        label=label,
        score=1,
        channel=channel,
        position_m=None,
        start_s=start_s,
        end_s=end_s,
    )


def test_delay_is_that_of_the_first_match_and_later_alarms_are_not_consumed():
    truth = GroundTruth(channel=10, spacing_m=5, start_s=60, end_s=100)
    mismatches = [
        (61, make_alarm(start_s=44)),
        (62, make_alarm(start_s=116)),
        (63, make_alarm(channel=16)),
        (64, make_alarm(label="walking")),
        (65, make_alarm(state="end")),
    ]
    timed_alarms = iter([*mismatches, (72, make_alarm(channel=15)), (90, make_alarm())])

    assert truth.find_delay_s(mismatches, EXCAVATION_LABELS) is None
    assert truth.find_delay_s(timed_alarms, EXCAVATION_LABELS) == 12
    assert next(timed_alarms)[0] == 90
    assert count_excavation_alarms(mismatches) == 3


def test_missed_trials_lower_the_rate_and_do_not_affect_the_delay():
    rate_row, delay_row = report_detections("Scene", [0.0, None, 10.0, 4.0], "simulated", 98)

    assert (rate_row.value, rate_row.is_target_met, delay_row.value) == (75, False, 4)


def test_alarm_time_is_the_union_of_excavation_alarms_within_the_record():
    spans_s = [(20, 40), (-2, 5), (10, 30), (22, 25), (110, 121)]
    alarms = [make_alarm(state="end", start_s=start_s, end_s=end_s) for start_s, end_s in spans_s]
    alarms.append(make_alarm(label="walking", state="end"))

    assert compute_alarm_time_s(alarms, duration_s=120) == 5 + 30 + 10


@pytest.mark.parametrize(
    ("training_groups", "expected_groups"),
    [
        (["hust/train"], [("site not trained on", ["railway/1", "railway/2"], 30)]),
        (["railway/1", "railway/2"], [("records trained on", ["railway/1", "railway/2"], 5)]),
        (
            ["railway/2"],
            [("records trained on", ["railway/2"], 5), ("records held out", ["railway/1"], 5)],
        ),
    ],
)
def test_railway_records_are_grouped_by_training(training_groups, expected_groups):
    assert group_records(["railway/1", "railway/2"], training_groups) == expected_groups
