"""Tests that the relay output opens in a read-only working directory, with a stub of lgpio."""

import os
from pathlib import Path

import pytest

from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    REPOSITORY_ROOT,
    get_daemon_faults,
    parse_records,
    run_command,
    write_site_file,
)

# No user can create a file in this directory, not even root.
READ_ONLY_DIRECTORY = Path("/proc")
# Like lgpio, the stub creates a pipe on import. Only then does it provide working pins.
LGPIO_STUB = """
import os
from gpiozero import Device
from gpiozero.pins.mock import MockFactory

os.mkfifo(".lgd-nfy0")
Device.pin_factory = MockFactory()
"""


@pytest.fixture
def site_path(tmp_path, monkeypatch):
    """A site with a relay. Subprocesses import the stub, and start in a read-only directory."""
    (tmp_path / "lgpio.py").write_text(LGPIO_STUB)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{REPOSITORY_ROOT}")
    monkeypatch.chdir(READ_ONLY_DIRECTORY)
    return write_site_file(tmp_path, "[relay]\nalarm_pin = 17")


def test_check_opens_relay_in_read_only_directory(site_path):
    result = run_command("edge-daemon", "check", site_path, "--json")
    (outputs,) = (record for record in parse_records(result.stdout) if record["what"] == "outputs")
    assert (outputs["ok"], outputs["message"]) == (True, "relay")


def test_run_opens_relay_and_restores_working_directory(site_path):
    with DaemonProcess(str(site_path)) as daemon:
        assert Path(f"/proc/{daemon.process.pid}/cwd").resolve() == READ_ONLY_DIRECTORY
        assert daemon.stop()["type"] == "summary"
    assert ("output_failing", "open") not in get_daemon_faults(daemon)
