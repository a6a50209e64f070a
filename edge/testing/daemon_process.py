"""Runs `edge-daemon run` in a subprocess, and collects its records and resource use.

Tests and benchmarks use it to observe the daemon from outside, as a user would. It reads `/proc`,
so it works only on Linux.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge.core.errors import DasedgeError
from edge.feeds.sender import send_blocks
from edge.site.feed_url import parse_feed_url

STOP_TIMEOUT_S = 60
# These are indices into the result of `_read_stat_fields`.
PARENT_PID_FIELD = 1
USER_TICKS_FIELD = 11
SYSTEM_TICKS_FIELD = 12


class DaemonProcess:
    """A running daemon. As a context manager, it kills the daemon on exit.

    The constructor returns once the daemon has printed its first record, and is ready for samples.

    Args:
        options: The command-line arguments that follow `edge-daemon run --json`.
        python_command: The command that starts the Python interpreter, with any arguments.

    Attributes:
        process: The daemon's main process.
        startup_s: The time from starting the process to reading its first record.
        ready_record: That first record.
        url: The URL of the open feed, with port 0 replaced by the assigned port.
        records: Every later record, appended by a background thread. Each has the additional key
            "seen_s", which is the monotonic time at which it was read.

    Raises:
        DasedgeError: If the daemon exits before it is ready.
    """

    def __init__(self, *options: str, python_command: Sequence[str] = (sys.executable,)) -> None:
        started_s = time.monotonic()
        command = [*python_command, "-m", "edge", "run", "--json", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout is not None
        self._stdout = self.process.stdout

        ready_line = self._stdout.readline()
        if not ready_line:
            exit_status = self.process.wait()
            raise DasedgeError(f"the daemon exited with status {exit_status} before it was ready")
        self.startup_s = time.monotonic() - started_s
        self.ready_record: dict[str, Any] = json.loads(ready_line)
        self.url: str = self.ready_record["feed"]

        self.records: list[dict[str, Any]] = []
        self._reader_thread = threading.Thread(target=self._read_records, daemon=True)
        self._reader_thread.start()

    def __enter__(self) -> "DaemonProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> dict[str, Any]:
        """Send SIGTERM, wait up to `STOP_TIMEOUT_S` for the exit, and return the summary record."""
        self.process.terminate()
        self.process.wait(STOP_TIMEOUT_S)
        self._reader_thread.join()
        return self.records[-1]

    def stop_and_count_analysed_samples(self) -> int:
        """Stop the daemon, and return the number of time steps that were received and not shed."""
        summary = self.stop()
        return summary["samples"] - summary["samples_shed"]

    def send_blocks(
        self, blocks: Iterable[np.ndarray], rate_hz: float, speed: float = 1, **send_options: Any
    ) -> float:
        """Send `blocks` to the daemon's feed as one stream, and return when all have been sent.

        Args:
            blocks: Consecutive arrays of shape (time, channel).
            rate_hz: The sample rate.
            speed: The sending speed, as a multiple of real time.
            send_options: Other arguments of `edge.feeds.sender.send_blocks`.

        Returns:
            A monotonic time in seconds that just precedes the first sample, so that a latency
            measured from it is never underestimated.
        """
        started_s = time.monotonic()
        for _ in send_blocks(blocks, rate_hz, parse_feed_url(self.url), speed, **send_options):
            pass
        return started_s

    def list_pids(self) -> list[int]:
        """Return the id of the main process, followed by the ids of its direct children."""
        main_pid = self.process.pid
        child_pids = [
            int(stat_path.parent.name)
            for stat_path in Path("/proc").glob("[0-9]*/stat")
            if _read_parent_pid(stat_path) == main_pid
        ]
        return [main_pid, *child_pids]

    def read_resident_mb(self) -> float:
        """Return the sum of the processes' resident memory, which counts shared pages twice."""
        page_count = 0
        for pid in self.list_pids():
            _, resident_pages, *_ = Path(f"/proc/{pid}/statm").read_text().split()
            page_count += int(resident_pages)
        return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6

    def read_peak_resident_mb(self) -> float:
        """Return the sum of each process's peak resident memory since it started."""
        total_kib = 0
        for pid in self.list_pids():
            status_text = Path(f"/proc/{pid}/status").read_text()
            total_kib += int(status_text.split("VmHWM:")[1].split()[0])
        return total_kib * 1024 / 1e6

    def read_unique_resident_mb(self) -> float:
        """Return the main process's resident memory, plus the private memory of its children."""
        total_kib = 0
        for pid in self.list_pids():
            key_prefix = "Rss:" if pid == self.process.pid else "Private_"
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith(key_prefix))
        return total_kib * 1024 / 1e6

    def read_cpu_time_s(self) -> float:
        """Return the total user and system CPU time of the daemon's running processes."""
        tick_count = 0
        for pid in self.list_pids():
            fields = _read_stat_fields(Path(f"/proc/{pid}/stat"))
            tick_count += int(fields[USER_TICKS_FIELD]) + int(fields[SYSTEM_TICKS_FIELD])
        return tick_count / os.sysconf("SC_CLK_TCK")

    def _read_records(self) -> None:
        with self._stdout:
            for line in self._stdout:
                self.records.append(json.loads(line) | {"seen_s": time.monotonic()})


def _read_stat_fields(stat_path: Path) -> list[str]:
    """Return the fields of `/proc/PID/stat` that follow the name, which may contain spaces."""
    return stat_path.read_text().rpartition(")")[2].split()


def _read_parent_pid(stat_path: Path) -> int | None:
    """Return the parent id in the file `/proc/PID/stat`, or None if the process has exited."""
    try:
        return int(_read_stat_fields(stat_path)[PARENT_PID_FIELD])
    except OSError:
        return None
