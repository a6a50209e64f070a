"""Tests `backup`, `restore` and `diagnostics`."""

import json
import zipfile

import pytest

from edge.core.errors import StateError
from edge.core.version import VERSION
from edge.storage.backup import restore_backup
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    assert_one_line_error,
    filter_alarm_starts,
    pack_frames,
    process_streams,
    read_journal_alarms,
    run_command,
    send_datagrams,
    wait_until,
    write_site_file,
)

SECRET = "correct-horse-battery"


def raise_alarms(daemon, samples, stream_id):
    """Send `samples`, and return the ids of the three alarms that they raise."""
    earlier_count = len(filter_alarm_starts(daemon.records))
    send_datagrams(daemon.url, pack_frames(samples, 200, stream_id=stream_id))
    wait_until(lambda: len(filter_alarm_starts(daemon.records)) == earlier_count + 3)
    return [alarm["id"] for alarm in filter_alarm_starts(daemon.records)[earlier_count:]]


def test_backup_of_a_running_site_is_restored_without_reusing_an_alarm_id(tmp_path, samples):
    site_path = write_site_file(tmp_path)
    backup_path = tmp_path / "site.zip"
    with DaemonProcess(str(site_path)) as daemon:
        backed_up_ids = raise_alarms(daemon, samples, stream_id=1)
        wait_until((tmp_path / "state/evidence/alarm-1.npz").exists)
        run_command("edge-daemon", "alarms", site_path, "--verdict", "1", "true")
        assert run_command("edge-daemon", "backup", site_path, "--out", backup_path).returncode == 0
        later_ids = raise_alarms(daemon, samples, stream_id=2)

    new_directory = tmp_path / "new"
    restore_arguments = ("edge-daemon", "restore", backup_path, "--state", new_directory)
    assert run_command(*restore_arguments).returncode == 0
    restored_alarms = read_journal_alarms(new_directory)
    assert [alarm["id"] for alarm in restored_alarms] == backed_up_ids
    assert restored_alarms[0]["verdict"] == "true"
    assert (new_directory / "evidence/alarm-1.npz").exists()
    assert_one_line_error(run_command(*restore_arguments), "is not empty")

    with DaemonProcess(str(new_directory / "site/site.toml"), f"--state={new_directory}") as daemon:
        assert min(raise_alarms(daemon, samples, stream_id=3)) > max(later_ids) + 999_999
    assert "journal_lost" not in str(daemon.records)

    damaged_bytes = bytearray(backup_path.read_bytes())
    damaged_bytes[len(damaged_bytes) // 2] ^= 1
    backup_path.write_bytes(damaged_bytes)
    with pytest.raises(StateError, match="is damaged"):
        restore_backup(backup_path, tmp_path / "third")
    assert not list((tmp_path / "third").iterdir())


def test_diagnostics_describe_the_site_without_its_secrets(tmp_path, samples):
    (tmp_path / "token").write_text(SECRET)
    tables_toml = f"""# The password is {SECRET}
        [webhook]
        url = "http://127.0.0.1:1/{SECRET}"
        [[notifications]]
        url = "json://127.0.0.1:1/{SECRET}"
        template = "{SECRET}"
        [console]
        token = {{ file = "token" }}
    """
    site_path = write_site_file(tmp_path, tables_toml)
    process_streams(tmp_path / "state", "tunnel", [samples], rate_hz=4000)
    run_command("edge-daemon", "alarms", site_path, "--verdict", "1", "true", "--note", SECRET)
    run_command("edge-daemon", "diagnostics", site_path, "--out", tmp_path / "support.zip")

    with zipfile.ZipFile(tmp_path / "support.zip") as archive:
        parts = {name: json.loads(archive.read(name)) for name in archive.namelist()}
    assert SECRET not in str(parts)
    assert not any("error" in part for part in parts.values())
    assert parts["system.json"]["version"] == VERSION
    assert parts["site.json"]["models"] == ["tunnel"]
    assert len(parts["alarms.json"]) == 3
