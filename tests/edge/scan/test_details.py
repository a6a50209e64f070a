"""Tests the scores and the plot data that a scan collects while it reads its files."""

from pathlib import Path

import numpy as np
import pytest

import edge
from edge.recordings.recording import FileOptions
from edge.scan import plan, tasks
from edge.scan.plot_data import WaterfallReducer
from edge.scan.scan import Scan
from edge.scan.scores_file import write_scores
from edge.simulate.line import Line

RATE_HZ = 1000
SPACING_M = 5


@pytest.fixture(scope="module")
def samples():
    line = Line(60, SPACING_M, RATE_HZ, seed=5)
    digging = line.event("hand digging", position_m=200, start_s=20, length_s=25, level_db=25)
    return line.scene(50, [digging]).samples()


@pytest.fixture
def run_scan(tmp_path, samples, perimeter, monkeypatch):
    np.save(tmp_path / "line.npy", samples)
    monkeypatch.setattr(tasks, "SPLIT_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(tasks, "TASK_BYTES", 1)
    monkeypatch.setattr(plan, "MAX_CHUNK_HOPS", 8)

    def run(should_stop=False):
        scan = Scan(
            perimeter,
            [tmp_path / "line.npy"],
            FileOptions(RATE_HZ, SPACING_M),
            cache_directory=tmp_path / "cache",
            should_keep_scores=True,
            plotted_stream_count=1,
        )
        if should_stop:
            scan.stop()
        return scan, list(scan.iter_reports())

    return run


def test_resumed_scan_writes_the_scores_of_score_windows(run_scan, perimeter, samples, tmp_path):
    run_scan(should_stop=True)
    scan, _ = run_scan()
    assert scan.resumed_task_count == 1

    (tmp_path / "line.npy").unlink()
    write_scores(perimeter, scan, None, tmp_path / "scores.npz")

    expected = edge.score_windows(perimeter, samples, RATE_HZ, SPACING_M)
    arrays = np.load(tmp_path / "scores.npz")
    for name in ("scores", "time_s", "is_valid"):
        np.testing.assert_array_equal(arrays[name], getattr(expected, name))


def test_too_many_scores_do_not_stop_the_scan(run_scan, perimeter, tmp_path, monkeypatch):
    for module_name in ("scan", "scores_file"):
        monkeypatch.setattr(f"edge.scan.{module_name}.MAX_VALUES", 3000)
    scan, records = run_scan()

    assert records[-1]["alarms"] == 1
    with pytest.raises(edge.DasedgeError, match="at most 3,000 scores"):
        write_scores(perimeter, scan, None, tmp_path / "scores.npz")


def test_plot_data_covers_every_row_and_peaks_at_the_alarm(run_scan, perimeter):
    scan, records = run_scan()
    plot_data = scan.stream_details[0].plot_data
    assert len({row for row, _ in plot_data.level_rows}) > 1190

    label_index = perimeter.manifest.labels.index("digging")
    peaks = [(time_s, *peak[label_index]) for time_s, peak in plot_data.score_peaks]
    times_s, logits, thresholds, channels = np.transpose(peaks)
    assert times_s[logits >= thresholds].min() > 20
    assert abs(channels[logits.argmax()] - records[0]["channel"]) <= 2


def test_scores_include_the_windows_that_the_gate_rejects(tmp_path):
    model = edge.load_model(Path(__file__).parents[2] / "stored" / "tunnel-format-1.dasedge")
    samples = np.random.default_rng(0).standard_normal((40_000, 12), np.float32)
    np.save(tmp_path / "quiet.npy", samples)
    scan = Scan(model, [tmp_path / "quiet.npy"], FileOptions(4000), should_keep_scores=True)
    *_, summary = scan.iter_reports()
    write_scores(model, scan, None, tmp_path / "scores.npz")

    assert summary["windows_passed_gate"] < summary["windows"]
    expected = edge.score_windows(model, samples, 4000)
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npz")["scores"], expected.scores)


@pytest.mark.parametrize("seed", range(3))
def test_waterfall_does_not_depend_on_block_boundaries(samples, seed):
    whole = WaterfallReducer(RATE_HZ, len(samples))
    whole.add_samples(samples, 0)

    reducer = WaterfallReducer(RATE_HZ, len(samples))
    starts = np.unique([0, *np.random.default_rng(seed).integers(1, len(samples), 900)])
    for start_index, block in zip(starts, np.split(samples, starts[1:]), strict=True):
        reducer.add_samples(block, start_index)

    np.testing.assert_equal(dict(reducer.drain_rows()), dict(whole.drain_rows()))
