"""Checks that dividing, resuming or distributing a scan does not change its records."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge import Detector, load_model
from edge.recordings.recording import FileOptions
from edge.scan import plan
from edge.scan.scan import Scan
from edge.simulate.scenes import SCENE_FACTORIES
from tests.edge.harness import write_clip_segments
from tests.helpers import extract_alarm_fields, parse_records, run_command


@pytest.mark.parametrize(
    ("model_name", "channel_count", "duration_s", "rate_hz"),
    [
        ("tunnel", 4, 30, 4000),
        ("tunnel", 4, 30, 4410),
        ("events", 40, 30, 4000),
        ("perimeter", 50, 200, 1000),
        ("perimeter", 50, 150, 625),
    ],
)
@settings(max_examples=2)
@given(data=st.data())
def test_chunked_scan_matches_sequential_detector(
    tmp_path_factory, monkeypatch, model_name, channel_count, duration_s, rate_hz, data
):
    # These values give the shortest chunks that the planner allows.
    monkeypatch.setattr(plan, "TARGET_CHUNK_TO_WARM_UP_RATIO", 3)
    monkeypatch.setattr(plan, "CHUNK_SAMPLES", 1)
    scene = SCENE_FACTORIES[model_name](1, duration_s=duration_s, channels=channel_count)
    directory = tmp_path_factory.mktemp("a")
    samples = scene.samples()
    model = load_model(model_name)
    split_strategy = st.sets(st.integers(1, len(samples) - 1), min_size=2, max_size=9)
    split_indices = sorted(data.draw(split_strategy))
    write_clip_segments(
        directory,
        samples,
        rate_hz=rate_hz,
        spacing_m=scene.spacing_m,
        sample_ranges=zip([0, *split_indices], [*split_indices, None], strict=True),
    )

    records = list(Scan(model, [directory], is_continuous=True, worker_count=2).iter_reports())

    detector = Detector(model, rate_hz, channel_count, scene.spacing_m)
    expected_alarms = detector.push(samples) + detector.finish()
    assert expected_alarms
    assert extract_alarm_fields(records) == [vars(alarm) for alarm in expected_alarms]
    summary = records[-1]
    assert summary["samples"] == len(samples)
    assert summary["windows"] == detector.windows.analysed


@pytest.fixture
def archive_directory(tmp_path, samples):
    """A directory of 70 short files, which a scan groups into three tasks."""
    for file_index in range(70):
        np.save(tmp_path / f"{file_index}.npy", samples[file_index * 100 :][:20_000])
    return tmp_path


@pytest.fixture
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run_scan(archive_directory, cache_directory, tunnel):
    """A function that scans the archive, and returns the records and the resumed task count."""

    def run(should_stop_after_one_task=False):
        def on_progress(_fraction):
            if should_stop_after_one_task:
                scan.stop()

        scan = Scan(
            tunnel,
            [archive_directory],
            FileOptions(rate_hz=4000),
            cache_directory=cache_directory,
            on_progress=on_progress,
        )
        records = list(scan.iter_reports())
        return records, scan.resumed_task_count

    return run


def test_scan_resumes_from_checkpoint_unless_file_changed(
    run_scan, archive_directory, cache_directory
):
    expected_records, _ = run_scan()

    records, _ = run_scan(should_stop_after_one_task=True)
    assert records[-2]["kind"] == "interrupted"
    _, resumed_task_count = run_scan(should_stop_after_one_task=True)
    assert resumed_task_count == 1
    records, resumed_task_count = run_scan()
    assert records == expected_records
    assert resumed_task_count == 2
    assert not any(cache_directory.iterdir())

    run_scan(should_stop_after_one_task=True)
    np.save(archive_directory / "3.npy", np.zeros((9000, 4)))
    _, resumed_task_count = run_scan()
    assert resumed_task_count == 0


def test_scan_ignores_checkpoint_from_release_0_3(run_scan, cache_directory):
    """Its task ids can match, but its results have other field names and would decode as empty."""
    run_scan(should_stop_after_one_task=True)
    (checkpoint_path,) = cache_directory.iterdir()
    saved_task = json.loads(checkpoint_path.read_text())
    old_results = [{"hits": [], "whole_steps": 20_000} for _ in saved_task["chunk_results"]]
    old_task = {"task": saved_task["task_id"], "found": old_results}
    checkpoint_path.write_text(f"{json.dumps(old_task)}\n")

    _, resumed_task_count = run_scan(should_stop_after_one_task=True)

    assert resumed_task_count == 0
    assert json.loads(checkpoint_path.read_text()) == saved_task


def test_dask_scan_matches_local_scan(archive_directory, tunnel):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        host="127.0.0.1",
        protocol="tcp://",
        n_workers=1,
        threads_per_worker=2,
        dashboard_address=None,
        processes=False,
    ) as cluster:
        options = ["--rate=4000", "--json", f"--scheduler={cluster.scheduler_address}"]
        result = run_command("edge-daemon", "scan", archive_directory, *options)

    local_scan = Scan(tunnel, [archive_directory], FileOptions(rate_hz=4000))
    assert parse_records(result.stdout) == list(local_scan.iter_reports())
