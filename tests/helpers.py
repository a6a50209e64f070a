"""Helper functions that the test modules share.

They simulate samples, run detectors and commands, send frames to a daemon, and read its records.
"""

import json
import os
import socket
import struct
import subprocess
import sys
import time
import tty
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from edge import Alarm, Detector
from edge.core.clock import Clocks
from edge.core.stream import SampleBlock, Source
from edge.feeds.transports.udp import create_receive_socket
from edge.service.core import DaemonCore
from edge.service.stream_processor import StreamProcessor
from edge.simulate.tunnel import tunnel_scene
from edge.site.feed_url import parse_feed_url
from edge.site.loading import load_site
from edge.site.site_file import read_site
from edge.storage.annotations import Annotator
from edge.storage.exports import export_labelled_clips, iter_annotated_clips
from edge.storage.journal import Journal
from edge.storage.journal_client import JournalClient, JournalQuery

REPOSITORY_ROOT = Path(__file__).parent.parent
BIN_DIRECTORY = Path(sys.executable).parent
# This Unix time is 2027-01-15 08:00 UTC, which is a Friday.
EPOCH_S = 1_800_000_000
SAMPLE_TYPE_CODES = {"int16": 1, "int32": 2, "float32": 3}
POLL_INTERVAL_S = 0.02


def simulate_tunnel_samples(**options):
    """Return the samples of `tunnel_scene(**options)`, with shape (time, channel)."""
    return tunnel_scene(**options).samples()


def detect_alarms(model, samples, rate_hz=4000, split_indices=(), **options):
    """Return every alarm that a `Detector` with `options` reports for `samples`.

    The samples have shape (time, channel), and are split into blocks at `split_indices`.
    """
    detector = Detector(model, rate_hz, samples.shape[1], **options)
    alarms = []
    for block in np.split(samples, sorted(split_indices)):
        alarms += detector.push(block)
    return alarms + detector.finish()


def simulate_line_samples(line, duration_s, *events):
    """Return `duration_s` of float32 samples from `line`, with shape (time, channel).

    Each of `events` is a tuple (kind, position_m, start_s, length_s, level_db).
    """
    scene = line.scene(duration_s, [line.event(*event) for event in events])
    return scene.samples().astype(np.float32)


def detect_alarm_positions(model, samples, line):
    """Return the sorted (label, position_m) of the alarms that `samples` from `line` raise."""
    alarms = detect_alarms(model, samples, line.rate_hz, spacing_m=line.spacing_m)
    return sorted((alarm.label, alarm.position_m) for alarm in alarms if alarm.state == "start")


def expect_alarm_near(label, position_m, tolerance_m=10):
    """Return a value that equals an item of `detect_alarm_positions`, within `tolerance_m`."""
    return label, pytest.approx(position_m, abs=tolerance_m)


def list_alarm_starts(alarms):
    """Return the (channel, start_s) of each `Alarm` whose state is "start"."""
    return [(alarm.channel, alarm.start_s) for alarm in alarms if alarm.state == "start"]


def pack_frame(
    samples,
    sample_index,
    stream_id=1,
    first_channel=0,
    total_channel_count=None,
    rate_hz=4000,
    time_ns=0,
    version=1,
):
    """Pack `samples`, of shape (time, channel), into one native frame.

    The other parameters are the header fields in the table in `docs/feeds.md`. This function does
    not use the product's encoder, so that the tests check the decoder against that table.
    """
    sample_count, channel_count = samples.shape
    if total_channel_count is None:
        total_channel_count = channel_count

    header = struct.pack(
        "<4sBBHIHHQqIf",
        b"DASE",
        version,
        SAMPLE_TYPE_CODES[samples.dtype.name],
        sample_count,
        first_channel,
        channel_count,
        stream_id,
        sample_index,
        time_ns,
        total_channel_count,
        rate_hz,
    )
    return header + samples.tobytes()


