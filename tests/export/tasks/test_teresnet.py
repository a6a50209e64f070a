"""Exports `teresnet-paper` from the simulator and runs the bundle, to test the whole task."""

import subprocess

from edge import load_model
from tests.export.checks import SHORT_TRAINING_OPTIONS, assert_fully_delegated_int8, run_export


def test_export_without_data_trains_on_simulator_and_warns(tmp_path, legacy_python):
    bundle_path = tmp_path / "paper.dasedge"

    result = run_export(
        "teresnet-paper",
        f"--out={bundle_path}",
        "--set=training.learning_rate=0.003",
        *SHORT_TRAINING_OPTIONS,
    )

    assert result.returncode == 0, result.stderr
    assert "training on the simulator" in result.stderr
    quality = load_model(bundle_path).manifest.quality
    assert quality["validation_recall"] > 0.8
    assert quality["validation_precision"] > 0.8
    assert_fully_delegated_int8(bundle_path)

    demo_result = subprocess.run(
        [legacy_python, "-m", "edge", "demo", "--model", bundle_path, "--speed=20"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "simulated data only" in demo_result.stderr
    assert "found: alarm" in demo_result.stdout
