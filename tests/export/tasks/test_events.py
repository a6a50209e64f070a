"""Exports `events` from class directories and for a site, to test the whole task."""

import numpy as np

from calibration.data.labels import BACKGROUND
from calibration.data.simulated_events import iter_simulated_noises, write_clips
from edge import load_model
from edge.simulate.events import SurfaceLine, make_surface_event
from tests.export.checks import assert_fine_tuned_from, assert_fully_delegated_int8, run_export
from tests.helpers import detect_alarms, export_labelled_alarm_clips


def test_export_trains_on_class_directories_without_background(tmp_path):
    data_directory = tmp_path / "data"
    for kind in ("knocking", "watering"):
        noises = iter_simulated_noises(seed=len(kind), site_count=20, shape=(1024, 5), rate_hz=1000)
        write_clips(
            data_directory / f"{kind} 类",
            seed=0,
            noises=noises,
            sample_count=1024,
            rate_hz=1000,
            kinds=(kind,),
        )
    bundle_path = tmp_path / "custom.dasedge"

    result = run_export(
        "events",
        f"--data={data_directory}",
        f"--out={bundle_path}",
        "--set=training.epochs=6",
        "--set=training.examples_per_epoch=512",
        "--rate=1000",
    )

    assert result.returncode == 0, result.stderr
    assert f"no {BACKGROUND}" in result.stderr
    manifest = load_model(bundle_path).manifest
    assert manifest.labels == ("knocking 类", "watering 类")
    assert manifest.quality["validation_accuracy"] > 0.7
    assert_fully_delegated_int8(bundle_path)


def test_export_fine_tunes_on_site_background_and_labelled_clips(tmp_path):
    line = SurfaceLine(12, 2000, seed=4)
    background_path = tmp_path / "night.npy"
    np.save(background_path, line.build_scene(64).samples())
    nuisance = make_surface_event("watering", channel=3, start_s=3, duration_s=4, level_db=22)
    nuisance_samples = line.build_scene(10, [nuisance]).samples()
    clip_directory = export_labelled_alarm_clips(
        tmp_path / "state", "events", [nuisance_samples], 2000
    )
    bundle_path = tmp_path / "site.dasedge"

    result = run_export(
        "events",
        f"--background={background_path}",
        f"--data={clip_directory}",
        f"--out={bundle_path}",
        "--rate=2000",
        "--spots=1",
        "--set=training.site_epochs=1",
        "--set=training.examples_per_epoch=512",
        "--set=training.simulated_sites=10",
        "--set=training.site_learning_rate=2e-4",
    )

    assert result.returncode == 0, result.stderr
    assert_fine_tuned_from(bundle_path, "events")

    threat = make_surface_event("shaking", channel=6, start_s=3, duration_s=4, level_db=22)
    threat_samples = line.build_scene(10, [threat]).samples()
    alarms = detect_alarms(load_model(bundle_path), threat_samples, rate_hz=2000)
    assert {alarm.label for alarm in alarms} == {"shaking"}
