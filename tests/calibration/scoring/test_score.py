"""Tests confidence intervals, and the metrics that `edge-calibrate evaluate` reports for clips."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest

from calibration.data.simulated_events import iter_simulated_noises, write_clips
from calibration.scoring.proportion import Proportion
from calibration.scoring.score import Score
from tests.helpers import run_command


@pytest.mark.parametrize(("count", "total"), [(0, 9), (7, 9), (450, 450)])
def test_proportion_interval_matches_scipy_wilson_interval(count, total):
    expected_interval = binomtest(count, total).proportion_ci(method="wilson")
    proportion = Proportion.from_counts(count, total)
    assert proportion.low == pytest.approx(expected_interval.low)
    assert proportion.high == pytest.approx(expected_interval.high)


def test_evaluate_command_reports_detector_accuracy_on_clips(tmp_path):
    noises = iter_simulated_noises(seed=77, site_count=4, shape=(8192, 12), rate_hz=4000)
    write_clips(tmp_path, seed=7, noises=noises, sample_count=8192, rate_hz=4000)

    result = run_command("edge-calibrate", "evaluate", "--data", tmp_path, "--rate=4000", "--json")

    record = json.loads(result.stdout)
    assert record["examples"] == 56
    assert record["simulated_model"] is False
    assert record["accuracy"] == np.trace(record["confusion"]["counts"]) / 56
    assert record["accuracy"] > 0.8


def test_summary_counts_a_wrong_class_as_neither_a_miss_nor_a_false_alarm():
    score = Score()
    score.add_outcome({"digging"}, {"walking"}, name="confused")
    score.add_outcome({"digging"}, set(), name="missed")
    score.add_outcome({"digging"}, {"digging"})
    assert "(1 missed, 1 in a wrong class, 0 false alarms)" in str(score)
    assert [error.name for error in score.list_errors()] == ["missed", "confused"]
