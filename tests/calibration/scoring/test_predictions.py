"""Tests the predictions file and the error list of `edge-calibrate evaluate`.

The command runs in this process, so that a model with other thresholds can replace the float model.
"""

import csv
import json
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from calibration import command
from calibration.data.labels import Span
from calibration.data.layouts import merge_data_sets, open_data_set
from calibration.scoring.evaluate import evaluate, file_cases
from edge import load_model, score_windows
from edge.model.bundle import FLOAT_GRAPH_KEY, write_bundle
from edge.simulate.line import Line
from tests.helpers import simulate_line_samples

LINE_OPTIONS = ["--model=perimeter", "--rate=250", "--spacing=5"]
UNREACHABLE_THRESHOLD = 1 - 1e-12


def run_evaluate(data_directory, *options):
    arguments = ["evaluate", "--data", data_directory, *options]
    return CliRunner().invoke(command.main, list(map(str, arguments)), catch_exceptions=False)


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def write_noise_clips(data_directory, relative_paths):
    for seed, relative_path in enumerate(relative_paths):
        path = data_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.random.default_rng(seed).standard_normal((4000, 1)))


def write_shipped_bundle(path, name, float_graph):
    """Write the shipped bundle `name` with `float_graph`, or without one if that is None."""
    bundle = load_model(name).bundle
    arrays = {key: array for key, array in bundle.arrays.items() if key != FLOAT_GRAPH_KEY}
    if float_graph is not None:
        arrays[FLOAT_GRAPH_KEY] = np.frombuffer(float_graph, np.uint8)
    write_bundle(replace(bundle, arrays=arrays), path)


def disable_label(model, label):
    thresholds = model.manifest.thresholds | {label: UNREACHABLE_THRESHOLD}
    return model.with_manifest(msgspec.structs.replace(model.manifest, thresholds=thresholds))


@pytest.fixture(scope="module")
def line_directory(tmp_path_factory):
    """A recording with labelled digging, unlabelled digging and walking, and a harmless span."""
    directory = tmp_path_factory.mktemp("line")
    samples = simulate_line_samples(
        Line(100, spacing_m=5, rate_hz=250, seed=1),
        70,
        ("hand digging", 80, 15, 20, 25),
        ("hand digging", 400, 40, 20, 25),
        ("walking", 240, 40, 20, 30),
    )
    np.save(directory / "a.npy", samples)
    (directory / "labels.csv").write_text(
        "file,label,start_s,end_s,start_m,end_m\n"
        "a.npy,digging,15,35,70,90\n"
        "a.npy,rain,15,35,300,350\n"
    )
    return directory


@pytest.mark.parametrize("disabled_precision", ["float", "int8"])
def test_rows_match_the_summary_if_only_one_precision_raises_an_alarm(
    line_directory, tmp_path, monkeypatch, perimeter, disabled_precision
):
    models = {"float": perimeter, "int8": perimeter}
    models[disabled_precision] = disable_label(perimeter, "walking")
    monkeypatch.setattr(command, "load_model", lambda _: models["int8"])
    monkeypatch.setattr(command, "load_float_model", lambda _: models["float"])
    path = tmp_path / "predictions.csv"

    result = run_evaluate(line_directory, *LINE_OPTIONS, "--predictions", path, "--json")

    rows = read_rows(path)
    confusion = json.loads(result.stdout)["confusion"]
    summary_counts = Counter()
    for (expected_index, predicted_index), count in np.ndenumerate(confusion["counts"]):
        pair = (confusion["classes"][expected_index], confusion["classes"][predicted_index])
        summary_counts[pair] = count
    int8_rows = [row for row in rows if row["int8_prediction"]]
    assert Counter((row["expected"], row["int8_prediction"]) for row in int8_rows) == summary_counts

    digging_row, rain_row, *alarm_rows = rows
    assert list(digging_row.values())[:10] == (
        [
            "a.npy",
            "span",
            "15.0",
            "35.0",
            "70.0",
            "90.0",
            "digging",
            "digging",
            "digging",
            "digging",
        ]
    )
    # The harmless span is simultaneous with the digging, and precedes the other events.
    threshold = perimeter.manifest.thresholds["digging"]
    assert (rain_row["label"], rain_row["expected"]) == ("rain", "background")
    assert float(rain_row["int8_score_digging"]) < threshold
    assert float(digging_row["int8_score_digging"]) > threshold

    walking_row, shared_row = sorted(alarm_rows, key=lambda row: float(row["start_m"]))
    assert (shared_row["kind"], shared_row["label"]) == ("alarm", "")
    assert shared_row["float_prediction"] == shared_row["int8_prediction"] == "digging"
    for precision in models:
        expected_prediction = "" if precision == disabled_precision else "walking"
        assert walking_row[f"{precision}_prediction"] == expected_prediction
        assert float(walking_row[f"{precision}_score_walking"]) > 0.5


