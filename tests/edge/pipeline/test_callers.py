"""Tests that scans, `score_windows` and the console get their results from the same pipeline."""

import msgspec
import numpy as np
import pytest

import edge
from edge.console.evidence import build_evidence_view
from edge.model.manifest import ChannelThreshold
from edge.pipeline.site_context import SiteContext
from edge.recordings.clip import Clip
from edge.scan import plan, tasks
from edge.scan.scan import Scan
from edge.simulate.line import Line
from tests.edge.harness import write_clip_segments
from tests.helpers import (
    filter_alarm_starts,
    filter_by_type,
    parse_records,
    run_command,
    simulate_line_samples,
)

RATE_HZ = 500
LINE = Line(64, 5, RATE_HZ, seed=2)


@pytest.fixture(scope="module")
def engine_samples():
    return simulate_line_samples(LINE, 120, ("engine", 160, 25, 60, 25))


def list_ten_second_ranges(gap_samples=0):
    return [(start, start + 5000 - gap_samples) for start in range(0, 60_000, 5000)]


def list_fault_changes(records):
    return [(fault["kind"], fault["state"]) for fault in filter_by_type(records, "fault")]


@pytest.mark.parametrize("gap_samples", [0, 20])
def test_scan_joins_consecutive_files_by_default(tmp_path, engine_samples, gap_samples):
    write_clip_segments(tmp_path, engine_samples, RATE_HZ, 5, list_ten_second_ranges(gap_samples))

    def scan_for_labels(*options):
        result = run_command(
            "edge-daemon", "scan", tmp_path, "--model=perimeter", "--json", *options
        )
        return [alarm["label"] for alarm in filter_alarm_starts(parse_records(result.stdout))]

    assert scan_for_labels() == ["machinery"]
    assert "machinery" not in scan_for_labels("--separate")


def test_scan_joins_each_recorder_separately_and_no_distant_file(
    tmp_path, perimeter, engine_samples
):
    ranges = [(0, 5000), (5000, 10_000), (30_000, 35_000)]
    write_clip_segments(tmp_path / "east", engine_samples, RATE_HZ, 5, ranges)
    write_clip_segments(tmp_path / "west", -engine_samples, RATE_HZ, 5, ranges[:2])
    scan = Scan(perimeter, [tmp_path])
    assert list_fault_changes(list(scan.iter_reports())) == []

    directories = [[part.info.path.parent.name for part in parts] for parts in scan.streams]
    assert sorted(directories) == [["east"], ["east", "east"], ["west", "west"]]


@pytest.mark.parametrize("file_count", [1, 12])
def test_scan_reports_when_and_where_the_fibre_is_cut(
    tmp_path, perimeter, engine_samples, file_count
):
    samples = engine_samples.copy()
    samples[20 * RATE_HZ : 50 * RATE_HZ, 40:] = 0
    ranges = list_ten_second_ranges() if file_count > 1 else [(0, len(samples))]
    write_clip_segments(tmp_path, samples, RATE_HZ, 5, ranges)
    faults = filter_by_type(list(Scan(perimeter, [tmp_path]).iter_reports()), "fault")

    opening, clearing = (fault for fault in faults if fault["kind"] == "fibre_cut")
    assert "channel 40 (200 m)" in opening["message"]
    assert (opening["state"], opening["start_s"]) == ("open", pytest.approx(25, abs=1))
    assert (clearing["state"], clearing["start_s"]) == ("clear", pytest.approx(51, abs=1))
    assert opening["file"].endswith("97.npz" if file_count > 1 else "99.npz")


def test_faults_depend_neither_on_chunks_nor_on_resuming(
    tmp_path, perimeter, engine_samples, monkeypatch
):
    samples = engine_samples.copy()
    samples[:, 4:14] = np.random.default_rng(0).integers(-9000, 9000, (len(samples), 10))
    samples[45_000:] = samples[10_000:25_000]
    write_clip_segments(tmp_path / "line", samples, RATE_HZ, 5, [(0, len(samples))])
    expected_records = list(Scan(perimeter, [tmp_path / "line"]).iter_reports())
    assert list_fault_changes(expected_records) == [
        ("not_commissioned", "open"),
        ("not_watching", "open"),
        ("not_watching", "update"),
    ]

    monkeypatch.setattr(tasks, "SPLIT_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(tasks, "TASK_BYTES", 1)
    monkeypatch.setattr(plan, "MAX_CHUNK_HOPS", 20)
    for _ in range(20):
        scan = Scan(perimeter, [tmp_path / "line"], is_continuous=True, cache_directory=tmp_path)
        scan.stop()  # Each run completes one more task.
        records = list(scan.iter_reports())
        if not scan.is_interrupted:
            break
    assert scan.resumed_task_count >= 3
    assert records == expected_records


def test_score_windows_marks_a_cut_and_applies_channel_thresholds(perimeter, engine_samples):
    threshold = ChannelThreshold(
        label="machinery", first_channel=28, last_channel=36, threshold=0.999
    )
    manifest = msgspec.structs.replace(
        perimeter.manifest, channel_thresholds=(threshold,), line_channels=64
    )
    samples = engine_samples.copy()
    samples[60 * RATE_HZ :, 50:] = 0
    result = edge.score_windows(perimeter.with_manifest(manifest), samples, RATE_HZ, 5)

    expected_thresholds = np.tile(list(manifest.thresholds.values()), (64, 1))
    expected_thresholds[28:37, manifest.labels.index("machinery")] = 0.999
    np.testing.assert_allclose(result.thresholds, expected_thresholds)
    assert result.is_valid[(result.time_s > 5) & (result.time_s < 59)].all()
    assert not result.is_valid[result.time_s > 62, 50:].any()
    assert result.faults[0]["kind"] == "fibre_cut"


def test_evidence_uses_the_site_head_and_threshold_of_the_clips_position(perimeter, engine_samples):
    def open_stream_with_site_head(*arguments):
        network = perimeter.open_stream(*arguments)
        # The site head's three outputs ignore everything.
        return lambda features: np.pad(
            network(features), ((0, 0), (0, 0), (0, 3)), constant_values=-9
        )

    threshold = ChannelThreshold(
        label="machinery", first_channel=500, last_channel=599, threshold=0.9
    )
    manifest = msgspec.structs.replace(
        perimeter.manifest,
        channel_thresholds=(threshold,),
        site_head_ranges=((500, 599),),
        line_channels=1000,
    )
    model = type(perimeter)(manifest=manifest, open_stream=open_stream_with_site_head)

    def score_clip(first_channel):
        clip = Clip(
            engine_samples[: 60 * RATE_HZ],
            RATE_HZ,
            5,
            first_channel=first_channel,
            line_channels=1000,
        )
        alarm = {"id": 1, "channel": first_channel + 32, "start_s": 25, "end_s": 60}
        scores = build_evidence_view(clip, alarm, model, SiteContext())["scores"]
        return max(scores["labels"]["machinery"]), scores["thresholds"]["machinery"]

    assert score_clip(510) == (0, 0.9)
    base_score, base_threshold = score_clip(0)
    assert base_score > base_threshold == pytest.approx(manifest.thresholds["machinery"], abs=1e-5)
