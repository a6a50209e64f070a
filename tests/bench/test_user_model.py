"""Tests of `edge-bench` with a user's model: no targets, equal work, and reasons for skipped parts.

Each bundle is a shipped one with a modified manifest, so no test trains a network.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace

from bench.command import main
from bench.harness import durations
from bench.harness.network_runners import make_network_input, make_network_runner
from bench.harness.onnx_model import load_onnx_model
from bench.harness.timed_models import load_timed_model
from edge.core.errors import BundleError
from edge.model.bundle import FLOAT_GRAPH_KEY, Bundle, read_bundle, write_bundle
from edge.model.loading import find_bundle
from edge.model.stream_network import FEATURES_INPUT_NAME
from export.networks.causal import CausalNetwork, HopStep
from export.networks.layers import as_network_input
from export.networks.streaming import compute_step_inputs
from export.quantise.convert import map_step_inputs_by_name, to_onnx
from export.tasks.registry import load_recipe
from tests.helpers import parse_records


@pytest.fixture(autouse=True)
def shorten_timings(monkeypatch):
    monkeypatch.setattr(durations, "TIME_BUDGET_S", 0.01)


def write_user_bundle(directory, shipped_name, float_graph=None, **manifest_changes):
    """Write a renamed copy of a shipped bundle, which has a float graph only if one is given."""
    bundle = read_bundle(find_bundle(shipped_name))
    arrays = {key: array for key, array in bundle.arrays.items() if key != FLOAT_GRAPH_KEY}
    if float_graph is not None:
        arrays[FLOAT_GRAPH_KEY] = float_graph
    manifest = replace(bundle.manifest, name="own", **manifest_changes)
    path = directory / "own.dasedge"
    write_bundle(Bundle(manifest, bundle.tflite, arrays), path)
    return path


def write_onnx_graph(bundle_path, shipped_name, logit_offset=0):
    """Write the ONNX graph of the bundle's float weights, with `logit_offset` added to a bias."""
    model = load_timed_model(str(bundle_path)).model
    weights = {
        key.removeprefix("weights/"): torch.from_numpy(array)
        for key, array in model.bundle.arrays.items()
        if key.startswith("weights/")
    }
    network = load_recipe(shipped_name).new_network().eval()
    network.load_state_dict(weights)
    *_, last_bias = network.parameters()
    last_bias.data[-1] += logit_offset

    features = make_network_input(model)
    if isinstance(network, CausalNetwork):
        features = features.reshape(1, -1, *features.shape[2:])
        step_inputs = compute_step_inputs(network, features, np.zeros((1, 1), int))
        graph = to_onnx(HopStep(network), map_step_inputs_by_name(step_inputs))
    else:
        inputs = {FEATURES_INPUT_NAME: as_network_input(torch.from_numpy(features))}
        graph = to_onnx(network, inputs)
    bundle_path.with_suffix(".onnx").write_bytes(graph)