def test_older_bundle_writes_relative_paths_and_scores_without_float_columns(tmp_path):
    data_directory = tmp_path / "data"
    relative_paths = ["=1+1/a.npy", "background/北京/a.npy", "background/南京/a.npy"]
    write_noise_clips(data_directory, relative_paths)
    bundle_path = tmp_path / "old.dasedge"
    write_shipped_bundle(bundle_path, "events", float_graph=None)
    path = tmp_path / "predictions.csv"

    result = run_evaluate(
        data_directory, "--model", bundle_path, "--rate=4000", "--predictions", path
    )

    assert "has no float32 network" in result.stderr
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    rows = read_rows(path)
    assert [row["file"] for row in rows] == ["'=1+1/a.npy", *relative_paths[1:]]
    assert rows[0]["label"] == "'=1+1"
    for row, relative_path in zip(rows, relative_paths, strict=True):
        assert (row["kind"], row["start_s"], row["int8_prediction"]) == ("clip", "", "background")
        assert {value for name, value in row.items() if name.startswith("float")} == {""}
        windows = score_windows(bundle_path, np.load(data_directory / relative_path), 4000)
        scores = [float(row[f"int8_score_{label}"]) for label in windows.labels]
        assert scores == pytest.approx(np.nanmax(windows.scores, axis=(0, 1)), abs=1e-6)


@pytest.mark.parametrize(
    ("output_name", "expected_message"),
    [("file/out.csv", "cannot write"), ("labels.csv", "expected another file name")],
)
def test_invalid_output_path_fails_before_the_data_is_read(tmp_path, output_name, expected_message):
    (tmp_path / "file").touch()
    result = run_evaluate(tmp_path / "missing", "--predictions", tmp_path / output_name)
    assert result.exit_code == 1
    assert expected_message in result.stderr


@pytest.mark.parametrize("model_name", ["events", "tunnel"])
def test_corrupt_float_graph_is_a_one_line_error(tmp_path, model_name):
    write_noise_clips(tmp_path, ["background/a.npy"])
    bundle_path = tmp_path / "corrupt.dasedge"
    write_shipped_bundle(bundle_path, model_name, float_graph=b"not a flatbuffer")
    path = tmp_path / "predictions.csv"

    result = run_evaluate(tmp_path, "--model", bundle_path, "--rate=4000", "--predictions", path)

    assert "the float32 network is invalid" in result.stderr.splitlines()[-1]
    assert not path.exists()


def test_text_output_lists_twenty_errors_and_counts_the_others(tmp_path):
    write_noise_clips(tmp_path, [f"digging/site-{index:02}/a.npy" for index in range(22)])

    output = run_evaluate(tmp_path, "--rate=4000").stdout

    assert "Errors: 22" in output
    assert "| digging/site-19/a.npy | digging  | background |" in output
    assert "site-20" not in output
    assert "2 more error(s)" in output


def test_outcome_name_has_the_data_set_prefix_and_the_time_in_the_file(line_directory, perimeter):
    data_set = open_data_set(line_directory, rate_hz=250, spacing_m=5)
    merged_data_set = merge_data_sets([data_set, replace(data_set, name="other")])
    partition = replace(
        merged_data_set.train[1], spans=(Span("digging", 2, 4),), sample_range=range(250, 3000)
    )

    score = evaluate(perimeter, file_cases(perimeter, [partition], merged_data_set))

    assert score.outcomes[0].name == "other/a.npy at 3 s"
