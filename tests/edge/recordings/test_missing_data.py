"""Test that values which a file does not really contain are read as missing, not as samples."""

import numpy as np
import pytest

from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions
from tests.edge.harness import read_all_samples
from tests.edge.recordings.writers import ReferenceRecording, write_recording

h5py = pytest.importorskip("h5py")

NOISE = np.random.default_rng(0).integers(-999, 999, (3000, 4), "i2")
OPTIONS = FileOptions(rate_hz=1000, spacing_m=5)


def assert_middle_is_missing(path, options=OPTIONS):
    """Assert that the file has `NOISE` without rows 1,000 to 1,999, and return its recording."""
    recording = open_recording(path, options)
    expected_samples = NOISE.astype("f4")
    expected_samples[1000:2000] = np.nan
    for rows in (range(3000), range(1500, 2500)):
        np.testing.assert_array_equal(read_all_samples(recording, rows), expected_samples[rows])
    return recording


@pytest.mark.parametrize(("dtype", "fill_value"), [("i2", -32767), ("f4", 9.96921e36)])
def test_fill_values_are_missing(tmp_path, dtype, fill_value):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["data"] = NOISE.astype(dtype)
        file["data"][1000:2000] = fill_value
        file["data"].attrs["_FillValue"] = fill_value
    assert_middle_is_missing(tmp_path / "a.nc")


def test_unwritten_chunks_are_missing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", NOISE.shape, "i2", chunks=(500, 2))
        dataset[:1000] = NOISE[:1000]
        dataset[2000:] = NOISE[2000:]
    assert_middle_is_missing(tmp_path / "a.h5")


def test_missing_source_of_a_virtual_dataset_is_named(tmp_path):
    layout = h5py.VirtualLayout(NOISE.shape, "i2")
    for row in (0, 1000, 2000):
        with h5py.File(tmp_path / f"{row}.h5", "w") as file:
            file["data"] = NOISE[row : row + 1000]
        layout[row : row + 1000] = h5py.VirtualSource(f"{row}.h5", "data", (1000, 4))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("data", layout)
    (tmp_path / "1000.h5").unlink()

    ((kind, message),) = assert_middle_is_missing(tmp_path / "a.h5").faults
    assert kind == "gap"
    assert "1000.h5" in message


def test_dropped_sintela_packets_are_a_gap(tmp_path):
    rows = np.r_[0:1000, 2000:3000]
    reference = ReferenceRecording(NOISE[rows], sample_indices=rows)
    recording = assert_middle_is_missing(*write_recording("sintela", tmp_path, reference))
    assert [kind for kind, _ in recording.faults] == ["gap"]
