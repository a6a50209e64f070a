"""Tests that fixed scenes produce the records in `tests/stored/`, both live and scanned.

These tests detect any unintended change in detection. After a deliberate change, such as a new
bundle, run them with DASEDGE_RESTORE=1 to overwrite the stored records, and review the diff.
"""

import json
import os

import numpy as np
import pytest

from edge.simulate.scenes import SCENE_FACTORIES
from edge.testing.daemon_process import DaemonProcess
from tests.helpers import (
    REPOSITORY_ROOT,
    filter_by_type,
    pack_frame,
    parse_records,
    run_command,
    send_datagrams,
    write_site_file,
)

EPOCH_NS = 1_800_000_000 * 10**9
# These fields are not compared, because they vary between runs or with the timing of the packets.
# The records of release 0.3.0 also lack the first four, which other tests cover.
IGNORED_FIELDS = {
    "severity",
    "permit",
    "direction",
    "clips",
    "event",
    "model_id",
    "track",
    "zones",
    "speed_m_s",
    "seen_s",
    "file",
    "raised",
    "reported",
    "first_notified",
    "kernel_drops",
}
# Each value is a channel count and a duration in seconds.
SCENE_SIZES = {"tunnel": (4, 24), "perimeter": (200, 40), "events": (60, 24)}
# These are the shipped bundles of release 0.3.0. Their records must never be overwritten.
RELEASED_BUNDLE_NAMES = ("perimeter-format-3", "tunnel-format-3")
BLOCKS_PER_SECOND = 50
# These blocks are omitted, which leaves one gap of 0.06 s and one of 1.8 s.
LOST_BLOCK_INDICES = {*range(400, 403), *range(900, 990)}
# The fibre is cut at this channel, which only the `perimeter` scene has.
CUT_CHANNEL = 190

ZONES_TOML = """\
[[zones]]
name = "near"
channels = [0, 2]
[[zones]]
name = "middle"
channels = [3, 50]
"""
SENSOR_GROUP_TOML = """\
[[sensors]]
channel = 0
name = "s0"
group = "ring"
[[sensors]]
channel = 3
name = "s3"
group = "ring"
"""


def simulate_impaired_scene(model_name):
    """Simulate the scene of `model_name` with two gaps and a cut fibre.

    Returns:
        The scene, and the (start_index, samples) of each block that is not lost.
    """
    channel_count, duration_s = SCENE_SIZES[model_name]
    scene = SCENE_FACTORIES[model_name](seed=3, duration_s=duration_s, channels=channel_count)
    samples = scene.samples()
    samples[:, CUT_CHANNEL:] = 0

    samples_per_block = round(scene.rate_hz / BLOCKS_PER_SECOND)
    blocks = []
    for block_index, block in enumerate(np.split(samples, duration_s * BLOCKS_PER_SECOND)):
        if block_index not in LOST_BLOCK_INDICES:
            blocks.append((block_index * samples_per_block, block))
    return scene, blocks


def compute_time_ns(sample_index, rate_hz):
    """Return the Unix time of time step `sample_index`, in a stream that starts at `EPOCH_NS`."""
    return EPOCH_NS + round(1e9 * sample_index / rate_hz)


def read_clip_records(state_directory):
    """Return a record of the start time and first channel of each clip in `state_directory`."""
    records = []
    for path in sorted(state_directory.glob("evidence/*")):
        with np.load(path) as clip:
            fields = {key: clip[key].item() for key in ("start_s", "first_channel")}
        records.append({"type": "clip", **fields})
    return records


def assert_records_match_stored(name, records):
    """Assert that `records` equal those in `tests/stored/NAME.jsonl`, except `IGNORED_FIELDS`."""
    path = REPOSITORY_ROOT / f"tests/stored/{name}.jsonl"
    actual_records = [
        {key: value for key, value in record.items() if key not in IGNORED_FIELDS}
        for record in records
    ]
    if os.environ.get("DASEDGE_RESTORE") and not name.startswith(RELEASED_BUNDLE_NAMES):
        lines = [f"{json.dumps(record, sort_keys=True)}\n" for record in actual_records]
        path.write_text("".join(lines))

    expected_records = parse_records(path.read_text())
    assert filter_by_type(expected_records, "alarm")
    for record in expected_records:
        # Scores need a tolerance, because processors round the front end's transform differently.
        if "score" in record:
            record["score"] = pytest.approx(record["score"], abs=0.03)
    assert actual_records == expected_records


@pytest.mark.parametrize("model_name", SCENE_FACTORIES)
def test_live_records_match_stored_records(tmp_path, model_name):
    scene, blocks = simulate_impaired_scene(model_name)
    frames = []
    for start_index, block in blocks:
        time_ns = compute_time_ns(start_index, scene.rate_hz)
        frames.append(pack_frame(block, start_index, rate_hz=scene.rate_hz, time_ns=time_ns))

    tables_toml = ZONES_TOML
    if model_name == "tunnel":
        tables_toml += SENSOR_GROUP_TOML
    feed_toml = f"spacing_m = {scene.spacing_m}" if scene.spacing_m else ""
    site_path = write_site_file(tmp_path, tables_toml, feed=feed_toml, models=f'"{model_name}"')

    with DaemonProcess(str(site_path)) as daemon:
        send_datagrams(daemon.url, frames, burst_size=1)
        summary = daemon.stop()

    alarms = filter_by_type(daemon.records, "alarm")
    clips = read_clip_records(tmp_path / "state")
    cut_messages = [
        record["message"] for record in daemon.records if record.get("kind") == "fibre_cut"
    ]
    records = [*alarms, *clips, summary | {"cuts": cut_messages}]
    assert_records_match_stored(f"{model_name}-live", records)


@pytest.mark.parametrize("name", [*SCENE_FACTORIES, *RELEASED_BUNDLE_NAMES])
def test_scanned_records_match_stored_records(tmp_path, name):
    model = REPOSITORY_ROOT / f"tests/stored/{name}.dasedge" if "-" in name else name
    scene, blocks = simulate_impaired_scene(name.partition("-")[0])
    metadata = {"rate_hz": scene.rate_hz}
    if scene.spacing_m:
        metadata["spacing_m"] = scene.spacing_m

    # Each gap is the boundary between two files.
    for file_index, file_blocks in enumerate([blocks[:400], blocks[400:897], blocks[897:]]):
        start_index, _ = file_blocks[0]
        np.savez(
            tmp_path / f"{file_index}.npz",
            samples=np.concatenate([block for _, block in file_blocks]),
            start_ns=compute_time_ns(start_index, scene.rate_hz),
            **metadata,
        )

    arguments = ["scan", ".", f"--model={model}", "--json"]
    continuous_output = run_command("edge-daemon", *arguments, "--continuous", cwd=tmp_path).stdout
    per_file_output = run_command("edge-daemon", *arguments, "--separate", cwd=tmp_path).stdout
    records = parse_records(continuous_output + per_file_output)

    # The stored records have neither the cut nor `notify`, because release 0.3.0 wrote some.
    cuts = [record for record in records if record.get("kind") == "fibre_cut"]
    # The continuous scan reports the cut once, as do the two files that are long enough.
    expected_count = 3 if scene.channel_count > CUT_CHANNEL else 0
    assert [f"channel {CUT_CHANNEL} " in cut["message"] for cut in cuts] == [True] * expected_count
    assert all(fault.pop("notify") for fault in filter_by_type(records, "fault"))
    other_records = [record for record in records if record not in cuts]
    assert_records_match_stored(f"{name}-scanned", other_records)