def pack_frames(samples, samples_per_frame=40, start_index=0, **options):
    """Pack `samples` into consecutive frames from `start_index`, with `pack_frame`'s `options`."""
    return [
        pack_frame(samples[offset : offset + samples_per_frame], start_index + offset, **options)
        for offset in range(0, len(samples), samples_per_frame)
    ]


def run_command(name, *arguments, timeout_s=240, **options):
    """Run the installed command `name`, and capture its output as text, whatever its exit status.

    `options` are passed to `subprocess.run`.
    """
    return subprocess.run(
        [BIN_DIRECTORY / name, *(str(argument) for argument in arguments)],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        **options,
    )


def parse_records(output, record_type=None):
    """Parse the JSON lines in `output`, and return all records, or those of `record_type`."""
    records = [json.loads(line) for line in output.splitlines()]
    return filter_by_type(records, record_type) if record_type else records


def filter_by_type(records, record_type):
    """Return the `records` whose "type" is `record_type`."""
    return [record for record in records if record["type"] == record_type]


def assert_one_line_error(result, expected_text):
    """Assert that the process `result` failed with one error line that contains `expected_text`."""
    assert result.returncode == 1
    # Ignore a scan's progress lines, which appear only if the machine is slow.
    (error_line,) = (line for line in result.stderr.splitlines() if not line.startswith("Scanned "))
    assert error_line.startswith("Error: ")
    assert expected_text in error_line


def wait_until(condition, timeout_s=20):
    """Poll `condition()` until it is true, and fail the test if that takes over `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, f"timed out: condition is false after {timeout_s} s"
        time.sleep(POLL_INTERVAL_S)


def send_datagrams(url, packets, burst_size=8):
    """Send `packets` to the loopback UDP port of `url`, and wait until the receiver has read them.

    Before every `burst_size` packets, wait until the receiver's buffer is at most half full, so
    that the kernel drops none of them. The process that reads the socket must not be suspended.
    """
    feed_url = parse_feed_url(url)
    port = feed_url.port
    # The system limits the buffer's size, so measure it on an unbound socket like the receiver's.
    probe_socket, _ = create_receive_socket(feed_url)
    with probe_socket:
        buffer_bytes = probe_socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)

    with socket.socket(type=socket.SOCK_DGRAM) as send_socket:
        for packet_index, packet in enumerate(packets):
            if packet_index % burst_size == 0:
                wait_until(lambda: _read_queued_bytes(port) <= buffer_bytes // 2)
            send_socket.sendto(packet, ("127.0.0.1", port))
    wait_until(lambda: _read_queued_bytes(port) == 0)


def _read_queued_bytes(port):
    """Return the size of the receive queue of IPv4 UDP `port`, or 0 if the port is not bound."""
    _, *socket_lines = Path("/proc/net/udp").read_text().splitlines()
    for line in socket_lines:
        # The fields are hexadecimal: "ADDRESS:PORT", and "TRANSMIT_BYTES:RECEIVE_BYTES".
        _, local_address, _, _, queue_sizes, *_ = line.split()
        if local_address.endswith(f":{port:04X}"):
            return int(queue_sizes.partition(":")[2], 16)
    return 0


def extract_alarm_fields(records):
    """Return the alarm `records`, each reduced to the fields of the Python API's `Alarm`."""
    return [
        {name: record[name] for name in Alarm.__dataclass_fields__}
        for record in filter_by_type(records, "alarm")
    ]


def get_daemon_alarms(daemon):
    """Return the alarms that a `DaemonProcess` has printed, as `extract_alarm_fields` does."""
    return extract_alarm_fields(daemon.records)


def get_daemon_faults(daemon):
    """Return the (kind, state) of each fault record that a `DaemonProcess` has printed."""
    return [(record["kind"], record["state"]) for record in filter_by_type(daemon.records, "fault")]


