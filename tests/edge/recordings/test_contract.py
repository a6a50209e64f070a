"""Test the contract that every format reader must meet, for the metadata that its format stores."""

import numpy as np
import pytest

from edge import DasedgeError
from edge.recordings.readers import open_recording
from edge.scan.scan import Scan
from tests.edge.harness import EPOCH_NS, read_all_samples
from tests.edge.recordings.writers import (
    WRITERS,
    ReferenceRecording,
    list_writers_storing,
    write_recording,
)
from tests.helpers import detect_alarms, filter_alarm_starts, filter_by_type

NOISE = np.random.default_rng(0).integers(-999, 999, (6000, 8), "i2")
WRITERS_STORING_UNIT = ["plain_hdf5", "dasdae", "prodml", "optodas"]


def write_and_open(writer_name, directory, reference):
    """Write `reference` in `directory` with the named writer, and return the opened recording."""
    path, options = write_recording(writer_name, directory, reference)
    return open_recording(path, options)


@pytest.mark.parametrize("rate_hz", [1000, 3000, 16_000])
@pytest.mark.parametrize("writer_name", WRITERS)
def test_samples_rate_and_start_time_round_trip(tmp_path, writer_name, rate_hz):
    recording = write_and_open(writer_name, tmp_path, ReferenceRecording(NOISE, rate_hz))

    assert recording.rate_hz == pytest.approx(rate_hz, rel=1e-9)
    assert recording.sample_count == 6000
    assert recording.faults == ()
    if writer_name in list_writers_storing("start"):
        assert recording.start_ns == pytest.approx(EPOCH_NS, abs=1000)
    else:
        assert recording.start_ns is None

    np.testing.assert_array_equal(read_all_samples(recording), NOISE)
    blocks = list(recording.read(range(301, 777, 70)))
    np.testing.assert_array_equal(np.concatenate(blocks), NOISE[301:777])


@pytest.mark.parametrize("writer_name", list_writers_storing("rate"))
def test_rate_option_that_contradicts_file_is_rejected(tmp_path, writer_name):
    path, options = write_recording(writer_name, tmp_path, ReferenceRecording(NOISE))
    with pytest.raises(DasedgeError, match="1000 Hz, which contradicts --rate 2000"):
        open_recording(path, options._replace(rate_hz=2000))


@pytest.mark.parametrize("writer_name", list_writers_storing("timestamps"))
def test_gaps_preserve_rate_and_later_alarm_times(tmp_path, writer_name, tunnel, samples):
    # An outage of one hour precedes row 14,000, and a gap of 0.125 s precedes row 30,000.
    sample_indices = np.arange(len(samples))
    sample_indices[14_000:] += 3600 * 4000
    sample_indices[30_000:] += 500
    reference = ReferenceRecording(samples, rate_hz=4000, sample_indices=sample_indices)
    path, options = write_recording(writer_name, tmp_path, reference)

    recording = open_recording(path, options)
    assert recording.rate_hz == 4000
    assert recording.outages == ((14_000, 14_414_000),)
    gap_range = range(sample_indices[29_999], sample_indices[30_001])
    samples_around_gap = read_all_samples(recording, gap_range)
    np.testing.assert_array_equal(samples_around_gap[[0, -1]], samples[29_999:30_001])
    assert np.isnan(samples_around_gap[1:-1]).all()

    gapless_times_s = [
        alarm.start_s for alarm in detect_alarms(tunnel, samples) if alarm.state == "start"
    ]
    expected_times_s = np.add(gapless_times_s, [0, 3600, 3600.125])
    for is_continuous in (False, True):
        reports = list(Scan(tunnel, [path], options, is_continuous=is_continuous).iter_reports())
        assert [fault["kind"] for fault in filter_by_type(reports, "fault")] == ["gap"]
        summary = reports[-1]
        assert summary["samples"] == 48_000
        assert summary["samples_lost"] == 14_400_500
        start_times_s = [alarm["start_s"] for alarm in filter_alarm_starts(reports)]
        assert start_times_s == pytest.approx(expected_times_s, abs=0.1)


@pytest.mark.parametrize("writer_name", list_writers_storing("spacing"))
def test_spacing_is_read(tmp_path, writer_name):
    reference = ReferenceRecording(NOISE, positions_m=2.5 * np.arange(8))
    assert write_and_open(writer_name, tmp_path, reference).spacing_m == 2.5


@pytest.mark.parametrize("writer_name", WRITERS)
def test_more_channels_than_time_steps_are_not_transposed(tmp_path, writer_name):
    samples = np.random.default_rng(0).integers(-999, 999, (1000, 1010), "i2")
    recording = write_and_open(writer_name, tmp_path, ReferenceRecording(samples))
    np.testing.assert_array_equal(read_all_samples(recording), samples)


