"""Tests the detection curve that `edge-calibrate evaluate` reports for a long recording."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from calibration.data.labels import Span
from calibration.scoring.curve import SHIFTS_LOGITS
from calibration.scoring.evaluate import EvaluationCase, evaluate
from edge.recordings.validation import create_array_recording
from edge.simulate.line import Line
from tests.helpers import parse_records, run_command, simulate_line_samples


def test_long_recording_reports_alarms_per_km_per_day_and_no_nuisance_fraction(tmp_path):
    """The third of three digging events is unlabelled, so its alarm counts as a nuisance."""
    line = Line(100, spacing_m=5, rate_hz=250, seed=1)
    events = [
        line.event(
            "hand digging",
            position_m=100 + 150 * index,
            start_s=20 + 60 * index,
            length_s=20,
            level_db=25,
        )
        for index in range(3)
    ]
    np.save(tmp_path / "a.npy", line.scene(200, events).samples())
    labels_csv = "file,label,start_s,end_s\na.npy,digging,20,40\na.npy,digging,80,100\n"
    (tmp_path / "labels.csv").write_text(labels_csv)
    arguments = ["evaluate", "--model=perimeter", "--data", tmp_path, "--rate=250", "--spacing=5"]

    (record,) = parse_records(run_command("edge-calibrate", *arguments, "--json").stdout)

    points_by_shift = {point["shift_logits"]: point for point in record["curve"]}
    unshifted_point = points_by_shift[0]
    assert record["nuisance_rate"] is None
    assert unshifted_point["detection"] == 1
    assert unshifted_point["unit"] == "km"
    # There is one nuisance alarm on 0.5 km, in the 160 s outside the labelled spans.
    assert unshifted_point["per_day"] == pytest.approx(1 / 0.5 / (160 / 86_400))

    text_output = run_command("edge-calibrate", *arguments).stdout
    assert "Per km per day" in text_output
    assert "Nuisance rate" not in text_output


def test_alarm_with_the_wrong_label_is_not_a_correct_label_detection(perimeter):
    line = Line(30, spacing_m=5, rate_hz=250, seed=1)
    samples = simulate_line_samples(line, 40, ("hand digging", 75, 15, 20, 25))
    open_recording = partial(create_array_recording, Path("a.npy"), samples, 250)
    cases = [
        EvaluationCase(open_recording, [Span(label, 15, 35)], spacing_m=5)
        for label in ("digging", "walking")
    ]

    curve = evaluate(perimeter, cases).curve

    record = curve.to_records()[SHIFTS_LOGITS.index(0)]
    assert (record["detection"], record["correct_label_detection"]) == (1, 0.5)
    header, rows = curve.build_table()
    cells = dict(zip(header, rows[SHIFTS_LOGITS.index(0)], strict=True))
    assert cells["Detected, any label"].startswith("100")
    assert cells["Detected, correct label"].startswith("50")
