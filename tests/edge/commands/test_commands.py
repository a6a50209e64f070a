"""Runs the subcommands of `edge-daemon` as subprocesses, and checks what a user would see."""

import os
import zlib

import numpy as np
import pytest

from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import LOOPBACK_URL
from tests.helpers import (
    assert_one_line_error,
    get_daemon_alarms,
    get_daemon_faults,
    parse_records,
    process_streams,
    read_journal_alarms,
    run_command,
)

FRAME_HEADER_BYTES = 40
CRC_BYTES = 4


@pytest.mark.parametrize("query", ["", "?format=text&counter_bits=16"])
def test_feed_sends_recording_to_daemon(tmp_path, samples, expected, query):
    np.save(tmp_path / "a.npy", samples)
    with DaemonProcess("--feed", LOOPBACK_URL + query, "--rate=4000") as daemon:
        options = ["--to", daemon.url, "--rate=4000", "--speed=4", "--reorder=0.1"]
        result = run_command("edge-daemon", "feed", tmp_path / "a.npy", *options)
        assert result.returncode == 0
        daemon.stop()

    assert get_daemon_alarms(daemon) == expected
    assert not get_daemon_faults(daemon)


def test_feed_writes_frame_with_crc_to_serial_port(tmp_path):
    master_fd, slave_fd = os.openpty()
    np.save(tmp_path / "a.npy", np.arange(30, dtype="i2"))
    url = f"serial://{os.ttyname(slave_fd)}"

    run_command("edge-daemon", "feed", tmp_path / "a.npy", "--rate=4000", "--to", url, check=True)

    frame = os.read(master_fd, 999)
    assert frame[FRAME_HEADER_BYTES:-CRC_BYTES] == np.arange(30, dtype="<i2").tobytes()
    assert frame[-CRC_BYTES:] == zlib.crc32(frame[:-CRC_BYTES]).to_bytes(CRC_BYTES, "little")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["--feed", "ftp://127.0.0.1:1"], "expected a feed URL such as"),
        (["--feed", "udp://127.0.0.1:99999"], "out of range"),
        (["--feed", LOOPBACK_URL + "?fromat=text"], "'fromat'"),
        (["--feed", LOOPBACK_URL + "?format=text"], "--rate"),
        (["--feed", "udp://a..b:5005"], "host name"),
        (["--feed", LOOPBACK_URL, "--rate=1000"], "too low"),
        (["--model", "tunel"], "tunnel"),
    ],
)
def test_run_reports_invalid_option_as_one_line_error(options, expected_text):
    assert_one_line_error(run_command("edge-daemon", "run", *options), expected_text)


@pytest.mark.parametrize("options", [[], ["--model=tunnel"]])
def test_demo_detects_every_threat_without_false_alarms(options):
    result = run_command("edge-daemon", "demo", "--speed=6", "--json", *options)

    summary = parse_records(result.stdout)[-1]
    detected_count = result.stderr.count("found: alarm")
    assert detected_count > 0
    assert summary["alarms"] == detected_count
    assert "MISSED" not in result.stderr
    assert "no alarm, as expected" in result.stderr


def test_alarms_applies_multiple_verdicts_atomically(tmp_path, samples):
    alarms = process_streams(tmp_path, "tunnel", [samples], rate_hz=4000)
    first_id, second_id, _ = (alarm["id"] for alarm in alarms)
    command = ["edge-daemon", "alarms", "--state", tmp_path, "--verdict", first_id, "nuisance"]

    assert_one_line_error(run_command(*command, "--verdict", 99, "true"), "no alarm 99")
    assert not any(alarm["verdict"] for alarm in read_journal_alarms(tmp_path))

    run_command(*command, "--verdict", second_id, "true", check=True)
    verdicts = [alarm["verdict"] for alarm in read_journal_alarms(tmp_path)]
    assert verdicts == ["nuisance", "true", None]


def test_info_and_check_report_same_model_id(tunnel):
    (info,) = parse_records(run_command("edge-daemon", "info", "tunnel", "--json").stdout)
    assert info["model_id"] == tunnel.model_id
    assert tunnel.model_id != "tunnel"
    assert tunnel.model_id in run_command("edge-daemon", "check", "--feed", LOOPBACK_URL).stdout
