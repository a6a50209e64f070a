"""Tests `edge-calibrate thresholds` and `compare` on a simulated line, and their statistics.

Low-level digging stands for a nuisance, because it raises an alarm that a threshold can suppress.
"""

import re
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from calibration.command import main
from calibration.comparison.comparison import compare_models
from calibration.comparison.detection_counts import DetectionCounts
from calibration.comparison.trials import (
    SWEEP_LEVELS_DB,
    TrialEnvironment,
    compute_sensitivity_loss_db,
)
from calibration.data.background import open_background
from edge import load_model
from edge.model.bundle import write_bundle
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import FileOptions
from edge.simulate.line import Line
from edge.storage.annotations import Annotator
from tests.helpers import (
    assert_one_line_error,
    detect_alarm_positions,
    detect_alarms,
    expect_alarm_near,
    parse_records,
    process_streams,
    run_command,
    simulate_line_samples,
)

LINE = Line(100, spacing_m=5, rate_hz=250, seed=2)
LINE_OPTIONS = ["--rate=250", "--spacing=5"]
UNDETECTABLE_LEVEL_DB = -99
NUISANCE_LEVEL_DB = 10.5
THREAT_LEVEL_DB = 30


def simulate_digging(level_db, position_m=200):
    """Return 120 s of samples of `LINE`, with 25 s of digging that starts at 40 s."""
    return simulate_line_samples(LINE, 120, ("hand digging", position_m, 40, 25, level_db))


def run_thresholds(directory, level_db, *options):
    """Run `edge-calibrate thresholds` on a background that contains digging at `level_db`."""
    background_path = directory / "site.npy"
    np.save(background_path, simulate_digging(level_db))
    background_options = ["--background", background_path, *LINE_OPTIONS]
    return run_command("edge-calibrate", "thresholds", *background_options, *options)


def test_thresholds_reports_the_rate_bound_and_the_required_recording_duration(tmp_path):
    result = run_thresholds(tmp_path, UNDETECTABLE_LEVEL_DB, "--json", "--per-day=1")

    digging_record = parse_records(result.stdout)[0]
    assert digging_record["threshold"] == digging_record["was"]
    # The 95% Poisson bound for a count of zero is 2.996, and the background is 120 s of 0.5 km.
    assert digging_record["upper_per_day"] == pytest.approx(2.996 / (0.5 * 120 / 86_400), rel=1e-3)
    assert digging_record["recording_needed_h"] == pytest.approx(2.996 / 0.5 * 24, rel=1e-3)
    assert not digging_record["rate_shown"]


def test_thresholds_raises_only_the_nuisance_channels_and_reports_the_loss(tmp_path, perimeter):
    output_path = tmp_path / "site.dasedge"
    options = ["--out", output_path, "--spots=1", "--json"]
    result = run_thresholds(tmp_path, NUISANCE_LEVEL_DB, *options)

    (increase_record,) = parse_records(result.stdout, "raise")
    assert 30 < increase_record["channels"][0] < 40
    assert 40 < increase_record["channels"][1] < 50
    assert 0 < increase_record["cost_db"] < 10
    assert parse_records(result.stdout, "comparison")[0]["zones"][0]["nuisance_alarms"] == [1, 0]

    new_model = load_model(output_path)
    assert new_model.manifest.thresholds == perimeter.manifest.thresholds
    assert new_model.model_id != perimeter.model_id

    nuisance_samples = simulate_digging(NUISANCE_LEVEL_DB)
    threat_samples = simulate_digging(THREAT_LEVEL_DB)
    expected_alarms = [expect_alarm_near("digging", 200)]
    assert detect_alarm_positions(perimeter, nuisance_samples, LINE) == expected_alarms
    assert detect_alarm_positions(new_model, nuisance_samples, LINE) == []
    assert detect_alarm_positions(new_model, threat_samples, LINE) == expected_alarms
    # Per-channel thresholds are disabled on a line that has a different channel count.
    assert detect_alarms(new_model, nuisance_samples[:, :99], rate_hz=250, spacing_m=5)


def test_thresholds_fails_if_the_background_contains_a_threat(tmp_path):
    output_path = tmp_path / "site.dasedge"
    result = run_thresholds(tmp_path, THREAT_LEVEL_DB, "--out", output_path)

    assert result.returncode == 1
    assert re.search(
        r"Error: the background resembles digging at channel (39|4[01]),", result.stderr
    )
    assert not output_path.exists()


