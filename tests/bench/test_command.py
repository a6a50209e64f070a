"""End-to-end tests of `edge-bench`, from its options to its records and reports.

The command runs in this process, so that the tests can reduce its workloads. The assertions are on
detection results, counts and the relations between rows, and never on this machine's speed.
"""

import json
import re

import pytest
from click.testing import CliRunner

from bench import suites
from bench.command import main
from bench.health import silent_failures
from bench.papers import teresnet, wpd
from bench.perimeter import channel_pooling
from bench.perimeter import live as line_live
from bench.perimeter import speed as line_speed
from bench.tunnel import live as point_live
from tests.helpers import parse_records, run_command


def run_bench(*options):
    """Run `edge-bench --json` with `options`, and return its standard output."""
    result = CliRunner().invoke(main, ["--json", *options], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def run_quick_parts(model_name, *part_names):
    """Run the named parts with `--quick`, and return the row records in order."""
    part_options = [f"--only={part_name}" for part_name in part_names]
    return parse_records(run_bench(f"--model={model_name}", "--quick", *part_options), "row")


def get_values(rows, label_pattern):
    """Return the values of the rows whose labels start with the regular expression."""
    return [row["value"] for row in rows if re.match(label_pattern, row["what"].strip())]


def get_row(rows, label):
    (row,) = (row for row in rows if row["what"].strip() == label)
    return row


def get_value(rows, label):
    return get_row(rows, label)["value"]


def assert_all_runtimes_are_timed(rows):
    for runtime_name in ("ours, int8", "LiteRT, float32", "ONNX Runtime", "PyTorch"):
        assert get_value(rows, f"Network alone, {runtime_name}") > 0


def test_point_sensor_quality_part_reports_accuracy(monkeypatch):
    monkeypatch.setattr(suites, "SIMULATED_SITE_COUNT", 4)
    rows = run_quick_parts("tunnel", "quality")

    assert get_row(rows, "Precision")["data"] == "simulated"
    assert get_value(rows, "Precision") >= 95
    assert get_value(rows, "Recall") >= 95

    (accuracy,) = get_values(rows, r"Accuracy on \d+ clips")
    assert accuracy >= 95
    assert get_values(rows, "Accuracy at gain") == [accuracy, accuracy]
    accuracies_in_noise = get_values(rows, "Accuracy with .* added at -6 dB")
    assert len(accuracies_in_noise) == 4
    assert min(accuracies_in_noise) >= 90


def test_point_sensor_peers_part_reports_consistent_speed_ups(monkeypatch):
    monkeypatch.setattr(suites, "SIMULATED_SITE_COUNT", 1)
    monkeypatch.setattr(teresnet, "PEER_WINDOW_COUNT", max(teresnet.BATCH_SIZES))
    rows = run_quick_parts("tunnel", "peers")
    assert_all_runtimes_are_timed(rows)

    our_throughput = get_value(rows, "Sensors per core, ours")
    torch_throughput = get_value(rows, "Sensors per core, paper's recipe, torch.stft + PyTorch")
    torch_row = get_row(rows, "Speed-up over torch.stft + PyTorch")
    assert torch_row["data"] == "simulated"
    assert torch_row["value"] > 0
    assert torch_row["value"] == pytest.approx(our_throughput / torch_throughput)

    peer_throughputs = get_values(rows, "Sensors per core, paper's recipe")
    assert len(peer_throughputs) == 3
    speed_up = get_value(rows, "Speed-up over the fastest peer")
    assert speed_up == pytest.approx(our_throughput / max(peer_throughputs))


def test_point_sensor_live_part_reports_detections_delays_and_memory(monkeypatch):
    monkeypatch.setattr(suites, "SIMULATED_SITE_COUNT", 1)
    monkeypatch.setattr(point_live, "LATENCY_TEST_DURATION_S", 80)
    rows = run_quick_parts("tunnel", "live")

    p99_row = get_row(rows, "Delay from blow to alarm output, p99")
    assert 0 < get_value(rows, "Delay from blow to alarm output, p50") <= p99_row["value"]
    counts_match = re.fullmatch(r"simulated: (\d+) of (\d+) blows \w+", p99_row["data"])
    detected_count, blow_count = map(int, counts_match.groups())
    assert blow_count >= point_live.SENSOR_COUNT
    assert 0.9 * blow_count <= detected_count <= blow_count

    total_mb, unique_mb = get_values(rows, "Resident memory")
    assert 30 < unique_mb < total_mb < 300


def test_line_live_part_detects_digging(monkeypatch):
    monkeypatch.setattr(line_live, "LINE_CHANNEL_COUNT", 5000)
    monkeypatch.setattr(line_live, "LONG_RUN_DURATION_S", line_live.DEFAULT_RUN_DURATION_S)
    rows = run_quick_parts("perimeter", "live")

    assert get_value(rows, "alarms that match the simulated digging") == 1
    assert get_value(rows, "other alarms") == 0
    assert get_value(rows, "delay from first blow to alarm output") > 0
    assert len(get_values(rows, "Daemon's load")) == 6
    assert get_value(rows, "alarms that match the digging despite the loss") == 1


def test_line_peers_part_reports_consistent_speed_ups(monkeypatch):
    monkeypatch.setattr(line_speed, "PEER_CHANNEL_COUNT", 192)
    rows = run_quick_parts("perimeter", "peers")
    assert_all_runtimes_are_timed(rows)

    # Each speed-up is the same throughput of ours, divided by the throughput of one peer.
    all_channels_throughput, one_channel_throughput = get_values(rows, "Channels per core, PyW")
    all_channels_speed_up, one_channel_speed_up = get_values(rows, "our speed-up over this peer")
    our_throughput = all_channels_speed_up * all_channels_throughput
    assert our_throughput > 0
    assert one_channel_speed_up == pytest.approx(our_throughput / one_channel_throughput)


def test_line_choice_part_reports_detection_rates(monkeypatch):
    monkeypatch.setattr(channel_pooling, "THREAT_KINDS", ("hand digging", "walking"))
    rows = run_quick_parts("perimeter", "choice")

    pooled_rates = get_values(rows, "Detection rate with pooled channels, 4 threats")
    middle_channel_rates = get_values(rows, "with each cell's middle channel")
    all_channel_rates = get_values(rows, "with each channel scored separately")
    assert len(pooled_rates) == 3
    # The conditions are +15 dB, +12 dB, and +15 dB with fading.
    assert pooled_rates[0] >= 75
    assert min(pooled_rates) >= 50
    assert min(all_channel_rates) > 50
    for middle_rate, all_rate in zip(middle_channel_rates, all_channel_rates, strict=True):
        assert middle_rate <= all_rate <= 100


def test_drills_part_classifies_every_scenario(monkeypatch):
    # `--quick` runs a hundredth of the scenarios.
    monkeypatch.setattr(silent_failures, "SCENARIO_COUNT", 300)
    rows = run_quick_parts("perimeter", "drills")

    assert get_values(rows, "Fault injection: attacks with neither") == [0]
    outcome_counts = get_values(rows, "attacks that raised an alarm|missed attacks")
    assert len(outcome_counts) == 7
    assert sum(outcome_counts) == 3
    assert get_value(rows, "Faults and failed commissionings on a healthy feed") == 0


def test_default_parts_write_reports_that_can_be_compared(tmp_path, monkeypatch):
    small_cases = [
        (wavelet, level, bands, (2048, 4), dtype)
        for wavelet, level, bands, _, dtype in wpd.LIBRARY_CASES
    ]
    monkeypatch.setattr(wpd, "LIBRARY_CASES", small_cases)
    output = run_bench("--model=wpd-paper", f"--out={tmp_path}")

    parameters_claim = get_row(parse_records(output, "claim"), "Parameters")
    assert parameters_claim["paper_recipe"] == 2097
    assert parameters_claim["verdict"] == "reproduced"

    rows = parse_records(output, "row")
    assert_all_runtimes_are_timed(rows)
    assert get_value(rows, "counted in the ONNX graph") == 2097
    flops = get_value(rows, "Network FLOPs per window")
    assert get_value(rows, "counted in the int8 graph") == flops
    gflops_per_s = get_value(rows, "Network, int8, arithmetic throughput")
    assert gflops_per_s == pytest.approx(flops / get_value(rows, "Network, int8, p50") / 1e6)

    p50_latencies_ms = get_values(rows, ".*, p50")
    assert len(p50_latencies_ms) == 6
    for p50_ms, p99_ms in zip(p50_latencies_ms, get_values(rows, ".*, p99"), strict=True):
        assert 0 < p50_ms <= p99_ms

    our_ms = get_value(rows, "Front end alone, ours")
    peer_ms = get_value(rows, "Front end alone, PyWavelets")
    speed_up = get_value(rows, "Front end's speed-up over the fastest peer")
    assert speed_up == pytest.approx(peer_ms / our_ms)
    assert len(get_values(rows, "`wavelet_bands` speed-up")) == len(small_cases)

    results_path = tmp_path / "results.json"
    assert json.loads(results_path.read_text()) == parse_records(output)
    assert "<svg" in (tmp_path / "report.html").read_text()

    comparison = run_command("edge-bench", "--compare", results_path, results_path).stdout
    assert "PyWavelets" in comparison
    ratios = [line.split("|")[-2].strip() for line in comparison.splitlines()[3:]]
    assert ratios == ["1.00"] * len(rows)
