"""Tests of the benchmark harness: targets, graph counts, timing bundles and the machine's state."""

from bench.harness.machine import describe_machine
from bench.harness.network_runners import STREAM_CELL_COUNT, make_float_runner
from bench.harness.rows import Row
from bench.harness.timed_models import (
    ONNX_PARAMETERS_KEY,
    PAPER_RECIPES,
    TIMING_DIRECTORY,
    load_timed_model,
)
from edge.model.loading import list_shipped_models
from export.networks.layers import count_flops, count_parameters
from export.tasks.registry import load_recipe
from tests.helpers import assert_one_line_error, run_command


def test_row_reports_whether_its_target_is_met():
    rows = [
        Row("missed", 1, "x", "", at_least=2),
        Row("met", 1, "s", "", under=2),
        Row("no target", 1, "", ""),
    ]
    assert [row.is_target_met for row in rows] == [False, True, None]
    assert [row.format_cells()[2] for row in rows] == ["2+: MISSED", "under 2: met", ""]


def test_graph_and_pytorch_counts_match_manifest_for_every_recipe():
    for name in (*list_shipped_models(), *PAPER_RECIPES):
        timed_model = load_timed_model(name)
        manifest = timed_model.model.manifest
        recipe = load_recipe(name)
        network = recipe.new_network()

        assert timed_model.graph_counts.flops == manifest.window_flops
        assert count_flops(network, recipe.front_end.feature_shape) == manifest.window_flops
        assert timed_model.timing_bundle.arrays[ONNX_PARAMETERS_KEY] == manifest.parameters
        assert count_parameters(network) == manifest.parameters


def test_float_runner_scores_as_many_cells_as_the_int8_runner():
    outputs = make_float_runner(load_timed_model("perimeter"))()
    assert {output.shape[1] for output in outputs} == {STREAM_CELL_COUNT}


def test_daemon_rejects_timing_bundle():
    bundle_path = TIMING_DIRECTORY / "aecnn-paper.timing"
    assert_one_line_error(run_command("edge-daemon", "run", "--model", bundle_path), "timing only")


def test_machine_description_is_read_from_system_files(tmp_path):
    contents_by_path = {
        "proc/device-tree/model": "A board\0",
        "sys/class/thermal/thermal_zone0/temp": "81200\n",
        "sys/devices/platform/soc/soc:firmware/get_throttled": "10004\n",
    }
    for relative_path, content in contents_by_path.items():
        (tmp_path / relative_path).parent.mkdir(parents=True)
        (tmp_path / relative_path).write_text(content)

    description = describe_machine(tmp_path)
    assert description["board"] == "A board"
    assert description["temperature"] == "81 C"
    assert description["throttling"] == "throttled, under-voltage since boot"
