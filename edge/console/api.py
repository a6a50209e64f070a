"""The console's read-only endpoints, which docs/console.md describes.

The handlers share a process with the detector, so their cost is bounded: query parameters have
limits, expensive work runs one request at a time, and browsers share cached alarm lists.
"""

import asyncio
import secrets
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web

from edge.console import views
from edge.console.actions import ALARM_ROUTE, ActionApi
from edge.console.evidence_api import EvidenceApi
from edge.console.requests import make_json_response, parse_query
from edge.core.clock import format_utc_time, parse_time
from edge.core.errors import StateError
from edge.core.settings import Settings
from edge.model.manifest import Channel
from edge.outputs.alarm_cache import find_acknowledged_faults
from edge.outputs.interface import OutputContext, SiteView, Status, StreamView
from edge.site.channel_map import ChannelMap
from edge.site.loading import LoadedSite
from edge.storage.exports import stream_alarms_csv
from edge.storage.journal_client import JournalClient, JournalQuery, RecordId

ResultT = TypeVar("ResultT")

DEFAULT_ALARM_LIMIT = 50
MAX_ALARM_LIMIT = 1000
MAX_IMAGE_WIDTH = 2048
MAX_IMAGE_HEIGHT = 1200
MAX_TRACES = 32
MAX_HISTORY_S = 8 * 86_400
LONG_POLL_TIMEOUT_S = 1.0
LONG_POLL_INTERVAL_S = 0.05
ALARM_LIST_CACHE_SIZE = 16


class _PlotQuery(Settings, frozen=True):
    """The query parameters of `GET waterfall` and `GET signal`."""

    first_channel: Channel = msgspec.field(default=0, name="first")
    stop_channel: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] = msgspec.field(
        default=1 << 30, name="stop"
    )
    """The exclusive end of the waterfall's channel range."""
    width: Annotated[int, msgspec.Meta(ge=1, le=MAX_IMAGE_WIDTH)] = 1000
    """The maximum number of waterfall columns."""
    after_row: RecordId = msgspec.field(default=0, name="after")
    """The number of live waterfall rows that the client has already received."""
    spectrogram_channel: Channel = msgspec.field(default=0, name="channel")
    trace_count: Annotated[int, msgspec.Meta(ge=1, le=MAX_TRACES)] = msgspec.field(
        default=8, name="count"
    )
    duration_s: Annotated[float, msgspec.Meta(gt=0, le=3600)] = msgspec.field(
        default=3600, name="seconds"
    )
    """The maximum duration of the traces and the spectrogram."""
    since: str | None = None
    """With `until`, the ISO 8601 interval to read from the history instead of the live stream."""
    until: str | None = None
    height: Annotated[int, msgspec.Meta(ge=1, le=MAX_IMAGE_HEIGHT)] = 400
    """The maximum number of waterfall rows from the history."""

    def __post_init__(self) -> None:
        if not (self.since or self.until):
            return
        since_s, until_s = self.span_s
        if not 0 < until_s - since_s <= MAX_HISTORY_S:
            raise ValueError(
                f"until minus since is {until_s - since_s:,.1f} s; expected more than 0 s and at "
                "most 8 days"
            )

    @property
    def span_s(self) -> tuple[float, float]:
        """`since` and `until`, in Unix seconds."""
        if not (self.since and self.until):
            raise ValueError("since and until must be given together")
        return parse_time(self.since), parse_time(self.until)


