"""Exports the journal's alarms as CSV, and labelled clips as training data for `edge-export`."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from edge.core.clock import parse_time
from edge.core.delimited import format_csv
from edge.core.errors import StateError
from edge.core.files import open_atomic, write_text
from edge.core.records import VEHICLE_LABELS, Record
from edge.recordings.clip import read_clip
from edge.storage.clip_store import get_clip_path
from edge.storage.database import TIME_ZONE_KEY
from edge.storage.journal_client import (
    OPERATOR_FIELDS,
    OPERATOR_NAME_FIELDS,
    JournalClient,
    JournalQuery,
)

ALARM_COLUMNS = (
    "id",
    "time",
    "state",
    "label",
    "score",
    "zone",
    "sensor",
    "channel",
    "position_m",
    "latitude",
    "longitude",
    "start_s",
    "end_s",
    "model",
    *OPERATOR_FIELDS,
    "model_id",
    "local_time",
    *OPERATOR_NAME_FIELDS,
    "severity",
    "permit",
    "speed_m_s",
    "zones",
)
CSV_CHUNK_ROWS = 2000
# The columns of a data set's labels.csv.
LABEL_COLUMNS = ("file", "label", "start_s", "end_s", "group")


def stream_alarms_csv(journal: JournalClient, query: JournalQuery) -> Iterator[str]:
    """Yield the alarms that match `query` as CSV text, in chunks of up to `CSV_CHUNK_ROWS` rows.

    The first chunk starts with a byte order mark, by which spreadsheets recognise UTF-8. The
    `local_time` column is in the site's time zone, or in UTC if the journal has none.
    """
    time_zone_name = journal.read_settings().get(TIME_ZONE_KEY)
    time_zone = ZoneInfo(time_zone_name) if time_zone_name else timezone.utc

    def build_row(alarm: Record) -> list[object]:
        local_time = datetime.fromtimestamp(parse_time(alarm["time"]), time_zone)
        alarm["local_time"] = local_time.isoformat(sep=" ", timespec="seconds")
        alarm["zones"] = "; ".join(alarm.get("zones") or filter(None, [alarm.get("zone")]))
        return [alarm.get(column) for column in ALARM_COLUMNS]

    rows = map(build_row, journal.iter_alarms(query))
    yield "\ufeff" + format_csv(ALARM_COLUMNS, islice(rows, CSV_CHUNK_ROWS))
    while chunk := list(islice(rows, CSV_CHUNK_ROWS)):
        yield format_csv(None, chunk)


class AnnotatedClip(NamedTuple):
    """A clip file and its training label, which make one row of labels.csv."""

    path: Path
    label: str
    span_s: tuple[float, ...]
    """The event's start and end, from the start of the clip. Empty if all of it is background."""
    group: str
    """The UTC date and the zone or channel, so that a split does not separate related clips."""


def iter_annotated_clips(
    alarms: Iterable[Record], state_directory: Path
) -> Iterator[AnnotatedClip | None]:
    """Yield the clip of each of `alarms` that has a verdict, or None if its file is missing."""
    for alarm in alarms:
        if not alarm["verdict"]:
            continue
        path = get_clip_path(state_directory, alarm["id"])
        group = f"{alarm['time'][:10]} {alarm['zone'] or alarm['channel']}"

        if not path.exists():
            yield None
        elif (
            alarm["verdict"] == "true" and (alarm["true_label"] or alarm["label"]) in VEHICLE_LABELS
        ):
            # Tracking raises these labels, and to the network a vehicle is background.
            yield AnnotatedClip(path, "background", (), group)
        elif alarm["verdict"] == "true":
            clip = read_clip(path)
            duration_s = len(clip.samples) / clip.rate_hz
            offsets_s = (alarm[key] - clip.start_s for key in ("start_s", "end_s"))
            span_s = tuple(min(duration_s, max(0, offset_s)) for offset_s in offsets_s)
            yield AnnotatedClip(path, alarm["true_label"] or alarm["label"], span_s, group)
        else:
            # The true label of a nuisance is not exported, because a model that was trained on
            # that label would learn to raise alarms for it.
            yield AnnotatedClip(path, "background", (), group)


def export_labelled_clips(
    annotated_clips: Iterable[AnnotatedClip | None], output_directory: Path
) -> tuple[int, int]:
    """Copy `annotated_clips` to `output_directory`, and list them in a labels.csv there.

    Returns:
        The number of clips that were written, and the number of missing clips (None items).

    Raises:
        StateError: `output_directory` is a file or is not empty, or there is no clip to export.
    """
    has_contents = output_directory.is_dir() and any(output_directory.iterdir())
    if output_directory.is_file() or has_contents:
        raise StateError(
            f"{output_directory}: is not empty, and any labels in it would be overwritten; "
            "give a new or empty directory"
        )

    clips = list(annotated_clips)
    rows = []
    for path, label, span_s, group in filter(None, clips):
        with open_atomic(output_directory / path.name) as file:
            file.write(path.read_bytes())
        time_columns = [f"{time_s:.3f}" for time_s in span_s] if span_s else ["", ""]
        rows.append([path.name, label, *time_columns, group])
    if not rows:
        raise StateError("there is nothing to export: no alarm has both a verdict and a clip")

    write_text(output_directory / "labels.csv", format_csv(LABEL_COLUMNS, rows))
    return len(rows), len(clips) - len(rows)
