"""Exports `tunnel` from labelled recordings and for a site, to test the whole task."""

import subprocess

import numpy as np
import soundfile

from edge import load_model
from edge.simulate.noise import generate_machinery_noise
from edge.simulate.tunnel import tunnel_scene
from tests.export.checks import (
    SHORT_TRAINING_OPTIONS,
    assert_fine_tuned_from,
    assert_fully_delegated_int8,
    run_export,
)
from tests.helpers import (
    detect_alarms,
    export_labelled_alarm_clips,
    list_alarm_starts,
)

SMALL_SIMULATION_OPTIONS = ["--set=training.simulated_sites=20", "--set=training.sounds=200"]


def write_labelled_recordings(directory):
    """Write one recording for each of 12 simulated sites, and a `labels.csv` of their events."""
    label_rows = ["file,label,start_s,end_s,group"]
    for site_index in range(12):
        scene = tunnel_scene(100 + site_index, duration_s=50, channels=1)
        file_name = f"{site_index}.flac"
        soundfile.write(directory / file_name, scene.samples(), 4000)
        label_rows += [
            f"{file_name},{event.label},{event.start_s},{event.end_s},site{site_index}"
            for event in scene.truth
        ]
    (directory / "labels.csv").write_text("\n".join(label_rows))


def test_bundle_trained_on_labelled_recordings_detects_blows(tmp_path, samples, legacy_python):
    write_labelled_recordings(tmp_path)
    bundle_path = tmp_path / "new/site.dasedge"

    result = run_export(
        "tunnel",
        f"--data={tmp_path}",
        f"--out={bundle_path}",
        *SHORT_TRAINING_OPTIONS,
        *SMALL_SIMULATION_OPTIONS,
    )

    assert result.returncode == 0, result.stderr
    assert "4/4" in result.stderr  # The progress bar reached the last epoch.
    model = load_model(bundle_path)
    assert not model.manifest.trained_on.simulated
    assert model.manifest.quality["validation_recall"] == 1
    assert len(list_alarm_starts(detect_alarms(model, samples))) in (2, 3, 4)
    assert_fully_delegated_int8(bundle_path)

    load_script = f"import edge; edge.load_model('{bundle_path}')"
    subprocess.run([legacy_python, "-c", load_script], check=True)


def test_export_fine_tunes_on_site_background_and_labelled_clips(tmp_path, samples):
    rng = np.random.default_rng(0)
    noise = np.stack([generate_machinery_noise(rng, 8000 * 70, 8000) for _ in range(3)], axis=1)
    background_path = tmp_path / "night.flac"
    soundfile.write(background_path, noise / 10, 8000)
    clip_directory = export_labelled_alarm_clips(
        tmp_path / "state", "tunnel", [samples], 4000, true_labels=["hammer"]
    )
    bundle_path = tmp_path / "site.dasedge"

    result = run_export(
        "tunnel",
        f"--background={background_path}",
        f"--data={clip_directory}",
        f"--out={bundle_path}",
        "--spots=1",
        "--set=training.examples_per_epoch=512",
        *SMALL_SIMULATION_OPTIONS,
    )

    assert result.returncode == 0, result.stderr
    assert "per sensor per day" in result.stderr
    assert "3 -> 3 of 3" in result.stdout
    assert_fine_tuned_from(bundle_path, "tunnel")
    assert len(list_alarm_starts(detect_alarms(load_model(bundle_path), samples))) == 3