@pytest.mark.parametrize("writer_name", list_writers_storing("origin"))
def test_channel_positions_include_origin(tmp_path, writer_name):
    reference = ReferenceRecording(NOISE, positions_m=12_000 + 5.0 * np.arange(8))
    recording = write_and_open(writer_name, tmp_path, reference)
    assert recording.spacing_m == 5
    assert recording.compute_position_m(3) == 12_015


@pytest.mark.parametrize("writer_name", list_writers_storing("distances"))
@pytest.mark.parametrize(
    "positions_m",
    [5.0 * np.arange(8)[::-1], np.round(5.1065 * np.arange(8), 1), 5.0 * np.r_[0:3, 400:405]],
    ids=["reversed", "rounded", "regions"],
)
def test_channel_positions_match_file_distances(tmp_path, writer_name, positions_m):
    reference = ReferenceRecording(NOISE, positions_m=positions_m)
    recording = write_and_open(writer_name, tmp_path, reference)
    assert recording.spacing_m == pytest.approx(abs(positions_m[1] - positions_m[0]), abs=0.1)
    actual_positions_m = [recording.compute_position_m(channel) for channel in range(8)]
    assert actual_positions_m == pytest.approx(positions_m, abs=0.1)


@pytest.mark.parametrize("writer_name", list_writers_storing("distances"))
def test_mixed_spacings_require_spacing_option(tmp_path, writer_name):
    reference = ReferenceRecording(NOISE, positions_m=np.r_[0:4, 100:120:5].astype(float))
    path, options = write_recording(writer_name, tmp_path, reference)
    with pytest.raises(DasedgeError, match=r"1 to 5 m apart; .* --spacing"):
        open_recording(path, options)
    assert open_recording(path, options._replace(spacing_m=5)).compute_position_m(5) == 105


@pytest.mark.parametrize("writer_name", WRITERS_STORING_UNIT)
@pytest.mark.parametrize(
    ("unit", "expected_quantity"), [("rad", "phase"), ("strain", "phase"), ("rad/s", "strain_rate")]
)
def test_quantity_is_inferred_from_unit(tmp_path, writer_name, unit, expected_quantity):
    reference = ReferenceRecording(NOISE.astype("f4"), attributes={"units": unit})
    assert write_and_open(writer_name, tmp_path, reference).carries == expected_quantity


@pytest.mark.parametrize("writer_name", WRITERS_STORING_UNIT)
def test_spectral_unit_is_rejected(tmp_path, writer_name):
    reference = ReferenceRecording(NOISE, attributes={"units": "rad**2/Hz"})
    with pytest.raises(DasedgeError, match="not sound"):
        write_and_open(writer_name, tmp_path, reference)


@pytest.mark.parametrize("writer_name", WRITERS)
def test_all_zero_file_is_reported_as_not_analysed(tmp_path, writer_name, tunnel):
    reference = ReferenceRecording(np.zeros((8000, 2), "i2"), rate_hz=4000)
    path, options = write_recording(writer_name, tmp_path, reference)
    (fault,) = filter_by_type(Scan(tunnel, [path], options).iter_reports(), "fault")
    assert fault["kind"] == "not_analysed"
    assert fault["message"].endswith("never change")


@pytest.mark.parametrize("writer_name", WRITERS)
def test_truncated_or_corrupt_file_is_read_or_rejected_with_its_path(tmp_path, writer_name):
    path, options = write_recording(writer_name, tmp_path, ReferenceRecording(NOISE[:1000]))
    content = path.read_bytes()
    rng = np.random.default_rng(0)

    # A fraction of 1 keeps the full length, and corrupts three bytes near the start instead.
    for length_fraction in (0.001, 0.02, 0.5, 0.99, 1, 1, 1):
        length_bytes = round(length_fraction * len(content))
        damaged_content = np.frombuffer(content[:length_bytes], "u1").copy()
        if length_fraction == 1:
            damaged_content[rng.integers(0, 400, 3)] ^= 0x55
        path.write_bytes(damaged_content.tobytes())

        try:
            recording = open_recording(path, options)
            sample_count = min(recording.sample_count, 500)
            assert len(read_all_samples(recording, range(sample_count))) == sample_count
        except DasedgeError as error:
            message = str(error)
            assert message.startswith(f"{path}: ")
            # Only a library's message, which follows "damaged", may repeat the path.
            assert message.count(str(path)) == 1 or "damaged" in message