class ReadApi:
    """The handlers of the endpoints that only read.

    Args:
        context: The daemon's journal, status and stream.
        actions: The write endpoints, whose changes also advance the revision.
    """

    def __init__(self, context: OutputContext, actions: ActionApi) -> None:
        self._context = context
        self._journal_client = JournalClient(context.journal.state_directory)
        # Revisions start with this id, so that they do not repeat after the daemon restarts.
        self._instance_id = secrets.token_hex(4)
        self._actions = actions
        self._alarm_list = actions.alarm_list
        self._last_site: LoadedSite | None = None
        self._last_channel_map: ChannelMap | None = None
        self._site_change_count = 0
        # Each key is a query and a revision, and each value is the encoded response body.
        self._alarm_list_cache: dict[tuple[JournalQuery, str], asyncio.Future[bytes]] = {}
        self._worker_lock = asyncio.Lock()

    def build_routes(self) -> list[web.RouteDef]:
        """Build the GET routes."""
        return [
            web.get("/api/site", self._get_site),
            web.get("/api/status", self._get_status),
            web.get("/api/waterfall", self._get_waterfall),
            web.get("/api/signal", self._get_signal),
            web.get("/api/alarms", self._get_alarms),
            web.get("/api/alarms.csv", self._stream_alarms_csv),
            web.get("/api/spans", self._get_spans),
            web.get(f"{ALARM_ROUTE}/annotations", self._get_annotations),
            *EvidenceApi(self._context, self._alarm_list, self._run_in_worker).build_routes(),
        ]

    @property
    def _revision(self) -> str:
        """A value that changes whenever the alarms can have changed."""
        journal = self._context.journal
        is_failing = journal.error_message is not None
        return f"{self._instance_id}-{journal.revision}-{self._actions.action_count}-{is_failing:d}"

    async def _run_in_worker(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Run `function` in a thread, one call at a time, so that browsers use at most one core."""
        async with self._worker_lock:
            return await asyncio.to_thread(function, *arguments)

    async def _get_site(self, _: web.Request) -> web.Response:
        site_view = self._context.get_site_view()
        state_directory = self._journal_client.state_directory
        record = await asyncio.to_thread(views.build_site_view, site_view, state_directory)
        return make_json_response(record)

    async def _get_status(self, request: web.Request) -> web.Response:
        """Respond with the status, as a long poll if the `after` parameter is the current revision.

        A browser throttles the timers of a hidden tab to one a minute, but delivers a response to
        it immediately.
        """
        status = await self._wait_for_status_change(request.query.get("after"))
        site_view = self._context.get_site_view()
        self._update_site_change_count(site_view)
        waterfall = site_view.stream.waterfall if site_view.stream else None
        acknowledged_faults = find_acknowledged_faults(status, self._context.journal)
        record = status.to_record() | {
            "revision": self._revision,
            "site_revision": f"{self._instance_id}-{self._site_change_count}",
            "other_sites": self._context.list_other_sites(),
            "url": site_view.feed_url,
            "acknowledged_faults": acknowledged_faults,
            "sample_time_s": waterfall.now_s if waterfall else None,
        }
        return make_json_response(record)

    async def _wait_for_status_change(self, client_revision: str | None) -> Status:
        """Return the status once the revision, the faults or the disarmed zones have changed.

        The wait ends after `LONG_POLL_TIMEOUT_S` if nothing changes.
        """
        status = self._context.get_status()
        for _ in range(round(LONG_POLL_TIMEOUT_S / LONG_POLL_INTERVAL_S)):
            previous_status = status
            status = self._context.get_status()
            if (
                client_revision != self._revision
                or previous_status.faults != status.faults
                or previous_status.off_watch.keys() != status.off_watch.keys()
                or previous_status.permits != status.permits
            ):
                break
            await asyncio.sleep(LONG_POLL_INTERVAL_S)
        return status

    def _update_site_change_count(self, site_view: SiteView) -> None:
        """Count a change if the site or the channel map has been replaced since the last call."""
        channel_map = site_view.stream.channel_map if site_view.stream else None
        if site_view.site is not self._last_site or channel_map is not self._last_channel_map:
            self._site_change_count += 1
        self._last_site = site_view.site
        self._last_channel_map = channel_map

    def _get_stream(self, query: _PlotQuery) -> StreamView | None:
        """Return the current stream, if any, after checking that it has the queried channels."""
        stream = self._context.get_site_view().stream
        channel = max(query.first_channel, query.spectrogram_channel)
        if stream and channel >= stream.source.channel_count:
            raise web.HTTPBadRequest(
                text=f"channel {channel} is out of range; the feed has "
                f"{stream.source.channel_count} channel(s)"
            )
        return stream

    async def _get_waterfall(self, request: web.Request) -> web.Response:
        query = parse_query(request, _PlotQuery)
        channels = range(query.first_channel, max(query.first_channel + 1, query.stop_channel))
        if query.since:
            history_view = await self._run_in_worker(
                views.build_history_view,
                self._journal_client.state_directory,
                query.span_s,
                channels,
                (query.height, query.width),
            )
            return make_json_response(history_view)

        stream = self._get_stream(query)
        if stream is None:
            return make_json_response(None)
        return make_json_response(
            views.build_waterfall_view(stream, channels, query.width, query.after_row)
        )

    async def _get_signal(self, request: web.Request) -> web.Response:
        query = parse_query(request, _PlotQuery)
        stream = self._get_stream(query)
        if stream is None:
            return make_json_response(None)
        channels = range(query.first_channel, query.first_channel + query.trace_count)
        return make_json_response(
            views.build_signal_view(stream, channels, query.spectrogram_channel, query.duration_s)
        )

    async def _get_spans(self, _: web.Request) -> web.Response:
        spans = await asyncio.to_thread(self._journal_client.read_labelled_spans)
        return make_json_response({"spans": spans})

    async def _get_annotations(self, request: web.Request) -> web.Response:
        alarm_id = int(request.match_info["id"])
        annotations = await asyncio.to_thread(self._journal_client.read_annotations, alarm_id)
        return make_json_response({"annotations": annotations})

    async def _get_alarms(self, request: web.Request) -> web.Response:
        """Respond with an alarm list, which all browsers share until the revision changes."""
        query = _parse_journal_query(request)
        limit = min(query.limit or DEFAULT_ALARM_LIMIT, MAX_ALARM_LIMIT)
        query = msgspec.structs.replace(query, limit=limit)

        cache_key = (query, self._revision)
        if cache_key not in self._alarm_list_cache:
            newest_entries = list(self._alarm_list_cache.items())[-ALARM_LIST_CACHE_SIZE:]
            self._alarm_list_cache = dict(newest_entries)
            self._alarm_list_cache[cache_key] = asyncio.ensure_future(
                asyncio.to_thread(
                    lambda: msgspec.json.encode(self._alarm_list.read_alarm_list(query))
                )
            )
        try:
            # The shield prevents one cancelled request from cancelling the shared future.
            body = await asyncio.shield(self._alarm_list_cache[cache_key])
        except StateError:
            self._alarm_list_cache.pop(cache_key, None)
            raise
        return web.Response(body=body, content_type="application/json")

    async def _stream_alarms_csv(self, request: web.Request) -> web.StreamResponse:
        chunks = stream_alarms_csv(self._journal_client, _parse_journal_query(request))
        # The first chunk is read before the headers are sent, so that an error can set the status.
        chunk = await self._run_in_worker(next, chunks, "")
        response = web.StreamResponse(
            headers={
                "Content-Disposition": 'attachment; filename="alarms.csv"',
                "Content-Type": "text/csv; charset=utf-8",
            }
        )
        await response.prepare(request)
        while chunk:
            await response.write(chunk.encode(errors="backslashreplace"))
            chunk = await self._run_in_worker(next, chunks, "")
        return response


def _parse_journal_query(request: web.Request) -> JournalQuery:
    """Parse the filters, and convert their times to the UTC text that the journal compares."""
    query = parse_query(request, JournalQuery)
    try:
        since, until = (
            format_utc_time(parse_time(text)) if text else None
            for text in (query.since, query.until)
        )
    except ValueError as error:
        raise web.HTTPBadRequest(text=str(error)) from error
    return msgspec.structs.replace(query, since=since, until=until)