def run_bench(bundle_path, *options):
    result = CliRunner().invoke(main, [f"--model={bundle_path}", *options], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def read_values_by_label(result):
    return {row["what"].strip(): row["value"] for row in parse_records(result.stdout, "row")}


def test_only_an_unmodified_copy_counts_as_a_shipped_model(tmp_path):
    copy_path = shutil.copy(find_bundle("tunnel"), tmp_path)
    assert not load_timed_model(copy_path).is_user_model
    assert load_timed_model(str(write_user_bundle(tmp_path, "tunnel"))).is_user_model


def test_reports_contain_no_target_and_no_claim(tmp_path, monkeypatch):
    # For the shipped model, the `quality` part has three targets.
    monkeypatch.setattr("bench.events.quality.TRIALS_PER_KIND", 10)
    bundle_path = write_user_bundle(tmp_path, "events")
    options = ["--quick", "--only=quality", "--only=peers", "--only=claims", f"--out={tmp_path}"]
    result = run_bench(bundle_path, *options)

    reports = [(tmp_path / name).read_text() for name in ("figures.md", "report.html")]
    for report in (result.stdout, *reports):
        assert "Alarms on 1 background clips" in report
        for text in ("Target", ": met", "MISSED", "paper", "fastest peer"):
            assert text not in report

    _, *rows = json.loads((tmp_path / "results.json").read_text())
    assert {(row["type"], row["at_least"], row["under"], row["met"]) for row in rows} == {
        ("row", None, None, None)
    }


@pytest.mark.parametrize("shipped_name", ["events", "tunnel", "perimeter"])
def test_onnx_runtime_runs_the_same_network_on_the_same_input(tmp_path, shipped_name):
    bundle_path = write_user_bundle(tmp_path, shipped_name)
    write_onnx_graph(bundle_path, shipped_name)

    timed_model = load_timed_model(str(bundle_path))
    onnx_logits = make_network_runner(load_onnx_model(timed_model))()
    assert onnx_logits.shape == make_network_runner(timed_model.model)().shape

    result = run_bench(bundle_path, "--only=peers", "--json")
    values = read_values_by_label(result)
    assert values["speed-up of int8 over this runtime"] == pytest.approx(
        values["Network alone, ONNX Runtime, float32"] / values["Network alone, dasedge, int8"]
    )
    assert "Network alone, LiteRT, float32" not in values


def test_onnx_file_of_another_network_is_rejected(tmp_path):
    bundle_path = write_user_bundle(tmp_path, "events")
    timed_model = load_timed_model(str(bundle_path))
    with pytest.raises(BundleError, match=r"own\.onnx does not exist"):
        load_onnx_model(timed_model)

    bundle_path.with_suffix(".onnx").write_text("not a graph")
    with pytest.raises(BundleError, match="cannot run on the bundle's features"):
        load_onnx_model(timed_model)

    write_onnx_graph(bundle_path, "events", logit_offset=10)
    with pytest.raises(BundleError, match="its outputs differ by"):
        load_onnx_model(timed_model)


def test_float_row_uses_the_graph_in_the_bundle(tmp_path):
    float_graph = load_timed_model("events").timing_bundle.arrays[FLOAT_GRAPH_KEY]
    result = run_bench(write_user_bundle(tmp_path, "events", float_graph), "--only=peers", "--json")
    assert read_values_by_label(result)["Network alone, LiteRT, float32"] > 0


@pytest.mark.parametrize(
    ("shipped_name", "part_name", "expected_reason"),
    [
        ("events", "claims", "apply only to the papers' recipes"),
        ("events", "rotation", "does not measure the given bundle"),
        ("events", "vehicles", "not defined for a model with the stacked-bands front end"),
        ("events", "quality", "the model's labels are class-0"),
        ("tunnel", "live", "the simulated clips have the label hammer"),
        ("perimeter", "choice", "the workload has events labelled digging"),
    ],
)
def test_inapplicable_part_is_skipped(tmp_path, caplog, shipped_name, part_name, expected_reason):
    label_count = len(read_bundle(find_bundle(shipped_name)).manifest.labels)
    # The self-test of a stateful model depends on which label is `machinery`.
    thresholds = {f"class-{index}": 0.5 for index in range(label_count)}
    if shipped_name != "events":
        thresholds = {key.replace("class-1", "machinery"): 0.5 for key in thresholds}
    bundle_path = write_user_bundle(tmp_path, shipped_name, thresholds=thresholds)

    result = run_bench(bundle_path, f"--only={part_name}")
    (message,) = (line for line in caplog.messages if f"Skipped {part_name}:" in line)
    assert expected_reason in message
    assert "Measuring" not in result.stderr


@pytest.mark.parametrize("part_name", ["quiet", "quality"])
def test_part_with_an_unsupported_sample_rate_is_skipped(tmp_path, caplog, part_name):
    front_end = replace(read_bundle(find_bundle("perimeter")).manifest.front_end, min_rate_hz=1000)
    bundle_path = write_user_bundle(tmp_path, "perimeter", front_end=front_end)
    run_bench(bundle_path, "--quick", f"--only={part_name}")
    assert f"Skipped {part_name}: the model cannot process the workload" in caplog.text
    assert "needs at least 1000 Hz" in caplog.text


def test_part_that_lacks_an_option_is_an_error(tmp_path):
    bundle_path = write_user_bundle(tmp_path, "perimeter")
    result = CliRunner().invoke(main, [f"--model={bundle_path}", "--only=street"])
    assert result.exit_code != 0
    assert "--only street needs --data" in result.stderr
