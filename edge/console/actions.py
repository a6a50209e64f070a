"""The console's write endpoints: acknowledgements, verdicts, notes, suppressions and spans.

Each change is stored with the name of the operator who made it. It goes through `Annotator`, as a
change from the command line does.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, UnsetType

from edge.console.alarm_list import AlarmListReader
from edge.console.guard import Identity, RequestGuard
from edge.console.requests import Note, Operator, make_json_response, parse_body
from edge.core.clock import format_utc_time, parse_time
from edge.core.errors import StateError
from edge.core.files import DISK_RESERVE_BYTES, get_free_bytes
from edge.core.records import Record
from edge.core.settings import Settings
from edge.outputs.alarm_cache import find_acknowledged_faults
from edge.outputs.interface import OutputContext
from edge.recordings.clip import write_clip
from edge.site.settings import Name, Suppression
from edge.storage.annotations import MAX_SUPPRESSION_MINUTES, Annotator
from edge.storage.database import ACKNOWLEDGED_FAULT_PREFIX
from edge.storage.journal_client import RecordId
from edge.storage.labelled_spans import LabelledSpan, extract_clip_from_buffer, get_span_path
from edge.storage.operator_permits import add_permit, lift_permit

MAX_IDS = 1000
"""The maximum number of alarms that one request can acknowledge."""
ALARM_ROUTE = r"/api/alarms/{id:\d{1,18}}"
"""The route of one alarm. An id of up to 18 digits fits in an SQLite integer."""


class _ActionBody(Settings, frozen=True, kw_only=True):
    operator: Operator | None = None


class _AcknowledgementBody(_ActionBody, frozen=True, kw_only=True):
    ids: Annotated[tuple[RecordId, ...], msgspec.Meta(max_length=MAX_IDS)] = ()
    """The ids of the alarms to acknowledge."""
    faults: tuple[str, ...] = ()
    """The kinds of the faults to acknowledge."""


class _VerdictBody(_ActionBody, frozen=True, kw_only=True):
    verdict: Literal["true", "nuisance"] | None
    """None removes the verdict."""
    label: Name | None = None
    note: Note | UnsetType | None = UNSET
    """None removes the note, and UNSET leaves it unchanged."""


class _NoteBody(_ActionBody, frozen=True, kw_only=True):
    note: Note | None
    expected_note: Note | UnsetType | None = msgspec.field(default=UNSET, name="was")
    """The note that the client last read. The request fails if the stored note has changed."""


class _SuppressionBody(_ActionBody, frozen=True, kw_only=True):
    zone: Name
    minutes: Annotated[float, msgspec.Meta(ge=0, le=MAX_SUPPRESSION_MINUTES)] | None = None
    """The duration. Zero lifts the suppression."""
    until: str | None = None
    """The end as an ISO 8601 timestamp, which is an alternative to `minutes`."""
    reason: Note = ""
    replace: bool = True
    """Whether to replace an existing suppression of the zone, instead of failing."""

    def __post_init__(self) -> None:
        if (self.minutes is None) == (self.until is None):
            received = "neither" if self.minutes is None else "both"
            raise ValueError(f"expected exactly one of minutes and until, but received {received}")
        if self.until is not None and not 0 < self.duration_minutes <= MAX_SUPPRESSION_MINUTES:
            raise ValueError(
                f"until is {format_utc_time(parse_time(self.until))}; expected a time within the "
                "next 30 days"
            )

    @property
    def duration_minutes(self) -> float:
        """The duration from now, from either `minutes` or `until`."""
        if self.until is None:
            return self.minutes or 0
        return (parse_time(self.until) - time.time()) / 60


class _PermitBody(Suppression, frozen=True, kw_only=True):
    reason: Note = ""
    operator: Operator | None = None


def _validate_reason(identity: Identity, reason: str) -> None:
    if identity.is_user and not reason.strip():
        raise web.HTTPBadRequest(
            text="reason is empty; a suppression needs a reason or a reference"
        )


class ActionApi:
    """The handlers of the endpoints that change the journal.

    Args:
        context: The daemon's journal, status and stream.
        guard: The source of each request's author and role.

    Attributes:
        action_count: The number of completed actions. It is part of the API's revision, so that
            every browser reloads the alarms after an action.
        alarm_list: The reader of the alarms, which also holds unstored acknowledgements.
    """

    def __init__(self, context: OutputContext, guard: RequestGuard) -> None:
        self._context = context
        self._state_directory = context.journal.state_directory
        self._guard = guard
        self.action_count = 0
        self.alarm_list = AlarmListReader(context.journal)

    def build_routes(self) -> list[web.RouteDef]:
        """Build the POST routes, which docs/console.md describes."""
        return [
            web.post("/api/acknowledge", self._acknowledge_alarms_and_faults),
            web.post(f"{ALARM_ROUTE}/verdict", self._set_verdict),
            web.post(f"{ALARM_ROUTE}/note", self._write_note),
            web.post("/api/suppress", self._suppress_zone),
            web.post("/api/permits", self._add_permit),
            web.post(r"/api/permits/{id:\w{1,40}}/lift", self._lift_permit),
            web.post("/api/spans", self._add_span),
            web.post(r"/api/spans/{id:\d{1,18}}/remove", self._remove_span),
        ]

    async def _run_action(
        self,
        request: web.Request,
        body_operator: str | None,
        action: Callable[[Annotator], Record | None],
    ) -> web.Response:
        """Run `action` in a worker thread, and return its result as the response."""
        operator = self._guard.resolve_operator(request, body_operator)
        result = await asyncio.to_thread(action, Annotator(self._state_directory, operator))
        self.action_count += 1
        return make_json_response(result or {})

    async def _acknowledge_alarms_and_faults(self, request: web.Request) -> web.Response:
        body = await parse_body(request, _AcknowledgementBody)
        operator = self._guard.resolve_operator(request, body.operator)
        self._acknowledge_faults(body.faults, operator)

        def acknowledge_alarms(annotator: Annotator) -> None:
            try:
                if body.ids:
                    annotator.acknowledge_alarms(body.ids)
            except StateError:
                # An operator must be able to stop the siren while the disk is failing.
                if self._context.journal.error_message is None:
                    raise
                self.alarm_list.acknowledge_in_memory(body.ids, operator)

        return await self._run_action(request, body.operator, acknowledge_alarms)

    def _acknowledge_faults(self, kinds: Sequence[str], operator: str | None) -> None:
        """Acknowledge the faults in memory, so that this also works while the disk is failing."""
        journal = self._context.journal
        status = self._context.get_status()
        acknowledged_kinds = find_acknowledged_faults(status, journal)
        new_kinds = [
            kind
            for kind in status.fault_notified
            if kind in kinds and kind not in acknowledged_kinds
        ]
        for kind in new_kinds:
            acknowledgement = (status.fault_notified[kind], operator or "")
            journal.set_setting(ACKNOWLEDGED_FAULT_PREFIX + kind, acknowledgement)
        if new_kinds:
            record = {
                "type": "annotation",
                "ids": [],
                "faults": new_kinds,
                "time": format_utc_time(time.time()),
                "operator": operator,
                "action": "acknowledge",
                "site": self._context.site_name,
            }
            journal.write([record])

    async def _set_verdict(self, request: web.Request) -> web.Response:
        body = await parse_body(request, _VerdictBody)
        alarm_id = int(request.match_info["id"])
        verdicts = {alarm_id: body.verdict}
        return await self._run_action(
            request,
            body.operator,
            lambda annotator: annotator.set_verdicts(verdicts, body.label, body.note),
        )

    async def _write_note(self, request: web.Request) -> web.Response:
        body = await parse_body(request, _NoteBody)
        alarm_id = int(request.match_info["id"])
        return await self._run_action(
            request,
            body.operator,
            lambda annotator: annotator.write_note(alarm_id, body.note, body.expected_note),
        )

    async def _suppress_zone(self, request: web.Request) -> web.Response:
        identity = self._guard.require_role(request, "supervisor")
        body = await parse_body(request, _SuppressionBody)
        if body.duration_minutes:
            _validate_reason(identity, body.reason)
        disarm_status = self._context.get_status().off_watch.get(body.zone)

        def store_suppression(annotator: Annotator) -> None:
            has_changed = annotator.suppress_zone(
                body.zone, body.duration_minutes, body.reason, should_replace=body.replace
            )
            if not has_changed and disarm_status and disarm_status.source != "operator":
                raise StateError(
                    f"zone {body.zone!r} is disarmed by the site file, and can be rearmed only by "
                    "editing that file"
                )

        return await self._run_action(request, body.operator, store_suppression)

    async def _add_permit(self, request: web.Request) -> web.Response:
        identity = self._guard.require_role(request, "supervisor")
        body = await parse_body(request, _PermitBody)
        _validate_reason(identity, body.reason)

        def store_permit(annotator: Annotator) -> Record:
            return add_permit(self._state_directory, body, annotator.operator).to_record("start")

        return await self._run_action(request, body.operator, store_permit)

    async def _lift_permit(self, request: web.Request) -> web.Response:
        self._guard.require_role(request, "supervisor")

        def remove_permit(annotator: Annotator) -> None:
            lift_permit(self._state_directory, request.match_info["id"], annotator.operator)

        return await self._run_action(request, body_operator=None, action=remove_permit)

    async def _add_span(self, request: web.Request) -> web.Response:
        span = await parse_body(request, LabelledSpan)
        stream = self._context.get_site_view().stream

        def store_span(annotator: Annotator) -> Record:
            """Store the span, with its samples if they are buffered and the disk has space."""
            clip = None
            if (
                stream
                and stream.buffer
                and get_free_bytes(self._state_directory) > 3 * DISK_RESERVE_BYTES
            ):
                clip = extract_clip_from_buffer(
                    span, stream.buffer, stream.channel_map.spacing_m, stream.source.channel_count
                )
            span_id = annotator.add_span(span)
            if clip:
                write_clip(clip, get_span_path(self._state_directory, span_id))
            return {"id": span_id, "has_samples": clip is not None}

        return await self._run_action(request, span.operator, store_span)

    async def _remove_span(self, request: web.Request) -> web.Response:
        span_id = int(request.match_info["id"])
        return await self._run_action(
            request, body_operator=None, action=lambda annotator: annotator.remove_span(span_id)
        )
