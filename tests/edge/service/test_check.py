"""Tests `edge-daemon check`, with a simulated CPU so that no result depends on the machine."""

from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from edge.commands.main import main
from edge.service import check
from edge.service.detector_set import DetectorSet
from tests.helpers import parse_records, write_site_file

RATE_HZ = 4000


def simulate_cpu(monkeypatch, load_per_channel):
    """Simulate two cores, on which each channel's detection uses `load_per_channel` of one core.

    The detectors still run, but the CPU clock advances only with the samples that they receive.
    """
    cpu_time_s = 0.0
    analyse_block = DetectorSet.analyse_block

    def analyse_and_advance_clock(detectors, samples):
        nonlocal cpu_time_s
        cpu_time_s += load_per_channel * samples.size / RATE_HZ
        return analyse_block(detectors, samples)

    monkeypatch.setattr(DetectorSet, "analyse_block", analyse_and_advance_clock)
    monkeypatch.setattr(check, "time", SimpleNamespace(process_time=lambda: cpu_time_s))
    monkeypatch.setattr(check, "count_usable_cores", lambda: 2)


def run_check(directory, channel_count):
    """Check a site in this process, and return the exit status and the records by check name."""
    site_path = write_site_file(directory, feed=f"channels = {channel_count}\nrate_hz = {RATE_HZ}")
    result = CliRunner().invoke(main, ["check", str(site_path), "--json"], catch_exceptions=False)
    return result.exit_code, {record["what"]: record for record in parse_records(result.stdout)}


@pytest.mark.parametrize(
    ("load", "expected_ok", "expected_exit_status", "expected_prefix"),
    [(1.19, True, 0, "keeps up"), (1.21, False, 1, "does not keep up")],
)
def test_check_passes_only_below_60_percent_of_usable_cores(
    tmp_path, monkeypatch, load, expected_ok, expected_exit_status, expected_prefix
):
    simulate_cpu(monkeypatch, load_per_channel=load / 4)
    exit_status, records = run_check(tmp_path, channel_count=4)

    assert exit_status == expected_exit_status
    assert records["socket buffer"]["ok"] is True
    assert records["speed"]["ok"] is expected_ok
    assert records["speed"]["message"].startswith(expected_prefix)
    assert records["speed"]["message"].endswith(f" {load:.1%} of one core of 2")


def test_check_scales_load_from_timed_channels_to_whole_line(tmp_path, monkeypatch):
    """The timed channels use one core, which would pass if the load were not scaled."""
    simulate_cpu(monkeypatch, load_per_channel=1 / check.SPEED_TEST_MAX_CHANNELS)
    exit_status, records = run_check(tmp_path, channel_count=500_000)

    expected_load = 500_000 / check.SPEED_TEST_MAX_CHANNELS
    assert exit_status == 1
    assert records["speed"]["ok"] is False
    assert records["speed"]["message"].endswith(f" {expected_load:.1%} of one core of 2")
