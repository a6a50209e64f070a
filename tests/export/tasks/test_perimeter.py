"""End-to-end tests of `edge-export perimeter`, with one test for each source of training data.

Each test shortens the training schedule, and then checks the bundle that the command writes.
"""

import re

import numpy as np
import pytest

from edge import load_model
from edge.simulate.line import Line
from tests.export.checks import assert_fine_tuned_from, assert_fully_delegated_int8, run_export
from tests.helpers import (
    detect_alarm_positions,
    detect_alarms,
    expect_alarm_near,
    export_labelled_alarm_clips,
    simulate_line_samples,
)


def format_training_options(**settings):
    """Return a `--set` option for each of the `settings` of the recipe's `[training]` table."""
    return [f"--set=training.{key}={value}" for key, value in settings.items()]


def test_site_training_suppresses_labelled_nuisances_and_still_detects_digging(tmp_path):
    line = Line(60, spacing_m=2.5, rate_hz=500, seed=4)
    bump_events = [
        line.event("bump", position_m=70, start_s=start_s, length_s=14, level_db=25)
        for start_s in range(0, 80, 16)
    ]
    background = line.scene(80, bump_events).samples()
    for part_number, part_samples in enumerate(np.split(background, 10), 1):
        np.save(tmp_path / f"part{part_number}.npy", part_samples)

    # The low-level blows at 20 m are labelled as nuisances, and the walker as a true alarm.
    nuisance_streams = [
        simulate_line_samples(line, 45, ("hand digging", 20, 10, 25, level_db))
        for level_db in (9.0, 9.25, 9.5)
    ]
    walking_stream = simulate_line_samples(line, 45, ("walking", 100, 10, 20, 30))
    streams = [*nuisance_streams, walking_stream]
    clip_directory = export_labelled_alarm_clips(
        tmp_path / "state", "perimeter", streams, 500, 2.5, true_labels=["walking"]
    )
    training_options = format_training_options(
        site_epochs=2,
        examples_per_epoch=64,
        sounds=100,
        validation_examples=32,
        simulated_sites=16,
    )
    bundle_path = tmp_path / "site.dasedge"

    result = run_export(
        "perimeter",
        f"--background={tmp_path}",
        f"--data={clip_directory}",
        f"--out={bundle_path}",
        "--rate=500",
        "--spacing=2.5",
        "--from=perimeter",
        "--spots=1",
        *training_options,
    )

    assert result.returncode == 0, result.stderr
    assert "setting thresholds on the last 20 s" in result.stderr
    model = load_model(bundle_path)
    assert_fully_delegated_int8(bundle_path)
    assert_fine_tuned_from(bundle_path, "perimeter")

    held_out_background = background[30_000:]
    assert not detect_alarms(model, held_out_background, 500, spacing_m=2.5)
    assert not detect_alarms(model, nuisance_streams[1], 500, spacing_m=2.5)
    assert model.manifest.site_head_ranges
    assert model.manifest.site_head_labels
    for labels in model.manifest.site_head_labels:
        assert "digging" in labels
        assert "machinery" not in labels
    assert all(last_channel < 40 for _, last_channel in model.manifest.site_head_ranges)

    # The comparison with the base model shows that only the true alarm is still detected.
    assert re.search(r"\| 1 -> 1 of 1 +\| [1-3] -> 0 of 3", result.stdout)
    assert model.model_id in result.stdout
    assert model.model_id in (tmp_path / "site.html").read_text()

    digging = line.event("hand digging", position_m=110, start_s=5, length_s=24, level_db=22)
    alarms = detect_alarms(model, line.scene(30, [digging]).samples(), 500, spacing_m=2.5)
    assert alarms[0].label == "digging"
    assert alarms[0].position_m == pytest.approx(110, abs=10)


def test_training_on_labelled_recordings_fine_tunes_shipped_model(tmp_path, caplog):
    label_rows = ["file,label,start_s,end_s,group"]
    for site_index, split_name in enumerate(["train"] * 5 + ["test"]):
        line = Line(30 + 6 * site_index, spacing_m=5, rate_hz=250, seed=site_index)
        samples = simulate_line_samples(line, 70, ("spade", 70, 25, 40, 25))
        (tmp_path / split_name).mkdir(exist_ok=True)
        np.save(tmp_path / split_name / f"{site_index}.npy", samples)
        label_rows.append(f"{split_name}/{site_index}.npy,digging,25,65,site{site_index}")
    np.save(tmp_path / "train/short.npy", samples[: 5 * 250])
    label_rows.append("train/short.npy,digging,1,4,site0")
    (tmp_path / "labels.csv").write_text("\n".join(label_rows))
    training_options = format_training_options(
        site_epochs=1, examples_per_epoch=64, sounds=60, simulated_sites=8
    )
    bundle_path = tmp_path / "recorded.dasedge"

    result = run_export(
        "perimeter",
        f"--data={tmp_path}",
        f"--out={bundle_path}",
        "--rate=250",
        "--spacing=5",
        "--set=targets=['digging', 'walking']",
        *training_options,
    )

    assert result.returncode == 0, result.stderr
    assert "short.npy: the file holds 5 s" in caplog.text
    assert load_model(bundle_path).manifest.quality["test_recall"] == 1
    assert_fine_tuned_from(bundle_path, "perimeter")


def test_training_from_random_weights_on_simulated_data_detects_machinery(tmp_path):
    training_options = format_training_options(
        epochs=5,
        examples_per_epoch=192,
        sounds=80,
        simulated_sites=6,
        validation_examples=48,
        lowest_thresholds="{digging=0.7,machinery=0.5,walking=0.7}",
    )
    bundle_path = tmp_path / "simulated.dasedge"

    network_options = ["--set=network.widths=[8,12,16,12]", "--set=network.memory_layers=4"]

    result = run_export("perimeter", "--out", bundle_path, *training_options, *network_options)

    assert result.returncode == 0, result.stderr
    assert "starting from" not in result.stderr
    model = load_model(bundle_path)
    line = Line(60, spacing_m=5, rate_hz=1000, seed=3)
    engine_samples = simulate_line_samples(line, 60, ("engine", 150, 15, 45, 25))
    engine_alarms = detect_alarm_positions(model, engine_samples, line)
    assert expect_alarm_near("machinery", 150, tolerance_m=20) in engine_alarms
    assert detect_alarm_positions(model, simulate_line_samples(line, 60), line) == []
