"""Test that channels keep their order and positions in formats that can hide them."""

import numpy as np
import pytest

from edge.dsp.quantity import StrainRateConverter
from edge.recordings.channel_files import merge_channel_files
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions
from edge.scan.scan import Scan
from tests.edge.harness import read_all_samples
from tests.helpers import EPOCH_S, filter_alarm_starts

NOISE = np.random.default_rng(0).integers(-999, 999, (2000, 12), "i4")


def write_traces(path, traces, rate_hz=1000):
    """Write a miniSEED file of `traces`, each of which is a station, a start row and samples."""
    obspy = pytest.importorskip("obspy")
    stream = obspy.Stream()
    for station, start_row, samples in traces:
        header = {"sampling_rate": rate_hz, "station": str(station)}
        header["starttime"] = EPOCH_S + start_row / rate_hz
        stream.append(obspy.Trace(np.ascontiguousarray(samples), header))
    stream.write(str(path), "MSEED")
    return path


@pytest.mark.parametrize("slip_rows", [-1, 0, 1])
def test_miniseed_channels_are_in_numeric_order_despite_a_clock_slip(tmp_path, slip_rows):
    traces = []
    for channel in sorted(range(12), key=str):
        traces.append((channel, 0, NOISE[:1000, channel]))
        traces.append((channel, 1000 + slip_rows * (channel == 3), NOISE[1000:, channel]))
    recording = open_recording(write_traces(tmp_path / "a.mseed", traces), FileOptions())
    np.testing.assert_array_equal(read_all_samples(recording), NOISE)


def test_miniseed_files_merge_only_if_they_are_simultaneous(tmp_path):
    paths = [
        write_traces(tmp_path / f"{channel}-{row}.mseed", [(channel, row, NOISE[:, channel])])
        for channel in range(12)
        for row in (0, 2000)
    ]
    merged_paths = merge_channel_files(paths)
    assert len(merged_paths) == 2
    np.testing.assert_array_equal(
        read_all_samples(open_recording(merged_paths[1], FileOptions())), NOISE
    )


def test_scan_locates_alarms_across_miniseed_files(tmp_path, tunnel, samples):
    expected_path = tmp_path / "expected.npy"
    np.save(expected_path, samples)
    for channel, column in enumerate(samples.astype("f4").T):
        write_traces(tmp_path / f"{channel}.mseed", [(channel, 0, column)], rate_hz=4000)

    def list_channels(paths):
        reports = Scan(tunnel, paths, FileOptions(rate_hz=4000)).iter_reports()
        return [alarm["channel"] for alarm in filter_alarm_starts(reports)]

    assert any(list_channels([expected_path]))
    assert list_channels(sorted(tmp_path.glob("*.mseed"))) == list_channels([expected_path])


@pytest.mark.parametrize("has_northing", [True, False])
def test_easting_is_not_a_distance_along_the_fibre(tmp_path, has_northing):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = NOISE
        file["x"] = 500_000 + 3.0 * np.arange(12)
        file["x"].attrs["units"] = "m"
        if has_northing:
            file["y"] = 4.0 * np.arange(12)
        else:
            file["x"].attrs["long_name"] = "UTM easting"
        file.attrs.update(fs=1000, dx=5)
    assert open_recording(tmp_path / "a.h5", FileOptions()).compute_position_m(2) == 10


@pytest.mark.parametrize("quantity", ["velocity", "displacement"])
def test_motion_is_differenced_over_a_centred_gauge(quantity):
    # The fibre stretches at a constant rate between channels 19 and 20, which are 1 m apart.
    motion = np.tile(np.arange(40.0) >= 20, (3, 1)).astype("f4")
    if quantity == "displacement":
        motion = motion.cumsum(axis=0)
    strain_rates = StrainRateConverter(quantity, spacing_m=1)(motion)
    assert np.flatnonzero(strain_rates[-1]).tolist() == [18, 19, 20, 21, 22]
