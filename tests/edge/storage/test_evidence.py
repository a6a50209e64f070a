"""Tests of the sample buffer and the evidence clips, including their memory and disk limits."""

import numpy as np
import pytest

from edge.core.stream import Source
from edge.feeds import sender
from edge.recordings.clip import Clip
from edge.site.feed_url import parse_feed_url
from edge.site.loading import load_site
from edge.site.site_file import read_site
from edge.storage.annotations import Annotator
from edge.storage.clip_store import ClipId, ClipStore, get_clip_path
from edge.storage.sample_buffer import BufferPlan, SampleBuffer, plan_buffer
from edge.testing.daemon_process import DaemonProcess
from edge.testing.line_workload import LineWorkload
from tests.helpers import read_journal_alarms, write_journal, write_site_file


def test_quota_evicts_oldest_clips_first_and_labelled_clips_last(tmp_path):
    alarm = {"type": "alarm", "id": 1, "state": "start", "time": "", "label": "", "zone": None}
    write_journal(tmp_path, alarm | {"notify": True})
    Annotator(tmp_path).set_verdicts({1: "true"})

    store = ClipStore(tmp_path, quota_bytes=350_000)
    for alarm_id in range(1, 8):
        store.save_clip(ClipId(alarm_id), Clip(np.zeros((100_000, 1), "i1"), rate_hz=1000))
    store.close()

    clip_names = sorted(path.stem for path in tmp_path.glob("evidence/*"))
    assert clip_names == ["alarm-1", "alarm-6", "alarm-7"]


def test_buffer_rows_stay_aligned_across_a_gap():
    plan = BufferPlan(decimation_factor=2, channel_step=1, row_count=8, size_bytes=0)
    buffer = SampleBuffer(plan, rate_hz=1000, channel_count=1, dtype=np.dtype("i2"))
    buffer.push(np.arange(5, dtype="i2")[:, None] * 2)
    buffer.skip(5)
    buffer.push(np.full((4, 1), 7, "i2"))

    rows = buffer.read_rows(0, 7, columns=slice(1))
    np.testing.assert_array_equal(rows[:, 0], [1, 5, np.nan, np.nan, np.nan, 7, 7])


@pytest.mark.parametrize(
    ("channel_count", "sample_bytes", "expected_duration_s", "max_size_mb"),
    [(1000, 2, 76, 80), (37_500, 2, 32, 100), (37_500, 4, 31, 200)],
)
def test_buffer_of_a_long_line_shrinks_to_the_duration_of_one_clip(
    tmp_path, channel_count, sample_bytes, expected_duration_s, max_size_mb
):
    site_path = write_site_file(tmp_path, feed="spacing_m = 1.6", models='"perimeter"')
    site = load_site(read_site(site_path))
    plan = plan_buffer(site, Source(0, channel_count, rate_hz=1000), sample_bytes)

    duration_s = plan.row_count * plan.decimation_factor / 1000
    assert duration_s == pytest.approx(expected_duration_s, abs=0.5)
    assert plan.size_bytes <= 1e6 * max_size_mb


def test_every_zone_of_a_60_km_line_alarms_with_its_clip_in_bounded_memory(tmp_path):
    workload = LineWorkload(37_500)
    workload.add_digging_along_line(125)
    first_channels = range(0, 37_500, 125)
    zones_toml = "".join(
        f'[[zones]]\nname = "{channel}"\nchannels = [{channel}, {channel + 124}]\n'
        for channel in first_channels
    )
    site_path = write_site_file(tmp_path, zones_toml, feed="spacing_m = 1.6", models='"perimeter"')

    # The feed runs slower than real time, because other tests use the same cores. It uses TCP,
    # because UDP would need a sysctl setting.
    with DaemonProcess(str(site_path), "--feed=tcp://127.0.0.1:0?listen=true") as daemon:
        url = parse_feed_url(daemon.url)
        blocks = workload.iter_blocks(13, [])
        list(sender.send_blocks(blocks, rate_hz=1000, url=url, speed=0.3, frame_bytes=60_000))
        peak_resident_mb = daemon.read_peak_resident_mb()
        summary = daemon.stop()

    assert summary["samples"] == 13_000
    assert summary["samples_lost"] == 0
    assert summary["samples_shed"] == 0
    alarms = read_journal_alarms(tmp_path / "state")
    assert {alarm["zone"] for alarm in alarms} == {str(channel) for channel in first_channels}
    assert all(get_clip_path(tmp_path / "state", alarm["id"]).exists() for alarm in alarms)
    assert peak_resident_mb < 700


def test_lost_clip_is_still_reported_after_the_next_clip_is_saved(tmp_path):
    # A directory at the clip's path makes the first write fail.
    get_clip_path(tmp_path, 1).mkdir(parents=True)
    store = ClipStore(tmp_path, quota_bytes=10**6)
    for alarm_id in (1, 2):
        store.save_clip(ClipId(alarm_id), Clip(np.zeros((100, 1), "i1"), rate_hz=1000))
    store.close()

    assert get_clip_path(tmp_path, 2).exists()
    assert "alarm 1 " in store.error_message


@pytest.mark.parametrize(
    ("channel_count", "expected_rate_hz"), [(500, 1000), (1000, 500), (5000, 250)]
)
def test_buffer_keeps_the_upper_octave_if_it_fits(tmp_path, channel_count, expected_rate_hz):
    site_path = write_site_file(tmp_path, feed="spacing_m = 1.6", models='"perimeter"')
    site = load_site(read_site(site_path))
    plan = plan_buffer(site, Source(0, channel_count, rate_hz=1000), sample_bytes=2)
    assert 1000 / plan.decimation_factor == expected_rate_hz
