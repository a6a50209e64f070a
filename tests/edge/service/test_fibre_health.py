"""Tests that fibre cuts and faulty channels are reported, and that intact fibre raises no fault."""

import numpy as np
import pytest

from edge.core.faults import FAULT_KINDS
from edge.core.stream import SampleBlock
from tests.edge.harness import run_stream_processor
from tests.helpers import expect_alarm_near, filter_alarm_starts, filter_by_type


def process_samples(state_directory, samples, **options):
    """Process `samples` as one stream, and return the records. The baseline persists."""
    blocks = (SampleBlock(block, 10**18) for block in np.array_split(samples, 300))
    return run_stream_processor(state_directory, blocks, samples.shape[1], **options)


def extract_fault_messages(records):
    """Return the last message of each fault kind that was opened."""
    faults = [fault for fault in filter_by_type(records, "fault") if fault["state"] != "clear"]
    assert {fault["kind"] for fault in faults} <= set(FAULT_KINDS)
    return {fault["kind"]: fault["message"] for fault in faults}


def detect_faults(state_directory, samples, **options):
    return extract_fault_messages(process_samples(state_directory, samples, **options))


@pytest.mark.parametrize("has_baseline", [False, True])
@pytest.mark.parametrize("amplitude", [0, 1, 32_000], ids=["zeros", "low level", "random phase"])
def test_cut_is_located_and_detection_continues_before_it(tmp_path, line, amplitude, has_baseline):
    if has_baseline:
        assert detect_faults(tmp_path, line) == {}

    samples = line.copy()
    rng = np.random.default_rng(0)
    noise = rng.integers(-amplitude, amplitude + 1, samples[:, 70:].shape)
    # The low-level noise is sparse, and the random phase is present in every sample.
    has_noise = rng.random((30_000, 1)) < 0.2 + amplitude / 9
    samples[:, 70:] = noise * has_noise
    records = process_samples(tmp_path, samples)

    fault_messages = extract_fault_messages(records)
    assert list(fault_messages) == ["fibre_cut"]
    assert "channel 70 (350 m)" in fault_messages["fibre_cut"]
    alarms = [(alarm["label"], alarm["position_m"]) for alarm in filter_alarm_starts(records)]
    assert alarms == [expect_alarm_near("digging", 150)]


def test_cut_at_first_channel_is_detected_with_a_baseline(tmp_path, line):
    noise = np.random.default_rng(0).integers(-32_000, 32_000, line.shape, np.int16)
    detect_faults(tmp_path, line)  # This run stores the baseline.
    assert "channel 0 " in detect_faults(tmp_path, noise)["fibre_cut"]


def test_commissioning_accepts_the_current_end_of_the_fibre(tmp_path, line):
    samples = line[:9000] * (np.arange(120) < 100).astype("i2")
    faults = filter_by_type(process_samples(tmp_path, samples, commission=True), "fault")
    assert [(fault["kind"], fault["state"]) for fault in faults] == [
        ("fibre_cut", "open"),
        ("fibre_cut", "clear"),
    ]
    assert detect_faults(tmp_path, samples) == {}


def test_dead_frozen_and_saturated_channels_are_distinguished(tmp_path, samples):
    faulty_samples = samples.copy()
    faulty_samples[:, 0] = 0
    faulty_samples[:, 1] = 512
    faulty_samples[:, 2] = np.clip((samples[:, 2] - 8000.0) * 3000, -32_768, 32_767)
    fault_messages = detect_faults(
        tmp_path, faulty_samples, rate_hz=4000, model="tunnel", spacing_m=None
    )

    # Each message ends with the number of the affected channel.
    assert {kind: message[-1] for kind, message in fault_messages.items()} == {
        "dead_channels": "0",
        "frozen_channels": "1",
        "saturated_channels": "2",
    }


@pytest.mark.parametrize("start_s", [0, 2])
def test_real_fibre_raises_no_fault_if_vehicle_passes_during_baseline_learning(
    tmp_path, real_data, start_s
):
    paths = sorted(real_data.glob("street/*.npy"))[:18]
    street_samples = np.concatenate([np.load(path) for path in paths])
    assert detect_faults(tmp_path, street_samples[625 * start_s :], rate_hz=625) == {}
