"""Queries the journal for the commands and the console.

Each query opens its own connection, so it works from any thread or process, whether or not a daemon
is running.
"""

import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from edge.alarms.arming import OperatorSuppression
from edge.alarms.permits import Permit
from edge.core.clock import format_utc_time, parse_time
from edge.core.errors import StateError
from edge.core.records import Record, get_default_severity
from edge.core.settings import Settings
from edge.storage.command_queue import (
    PUBLISH_CHANGE_COMMAND,
    SAVE_MONITORED_TIME_COMMAND,
    read_commands,
    submit_command,
)
from edge.storage.database import MODELS_KEY, PERMIT_PREFIX, SUPPRESSION_PREFIX, read_settings
from edge.storage.state_directory import is_state_locked
from edge.storage.transactions import open_for_reading

SAVE_MONITORED_TIME_TIMEOUT_S = 3.0

# The annotation columns of the `alarms` table and of the `operators` table.
OPERATOR_FIELDS = ("acknowledged", "verdict", "true_label", "note")
OPERATOR_NAME_FIELDS = ("acknowledged_by", "judged_by")
ANNOTATION_FIELDS = ("time", "operator", "action", "verdict", "true_label", "note")
PAGE_SIZE = 1000

RecordId = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
"""A non-negative integer that fits in an SQLite INTEGER."""
AlarmStatus = Literal[
    "open", "unacknowledged", "current", "past", "judged", "unjudged", "true", "nuisance"
]
"""An alarm is "current" if it is open or unacknowledged, and otherwise "past"."""


class JournalQuery(Settings, frozen=True, kw_only=True):
    """Filters on journal records. A record must match every filter that is not None.

    `since` is inclusive and `until` is exclusive. Both are compared as text, so they must be UTC
    times in the format of `format_utc_time`.
    """

    id: RecordId | None = None
    label: str | None = None
    zone: str | None = None
    since: str | None = None
    until: str | None = None
    only: AlarmStatus | None = None
    before: RecordId | None = None
    """Select only the alarms that were journalled before the alarm with this id."""
    limit: RecordId | None = None
    """Select only this number of the latest matching alarms."""


# The SQL condition for each field of `JournalQuery`, and for each value of its `only` field.
_FIELD_CONDITIONS = {
    "id": "id = :id",
    "label": "label = :label",
    "since": "time >= :since",
    "zone": "(zone = :zone OR :zone IN (SELECT value FROM json_each(record, '$.zones')))",
    "until": "time < :until",
    "ends_since": (
        "julianday(time) + (json_extract(record, '$.end_s') - json_extract(record, '$.start_s')) "
        "/ 86400.0 >= julianday(:ends_since)"
    ),
    "before": "serial < (SELECT serial FROM alarms WHERE id = :before)",
}
_STATUS_CONDITIONS = {
    None: "1",
    "open": "state != 'end'",
    "unacknowledged": "acknowledged IS NULL",
    "judged": "verdict IS NOT NULL",
    "unjudged": "verdict IS NULL",
    "true": "verdict = 'true'",
    "nuisance": "verdict = 'nuisance'",
    "past": "state = 'end' AND acknowledged IS NOT NULL",
    # This is a UNION rather than an OR, so that each half uses its partial index.
    "current": (
        "serial IN (SELECT serial FROM alarms WHERE state != 'end' "
        "UNION SELECT serial FROM alarms WHERE acknowledged IS NULL)"
    ),
}
# As text, this sorts after every timestamp.
_MAX_TIME_TEXT = "9999"


class FaultSpan(NamedTuple):
    """An interval, in Unix times, during which a fault was open."""

    kind: str
    since_s: float
    until_s: float
    message: str

    def to_record(self) -> Record:
        """Return the span as a JSON-compatible record, with its times as UTC text."""
        return {
            "kind": self.kind,
            "since": format_utc_time(self.since_s),
            "until": format_utc_time(self.until_s),
            "message": self.message,
        }


def extract_suppressions(settings: Mapping[str, Any]) -> list[OperatorSuppression]:
    """Return the operators' suppressions in the journal's `settings`, including expired ones."""
    return [
        value for key, value in settings.items() if key.startswith(SUPPRESSION_PREFIX) and value
    ]


def extract_permits(settings: Mapping[str, Any]) -> list[Permit]:
    """Return the operators' permits in the journal's `settings`, including expired ones."""
    return [value for key, value in settings.items() if key.startswith(PERMIT_PREFIX) and value]


def _decode_alarm(record_json: str, annotations: Record) -> Record:
    alarm = msgspec.json.decode(record_json) | annotations
    alarm.setdefault("severity", get_default_severity(alarm["label"]))
    # A new notification clears `acknowledged`, but not the stored operator name.
    if not alarm["acknowledged"]:
        alarm["acknowledged_by"] = None
    return alarm