def test_thresholds_fits_the_history_and_excludes_true_alarms(tmp_path):
    nuisance_samples = simulate_digging(NUISANCE_LEVEL_DB)
    threat_samples = simulate_digging(THREAT_LEVEL_DB, position_m=400)
    nuisance_alarm, true_alarm = process_streams(
        tmp_path, "perimeter", [nuisance_samples, threat_samples], rate_hz=250, spacing_m=5
    )
    Annotator(tmp_path).set_verdicts({nuisance_alarm["id"]: "nuisance", true_alarm["id"]: "true"})
    output_path = tmp_path / "new.dasedge"
    options = ["--state", tmp_path, "--spots=0", "--out", output_path, "--json"]

    result = run_command("edge-calibrate", "thresholds", *options)
    digging_record = parse_records(result.stdout, "threshold")[0]
    (increase_record,) = parse_records(result.stdout, "raise")
    assert 130 <= digging_record["duration_s"] < 170
    assert increase_record["channels"][1] < 50
    assert "resembles" not in result.stderr
    assert detect_alarm_positions(load_model(output_path), nuisance_samples, LINE) == []

    result = run_command("edge-calibrate", "thresholds", "--state", tmp_path, "--model=tunnel")
    assert_one_line_error(result, "no threat-free history of tunnel")


def test_compare_passes_an_equal_bundle_and_fails_on_misses_or_nuisances(tmp_path, perimeter):
    background_path = tmp_path / "site.npy"
    np.save(background_path, simulate_digging(UNDETECTABLE_LEVEL_DB))
    bundle_path = tmp_path / "new.dasedge"

    def run_compare(spot_count, **threshold_overrides):
        thresholds = perimeter.manifest.thresholds | threshold_overrides
        manifest = msgspec.structs.replace(perimeter.manifest, thresholds=thresholds)
        write_bundle(replace(perimeter.bundle, manifest=manifest), bundle_path)
        options = ["--background", background_path, *LINE_OPTIONS, f"--spots={spot_count}"]
        result = run_command(
            "edge-calibrate", "compare", "perimeter", bundle_path, *options, "--json"
        )
        return result.returncode, parse_records(result.stdout)[0]

    exit_status, record = run_compare(spot_count=1)
    assert exit_status == 0
    assert record["zones"][0]["found"]["lost"] == 0
    assert record["zones"][0]["found"]["new"] >= 6

    exit_status, record = run_compare(spot_count=4, walking=1 - 1e-9)
    assert exit_status == 1
    assert any("walking" in reason for reason in record["reasons"])

    exit_status, record = run_compare(spot_count=0, digging=0.001)
    assert exit_status == 1
    assert "nuisance alarms" in record["reasons"][0]


def test_regression_requires_a_large_and_significant_drop():
    assert DetectionCounts(trials=100, old=90, new=83, lost=7).has_regressed
    assert not DetectionCounts(trials=100, old=90, new=83, lost=15).has_regressed
    assert not DetectionCounts(trials=1000, old=900, new=890, lost=10).has_regressed


def test_sensitivity_loss_is_the_level_increase_that_reaches_the_new_threshold():
    # The logits of three threats rise by 1 for each 2 dB, and saturate at 5.
    logits_by_level = np.minimum(5, (SWEEP_LEVELS_DB - np.array([[10], [14], [20]])) / 2)

    assert compute_sensitivity_loss_db(logits_by_level, old_logit=1, new_logit=3) == 4
    assert compute_sensitivity_loss_db(logits_by_level, old_logit=1, new_logit=6) == np.inf
    assert compute_sensitivity_loss_db(logits_by_level, old_logit=6, new_logit=7) is None


@pytest.mark.parametrize("option", ["--since=1970-01-01", "--until=2027-01-01"])
def test_thresholds_rejects_a_period_with_a_background(tmp_path, option):
    background_path = tmp_path / "site.npy"
    np.save(background_path, simulate_line_samples(LINE, 20))
    arguments = ["thresholds", "--background", str(background_path), *LINE_OPTIONS, option]

    result = CliRunner().invoke(main, arguments)

    assert result.exit_code == 1
    assert "cannot be combined with --background" in result.stderr


@pytest.mark.parametrize(
    ("gain", "expected_reason"),
    [(1, "the background alone raises an alarm"), (0, "the channel has no signal")],
)
def test_compare_reports_the_threats_that_it_skips(tmp_path, perimeter, gain, expected_reason):
    background_path = tmp_path / "site.npy"
    samples = simulate_line_samples(LINE, 60, ("hand digging", 250, 10, 50, THREAT_LEVEL_DB))
    np.save(background_path, gain * samples)
    background = open_background(background_path, FileOptions(rate_hz=250, spacing_m=5))
    environment = TrialEnvironment(background.info, SiteContext(), background)

    comparison = compare_models(perimeter, perimeter, environment, spot_count=1)

    record = comparison.to_record()
    assert "digging" not in {detection["label"] for detection in record["detection"]}
    assert {"channel": 50, "label": "digging", "reason": expected_reason} in record["skipped"]
    assert expected_reason in str(comparison)
    assert "not tested (digging: 1" in comparison.format_verdict()
