"""Tests that the intake process buffers samples independently, and is replaced if it fails."""

import os
import signal
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import pytest

from edge.core.stream import Gap, SampleBlock
from edge.feeds import handoff
from edge.feeds.health import FeedHealth
from edge.testing.daemon_process import DaemonProcess
from tests.edge.harness import LOOPBACK_URL
from tests.helpers import (
    get_daemon_alarms,
    get_daemon_faults,
    pack_frames,
    send_datagrams,
    wait_until,
)


def is_process_running(pid):
    """Return whether process `pid` exists and is not a zombie."""
    stat_path = Path(f"/proc/{pid}/stat")
    return stat_path.exists() and ") Z" not in stat_path.read_text()


def test_intake_buffers_samples_while_detector_is_suspended(samples, expected):
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        daemon.process.send_signal(signal.SIGSTOP)
        send_datagrams(daemon.url, pack_frames(samples, samples_per_frame=4))
        daemon.process.send_signal(signal.SIGCONT)
        assert daemon.stop()["samples"] == len(samples)
    assert get_daemon_alarms(daemon) == expected


def test_backlog_sheds_oldest_blocks_first():
    detector_pipe, intake_pipe = Pipe()
    memory = handoff.allocate_shared_slots()
    health = FeedHealth(now_s=0.0)
    outbox = handoff.Outbox(intake_pipe, memory, health, handoff.create_block_pool(memory))

    # Each block's samples equal its arrival time. The first four exceed the backlog's 10 s limit.
    for time_s in range(15):
        health.now_s = time_s
        health.record_arrival()
        outbox.put([SampleBlock(np.full((100, 2), time_s), time_ns=0)])
    outbox.send(health.poll_fault_changes())

    gap, retained_block, _ = handoff.unpack_slot(detector_pipe.recv(), detector_pipe, memory)
    assert gap == Gap(400, is_shed=True)
    assert health.counts.samples_shed == 400
    assert retained_block.samples[::100, 0].tolist() == list(range(4, 15))


def test_intake_exits_when_daemon_is_killed():
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        _, intake_pid = daemon.list_pids()
        daemon.process.kill()
        wait_until(lambda: not is_process_running(intake_pid))


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
def test_failed_intake_is_replaced_and_counts_continue(samples, signal_number):
    packets = pack_frames(samples, samples_per_frame=200)
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        send_datagrams(daemon.url, packets)
        wait_until(lambda: ("silent_feed", "open") in get_daemon_faults(daemon))

        _, intake_pid = daemon.list_pids()
        os.kill(intake_pid, signal_number)
        # The fault's message is updated once the replacement has opened the feed.
        wait_until(
            lambda: ("intake_restarted", "update") in get_daemon_faults(daemon), timeout_s=40
        )
        assert not is_process_running(intake_pid)

        send_datagrams(daemon.url, packets)
        summary = daemon.stop()

    assert summary["alarms"] == 6
    assert summary["samples"] == 2 * len(samples)


def test_sigterm_stops_daemon_while_intake_is_suspended():
    with DaemonProcess("--feed", LOOPBACK_URL) as daemon:
        intake_pid = daemon.list_pids()[1]
        os.kill(intake_pid, signal.SIGSTOP)

        assert daemon.stop()["type"] == "summary"
        assert daemon.process.returncode == 0
        assert not is_process_running(intake_pid)