class JournalClient:
    """Queries the journal in `state_directory`. A query raises `StateError` if it is unreadable."""

    def __init__(self, state_directory: Path) -> None:
        self.state_directory = state_directory

    def iter_alarms(self, query: JournalQuery, ends_since: str | None = None) -> Iterator[Record]:
        """Yield the latest record of each alarm that matches `query`, oldest alarm first.

        Each record also has the fields in `OPERATOR_FIELDS` and `OPERATOR_NAME_FIELDS`. If the UTC
        time `ends_since` is given, alarms whose latest hit precedes it are omitted.
        """
        parameters = msgspec.structs.asdict(query) | {"ends_since": ends_since}
        conditions = [_STATUS_CONDITIONS[query.only]]
        conditions += [sql for key, sql in _FIELD_CONDITIONS.items() if parameters[key] is not None]
        # SQLite treats a negative limit as no limit.
        parameters["limit"] = -1 if query.limit is None else query.limit
        serials_sql = (
            f"SELECT serial FROM alarms WHERE {' AND '.join(conditions)} "
            "ORDER BY serial DESC LIMIT :limit"
        )
        fields = (*OPERATOR_FIELDS, *OPERATOR_NAME_FIELDS)

        with open_for_reading(self.state_directory) as database:
            serials = array(
                "q", (serial for (serial,) in database.execute(serials_sql, parameters))
            )
            # Each page is a separate query, because an open one would block WAL checkpoints for as
            # long as the caller is slow.
            for end_index in range(len(serials), 0, -PAGE_SIZE):
                page_serials = serials[max(0, end_index - PAGE_SIZE) : end_index]
                rows = database.execute(
                    f"SELECT record, {', '.join(fields)} FROM alarms "
                    "LEFT JOIN operators USING (id) "
                    f"WHERE serial IN ({','.join(map(str, page_serials))}) ORDER BY serial"
                ).fetchall()
                for record_json, *values in rows:
                    yield _decode_alarm(record_json, dict(zip(fields, values, strict=True)))

    def read_annotations(self, alarm_id: int) -> list[Record]:
        """Return every acknowledgement, verdict and note of alarm `alarm_id`, oldest first."""
        rows = self._query_rows(
            f"SELECT {', '.join(ANNOTATION_FIELDS)} FROM annotations "
            "WHERE alarm_id = ? ORDER BY serial",
            [alarm_id],
        )
        return [dict(zip(ANNOTATION_FIELDS, row, strict=True)) for row in rows]

    def read_first_acknowledgements(self, since: str) -> dict[int, str]:
        """Return the UTC time of each alarm's first acknowledgement from `since`, by alarm id."""
        sql = (
            "SELECT alarm_id, min(time) FROM annotations "
            "WHERE action = 'acknowledge' AND time >= ? GROUP BY alarm_id"
        )
        return dict(self._query_rows(sql, [since]))

    def read_labelled_spans(self) -> list[Record]:
        """Return the spans that operators have labelled for training, with their ids."""
        rows = self._query_rows("SELECT id, span FROM spans")
        return [msgspec.json.decode(span_json) | {"id": span_id} for span_id, span_json in rows]

    def count_unacknowledged(self) -> int:
        """Return the number of alarms, open or ended, that have not been acknowledged."""
        with open_for_reading(self.state_directory) as database:
            sql = "SELECT count(*) FROM alarms WHERE acknowledged IS NULL"
            return database.execute(sql).fetchone()[0]

    def read_faults(self) -> list[Record]:
        """Return every fault record that the event log retains, oldest first."""
        with open_for_reading(self.state_directory) as database:
            # The unary plus stops SQLite from using the `faults` index, which is ordered by kind.
            rows = database.execute("SELECT record FROM events WHERE +fault IS NOT NULL")
            return [msgspec.json.decode(record_json) for (record_json,) in rows]

    def read_fault_spans(self, since_s: float, until_s: float) -> list[FaultSpan]:
        """Return the faults that were open between the Unix times `since_s` and `until_s`.

        Each span is clipped to that interval, and has the message that applied at its start.
        """
        open_spans: dict[str, FaultSpan] = {}
        spans = []
        for fault in self.read_faults():
            kind = fault["kind"]
            time_s = parse_time(fault["time"])
            if fault["state"] == "clear":
                if kind in open_spans:
                    spans.append(open_spans.pop(kind)._replace(until_s=min(time_s, until_s)))
            elif kind not in open_spans or time_s <= since_s:
                open_spans[kind] = FaultSpan(kind, max(time_s, since_s), until_s, fault["message"])

        spans += open_spans.values()
        return [span for span in spans if span.since_s < span.until_s]

    def read_changes(self, query: JournalQuery) -> list[Record]:
        """Return the suppressions, reloads, model changes and commissionings, in order of time.

        The result includes pending changes that no daemon has published yet. Only the `since`,
        `until` and `zone` filters of `query` apply.
        """
        with open_for_reading(self.state_directory) as database:
            # One transaction lists a change once, even if the daemon is publishing it.
            database.execute("BEGIN")
            rows = database.execute("SELECT record FROM changes")
            changes = [msgspec.json.decode(record_json) for (record_json,) in rows]
            commands = read_commands(database)
        changes += [
            command.arguments
            for command in commands
            if command.kind == PUBLISH_CHANGE_COMMAND and not command.arguments.get("ids")
        ]

        since = query.since or ""
        until = query.until or _MAX_TIME_TEXT
        matching_changes = [
            change
            for change in changes
            if since <= change["time"] < until and query.zone in (None, change.get("zone"))
        ]
        return sorted(matching_changes, key=lambda change: change["time"])

    def read_model_ids(self, since_s: float, until_s: float) -> list[str]:
        """Return the ids of the models in use between the Unix times `since_s` and `until_s`."""
        later_changes = self.read_changes(JournalQuery(since=format_utc_time(since_s)))
        model_changes = [change for change in later_changes if change["type"] == "model"]
        if model_changes:
            initial_ids = model_changes[0]["was"]
        else:
            initial_ids = self.read_settings().get(MODELS_KEY, [])

        loaded_id_lists = (
            change["model_ids"]
            for change in model_changes
            if change["time"] < format_utc_time(until_s)
        )
        return list(dict.fromkeys(itertools.chain(initial_ids, *loaded_id_lists)))

    def read_settings(self) -> dict[str, Any]:
        """Return the decoded settings table, whose keys `edge.storage.database` defines."""
        with open_for_reading(self.state_directory) as database:
            return read_settings(database)

    def read_daily_monitored_time(self, query: JournalQuery) -> list[Record]:
        """Return each zone's armed and monitored seconds on each UTC day that `query` overlaps.

        Only the `since`, `until` and `zone` filters of `query` apply.
        """
        self._sync_monitored_time()
        first_day = (query.since or "")[:10]
        rows = self._query_rows(
            "SELECT date(since_s, 'unixepoch') AS day, zone, sum(armed_s), sum(watched_s) "
            "FROM watched_spans WHERE day >= ? AND day || 'T00:00:00.000Z' < ? "
            "AND zone = coalesce(?, zone) GROUP BY day, zone",
            parameters=(first_day, query.until or _MAX_TIME_TEXT, query.zone),
        )
        columns = ("day", "zone", "armed_s", "watched_s")
        return [{"type": "watched", **dict(zip(columns, row, strict=True))} for row in rows]

    def read_availability_s(self, since_s: float, until_s: float) -> dict[str, tuple[float, float]]:
        """Return each zone's armed time, and the part for which all its channels were monitored.

        The arguments are those of `read_monitored_time_s`.
        """
        totals = self._sum_spans(("armed_s", "watched_s"), since_s, until_s)
        return {zone: (armed_s, monitored_s) for zone, armed_s, monitored_s in totals}

    def read_monitored_time_s(self, since_s: float, until_s: float) -> dict[str, float]:
        """Return the time for which each zone was armed and monitored, averaged over its channels.

        Stored spans that partly overlap the Unix times `since_s` to `until_s` count in proportion.
        """
        return dict(self._sum_spans(("mean_watched_s",), since_s, until_s))

    def read_last_monitored_s(self) -> float:
        """Return the Unix time up to which monitored time is stored, or 0 if there is none."""
        return self._query_rows("SELECT max(until_s) FROM watched_spans")[0][0] or 0

    def _sum_spans(self, columns: Sequence[str], since_s: float, until_s: float) -> list[Any]:
        self._sync_monitored_time()
        fraction_sql = "(min(until_s, ?2) - max(since_s, ?1)) / (until_s - since_s)"
        sums_sql = ", ".join(f"sum({column} * {fraction_sql})" for column in columns)
        return self._query_rows(
            f"SELECT zone, {sums_sql} FROM watched_spans "
            "WHERE since_s < ?2 AND until_s > ?1 GROUP BY zone",
            parameters=(since_s, until_s),
        )

    def _sync_monitored_time(self) -> None:
        """Request that a running daemon save its monitored time, and wait for the commit.

        The daemon otherwise saves it only periodically. If the journal is read-only to this client,
        or the daemon does not respond, the stored time is used.
        """
        if is_state_locked(self.state_directory):
            with suppress(StateError):
                submit_command(
                    self.state_directory,
                    kind=SAVE_MONITORED_TIME_COMMAND,
                    timeout_s=SAVE_MONITORED_TIME_TIMEOUT_S,
                )

    def _query_rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        with open_for_reading(self.state_directory) as database:
            return database.execute(sql, parameters).fetchall()