def open_linked_pty(link_path):
    """Simulate a serial device at `link_path`, and return a binary file that writes to it.

    The device is a raw pseudoterminal. Its symbolic link replaces any existing file at `link_path`.
    """
    master_fd, slave_fd = os.openpty()
    tty.setraw(slave_fd)
    link_path.unlink(missing_ok=True)
    link_path.symlink_to(os.ttyname(slave_fd))
    os.close(slave_fd)
    return os.fdopen(master_fd, "wb")


def write_site_file(directory, tables_toml="", feed="", models='"tunnel"', top_level_toml=""):
    """Write `directory/site.toml` with a loopback UDP feed, and return its path.

    Args:
        directory: The directory of the site file, whose state directory is `directory/state`.
        tables_toml: The TOML of additional tables.
        feed: The TOML of additional keys in the `[feed]` table.
        models: The TOML of the items in the `models` array.
        top_level_toml: The TOML of additional top-level keys.
    """
    sections = [
        f"models = [{models}]",
        'state = "state"',
        top_level_toml,
        "[feed]",
        'url = "udp://127.0.0.1:0"',
        feed,
        tables_toml,
    ]
    path = directory / "site.toml"
    path.write_text("\n".join(sections))
    return path


def filter_alarm_starts(records):
    """Return the alarm `records` whose state is "start"."""
    return [record for record in filter_by_type(records, "alarm") if record["state"] == "start"]


def read_journal_alarms(state_directory):
    """Return every alarm in the journal of `state_directory`."""
    return list(JournalClient(state_directory).iter_alarms(JournalQuery()))


def write_journal(state_directory, *records):
    """Commit `records` to the journal of `state_directory`, which is created if necessary."""
    with closing(Journal(state_directory, output_names=[], wall_s=0)) as journal:
        journal.write(list(records))


def process_streams(
    state_directory, model, streams, rate_hz, spacing_m=None, start_s=EPOCH_S, **site_overrides
):
    """Process `streams` as the daemon would, but without a feed, and return the journal's alarms.

    Args:
        state_directory: The directory that receives the journal, clips and other state.
        model: The name or path of a bundle.
        streams: The samples of each stream, with shape (time, channel).
        rate_hz: The sample rate.
        spacing_m: The channel spacing, or None for point sensors.
        start_s: The Unix time of the first stream. Each later stream starts 600 s after the last.
        site_overrides: Other keys of the site file.
    """
    settings = read_site(None, models=[str(model)], feed={"spacing_m": spacing_m}, **site_overrides)
    site = load_site(settings)

    with DaemonCore(site, state_directory, output_names=(), clocks=Clocks()) as core:
        for stream_index, samples in enumerate(streams):
            processor = StreamProcessor(
                site=site,
                source=Source(stream_id=0, channel_count=samples.shape[1], rate_hz=rate_hz),
                start_s=0,
                services=core.services,
            )
            time_ns = (start_s + 600 * stream_index) * 10**9
            list(processor.run([SampleBlock(samples, time_ns)]))
    return read_journal_alarms(state_directory)


def export_labelled_alarm_clips(state_directory, *arguments, true_labels=()):
    """Run `process_streams` with `arguments`, give every alarm a verdict, and export the clips.

    The verdict is "true" if the alarm's label is in `true_labels`, and "nuisance" otherwise.

    Returns:
        The directory of the exported clips.
    """
    alarms = process_streams(state_directory, *arguments)
    verdicts = {
        alarm["id"]: "true" if alarm["label"] in true_labels else "nuisance" for alarm in alarms
    }
    Annotator(state_directory).set_verdicts(verdicts)

    output_directory = state_directory / "labelled"
    clips = iter_annotated_clips(read_journal_alarms(state_directory), state_directory)
    export_labelled_clips(clips, output_directory)
    return output_directory


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        return probe_socket.getsockname()[1]


def load_recipe_front_end(recipe_name):
    """Return a recipe's front end, or skip the test if the `export` extra is not installed."""
    return pytest.importorskip("export.tasks.registry").load_recipe(recipe_name).front_end
