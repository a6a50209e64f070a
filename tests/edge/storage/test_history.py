"""Tests of the history: its file format, quota, pooled views and the `history` command."""

import math
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.core.clock import format_utc_time
from edge.model.manifest import as_score
from edge.storage import history_file
from edge.storage.history_file import (
    LOGIT_QUANTISER,
    HistoryLayout,
    ModelDescriptor,
    pack_array,
    read_blocks,
)
from edge.storage.history_store import HistoryStore
from edge.storage.history_view import HistoryView
from tests.helpers import (
    EPOCH_S,
    assert_one_line_error,
    parse_records,
    process_streams,
    run_command,
)

CELL_COUNT = 50
POSITIONS_M = np.arange(CELL_COUNT) * 10
# The first 40 cells are in no zone (-1), and the others are in the zone "east".
ZONE_INDICES = np.arange(CELL_COUNT) // 40 - 1
THRESHOLD_LOGITS = np.ones(CELL_COUNT)
LAYOUT = HistoryLayout(
    channels=2 * CELL_COUNT,
    channel_step=2,
    spacing_m=5.0,
    row_s=2.0,
    models=(ModelDescriptor(model_id="m", network_id="n", labels=("digging",)),),
    zones=("east",),
    compressed_columns=pack_array(np.array([POSITIONS_M, ZONE_INDICES, THRESHOLD_LOGITS], "<f4")),
)


def write_history(state_directory, blocks, quota_bytes=1e9, disarmed_zones=()):
    """Store `blocks` at intervals of 10 s from `EPOCH_S`, and return the closed store."""
    with closing(HistoryStore(state_directory, quota_bytes)) as store:
        for index, rows in enumerate(blocks):
            store.save_block(LAYOUT, EPOCH_S + 10 * index, rows, dict(disarmed_zones))
    return store


def make_random_blocks(block_count):
    """Return uint8 codes with shape (block, row, plane, cell)."""
    return np.random.default_rng(0).integers(1, 120, (block_count, 5, 2, CELL_COUNT), np.uint8)


@given(offset_fraction=st.floats(0, 1), xor_mask=st.one_of(st.none(), st.integers(1, 255)))
def test_damaged_file_yields_earlier_blocks_and_no_corrupt_block(offset_fraction, xor_mask):
    """One byte is corrupted with `xor_mask`. If that is None, the file is truncated there."""
    blocks = make_random_blocks(6)
    with tempfile.TemporaryDirectory() as directory_name:
        state_directory = Path(directory_name)
        write_history(state_directory, blocks)
        ((_, path),) = history_file.list_history_files(state_directory)

        content = bytearray(path.read_bytes())
        offset = int(offset_fraction * (len(content) - 1))
        if xor_mask is None:
            del content[offset:]
        else:
            content[offset] ^= xor_mask
        path.write_bytes(content)
        recovered_blocks = list(read_blocks(state_directory, 0, math.inf))

    assert int(6 * offset_fraction) - 1 <= len(recovered_blocks) < 6
    for block in recovered_blocks:
        block_index = round(block.start_s - EPOCH_S) // 10
        np.testing.assert_array_equal(block.decode_rows(), blocks[block_index])


def test_oldest_files_are_deleted_when_the_quota_is_full(tmp_path):
    store = write_history(tmp_path, make_random_blocks(60), quota_bytes=20_000)
    assert store.error_message is None
    assert 15_000 < sum(path.stat().st_size for path in tmp_path.glob("history/*")) <= 20_000
    assert max(block.end_s for block in read_blocks(tmp_path, 0, math.inf)) == EPOCH_S + 600


def test_write_failure_sets_the_error_message(tmp_path):
    (tmp_path / "history").touch()
    store = write_history(tmp_path, make_random_blocks(1))
    assert "cannot be written" in store.error_message


@given(
    row_count=st.integers(1, 200),
    column_count=st.integers(1, 120),
    peak_row=st.integers(0, 29),
    peak_cell=st.integers(0, CELL_COUNT - 1),
)
def test_single_peak_is_preserved_at_every_view_size(row_count, column_count, peak_row, peak_cell):
    blocks = np.ones((6, 5, 2, CELL_COUNT), np.uint8)
    blocks[peak_row // 5, peak_row % 5, 1, peak_cell] = LOGIT_QUANTISER.encode(np.array(3.0))
    with tempfile.TemporaryDirectory() as directory_name:
        state_directory = Path(directory_name)
        write_history(state_directory, blocks, disarmed_zones={"east": "schedule"})
        view = HistoryView(
            state_directory,
            span_s=(EPOCH_S, EPOCH_S + 120),
            channels=range(100),
            row_count=row_count,
            max_column_count=column_count,
        )

    view_row, view_column = np.unravel_index(np.nanargmax(view.margins), view.margins.shape)
    assert view.margins[view_row, view_column] == 2
    assert abs(view_row * view.row_s - 2 * peak_row) <= view.row_s + 2
    logit, threshold, channel = view.curves.by_label["digging"][view_row].tolist()
    assert logit == 3
    assert threshold == 1
    assert channel == 2 * peak_cell + 1

    # The blocks cover only the first half of the view's 120 s.
    assert not np.isnan(view.levels_db[: row_count // 2 - 1]).any()
    assert np.isnan(view.levels_db[row_count // 2 + 1 :]).all()

    # The first column includes the disarmed zone only if it is the only column.
    assert view.is_disarmed[0, 0] == (column_count == 1)
    assert view.is_disarmed[0, -1]


def test_history_command_reports_peak_scores_and_writes_a_plot(tmp_path, line):
    alarms = process_streams(tmp_path, "perimeter", [line], rate_hz=1000, spacing_m=5)
    digging_alarm, _ = sorted(alarms, key=lambda alarm: alarm["label"])
    since = format_utc_time(EPOCH_S)
    until = format_utc_time(EPOCH_S + 60)
    plot_path = tmp_path / "history.png"

    def run_history(*options):
        return run_command("edge-daemon", "history", "--state", tmp_path, *options)

    def query_report(*options):
        result = run_history("--since", since, "--until", until, "--json", *options)
        (report,) = parse_records(result.stdout)
        return report

    event_report = query_report("--metres", 100, 200, "--plot", plot_path)
    peak = event_report["highest"][0]
    assert peak["label"] == "digging"
    assert peak["position_m"] == pytest.approx(150, abs=10)
    alarm_logit = math.atanh(2 * digging_alarm["score"] - 1) * 2
    assert peak["threshold"] < peak["score"] <= as_score(alarm_logit + 0.2)
    assert [alarm["id"] for alarm in event_report["alarms"]] == [digging_alarm["id"]]
    assert event_report["model_ids"] == [digging_alarm["model_id"]]
    assert event_report["unwatched"][-1] == [format_utc_time(EPOCH_S + 30), until]
    assert plot_path.stat().st_size > 20_000

    # An alarm that started before the range is listed if it was still open within it.
    for offset_s, expected_ids in ((-1, [digging_alarm["id"]]), (1, [])):
        late_since = format_utc_time(EPOCH_S + digging_alarm["end_s"] + offset_s)
        late_report = query_report("--metres", 100, 200, "--since", late_since)
        assert [alarm["id"] for alarm in late_report["alarms"]] == expected_ids

    background_report = query_report("--channels", 55, 65)
    assert all(peak["score"] < peak["threshold"] for peak in background_report["highest"])

    assert "Monitored: 0.0%" in run_history("--at=2020-01-01").stdout
    assert_one_line_error(run_history("--zone=east"), "no zone named 'east'")
