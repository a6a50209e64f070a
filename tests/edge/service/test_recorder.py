"""Tests that the other commands accept the files of `edge-daemon record` as one recording."""

import subprocess

import numpy as np

from edge.feeds import sender
from edge.recordings.clip import Clip, format_part_name, write_clip
from edge.site.feed_url import parse_feed_url
from tests.edge.harness import PERIMETER_SITE_OPTIONS
from tests.helpers import (
    BIN_DIRECTORY,
    EPOCH_S,
    filter_alarm_starts,
    find_free_port,
    parse_records,
    run_command,
    write_site_file,
)


def scan_alarm_labels(directory):
    result = run_command(
        "edge-daemon", "scan", directory, "--model=perimeter", "--json", check=True
    )
    return {alarm["label"] for alarm in filter_alarm_starts(parse_records(result.stdout))}


def test_recording_is_accepted_by_info_feed_and_scan(tmp_path, line):
    site_path = write_site_file(tmp_path, **PERIMETER_SITE_OPTIONS)
    output_directory = tmp_path / "recording"
    options = [site_path, "--out", output_directory, "--duration=29"]
    with subprocess.Popen(
        [BIN_DIRECTORY / "edge-daemon", "record", *options], stdout=subprocess.PIPE, text=True
    ) as process:
        # The second word of the first line is the feed's URL, with its actual port.
        feed_url = parse_feed_url(process.stdout.readline().split()[1])
        list(sender.send_blocks([line], 1000, feed_url, 15))
        assert "Saved 29.0 s" in process.stdout.read()

    info_result = run_command("edge-daemon", "info", output_directory, "--json")
    (metadata,) = parse_records(info_result.stdout)
    assert metadata["duration_s"] == 29
    assert metadata["rate_hz"] == 1000
    assert metadata["channels"] == 120

    destination_url = f"udp://127.0.0.1:{find_free_port()}"
    feed_result = run_command(
        "edge-daemon", "feed", output_directory, "--to", destination_url, "--speed=99"
    )
    assert "Sent 29.0 s" in feed_result.stdout

    assert scan_alarm_labels(output_directory) == {"digging", "walking"}


def test_recording_parts_are_scanned_as_one_stream(tmp_path, line):
    """Each part alone is too short for the model to score."""
    for part_index, part_samples in enumerate(np.array_split(line, 6)):
        start_ns = round(1e9 * EPOCH_S) + part_index * len(line) // 6 * 10**6
        clip = Clip(part_samples, rate_hz=1000, spacing_m=5, start_ns=start_ns)
        write_clip(clip, tmp_path / format_part_name(part_index))

    assert scan_alarm_labels(tmp_path) == {"digging", "walking"}
