"""Exports `wpd-paper` from recordings, then scans and benchmarks it, to test the whole task."""

import logging
import subprocess

import numpy as np

from edge import load_model
from edge.simulate.ground import Ground
from edge.simulate.line import Line
from export.tasks.base import Job
from export.tasks.registry import load_recipe
from export.tasks.wpd import WpdTask
from tests.export.checks import assert_fully_delegated_int8, run_export
from tests.helpers import parse_records, run_command

RECORDING_OPTIONS = ["--rate=500", "--spacing=1.6"]


def write_labelled_recordings(directory):
    """Write five sites with the same soil, where digging and walking alternate, and labels."""
    label_rows = ["file,label,start_s,end_s,start_m,end_m,group"]
    for site_index in range(5):
        ground = Ground.generate_random(np.random.default_rng(0))
        line = Line(32, 1.6, 500, seed=site_index, ground=ground)
        events = [
            line.event(kind, position_m=25, start_s=19.2 * event_index, length_s=6.4, level_db=35)
            for event_index, kind in enumerate(["hand digging", "walking"] * 6)
        ]
        file_name = f"{site_index}.npy"
        np.save(directory / file_name, line.scene(230.4, events).samples())
        for event in events:
            start_s = event.start_s + 0.1
            end_s = event.end_s - 0.1
            label_rows.append(f"{file_name},{event.label},{start_s},{end_s},20,30,{site_index}")
    (directory / "labels.csv").write_text("\n".join(label_rows))


def test_cascade_trained_on_recordings_detects_two_labels(tmp_path, legacy_python):
    write_labelled_recordings(tmp_path)
    bundle_path = tmp_path / "paper.dasedge"

    result = run_export(
        "wpd-paper",
        f"--data={tmp_path}",
        f"--out={bundle_path}",
        *RECORDING_OPTIONS,
        "--set=targets=['digging','walking']",
        "--set=front_end.tile_channels=32",
        "--set=training.epochs=40",
        "--set=training.batch_size=8",
        "--set=tracking.hold_s=5",
        "--set=prefilter.components=[2,3]",
        "--set=prefilter.degrees=[1,2]",
    )

    assert result.returncode == 0, result.stderr
    for expected_text in ("walking prefilter: k=", "int8 network", "int8 cascade"):
        assert expected_text in result.stderr
    assert (tmp_path / "paper.prefilter.png").stat().st_size > 10_000
    quality = load_model(bundle_path).manifest.quality
    # A model that always predicts background has an accuracy of 0.67.
    assert quality["validation_cascade_accuracy"] > 0.9
    assert quality["validation_cascade_auc"] > 0.9
    assert_fully_delegated_int8(bundle_path)

    scan_command = [legacy_python, "-m", "edge", "scan", tmp_path / "0.npy"]
    scan_options = ["--model", bundle_path, *RECORDING_OPTIONS, "--json"]
    scan_output = subprocess.check_output([*scan_command, *scan_options], text=True)
    alarms = parse_records(scan_output, "alarm")
    assert {alarm["label"] for alarm in alarms} == {"digging", "walking"}
    summary = parse_records(scan_output)[-1]
    assert 0 < summary["windows_passed_gate"] < summary["windows"]

    bench_result = run_command("edge-bench", "--model", bundle_path, "--quick", "--only=speed")
    assert "Cascade's speed-up over the network alone" in bench_result.stdout


def test_trial_band_is_trained_and_scored_alone(tmp_path, caplog):
    caplog.set_level(logging.INFO, "export")
    overrides = [
        "front_end={length_samples=1600,stride_samples=1600,tile_channels=32}",
        "training={epochs=1,simulated_tiles=64}",
        "prefilter={components=[2],degrees=[1]}",
    ]
    job = Job(output_path=tmp_path / "unused.dasedge", trial_bands=(9,))
    task = WpdTask(load_recipe("wpd-paper", overrides), job, tmp_path)
    task.train_network()
    assert "band 9 alone, validation: accuracy" in caplog.text
    assert 9 not in task.recipe.front_end.bands
