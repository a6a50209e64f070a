"""The console's endpoints for an alarm's evidence and sound."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from edge.console import evidence, views
from edge.console.actions import ALARM_ROUTE
from edge.console.alarm_list import AlarmListReader
from edge.console.requests import make_json_response, parse_query
from edge.core.records import Record
from edge.outputs.interface import OutputContext
from edge.pipeline.site_context import SiteContext
from edge.recordings.clip import Clip, read_clip
from edge.storage.clip_store import find_clip_paths
from edge.storage.journal_client import JournalQuery, RecordId


class _ClipQuery(msgspec.Struct):
    """The query parameters of an alarm's evidence and sound."""

    clip: RecordId | None = None
    """The number of the clip. The default is the latest that is stored."""
    after: str | None = None
    """The `revision` of the evidence that the client already has."""


class _StoredClip(NamedTuple):
    """One of the clips of `alarm`, whose numbers are `all_numbers`."""

    alarm: Record
    path: Path
    number: int
    all_numbers: list[int]
    revision: str
    """A value that changes when the clip is extended, or when another is added."""


class EvidenceApi:
    """The handlers, which pass their expensive work to `run_in_worker`."""

    def __init__(
        self,
        context: OutputContext,
        alarm_list: AlarmListReader,
        run_in_worker: Callable[..., Awaitable[Any]],
    ) -> None:
        self._context = context
        self._alarm_list = alarm_list
        self._run_in_worker = run_in_worker

    def build_routes(self) -> list[web.RouteDef]:
        """Build the GET routes."""
        return [
            web.get(f"{ALARM_ROUTE}/evidence", self._get_evidence),
            web.get(f"{ALARM_ROUTE}/sound.wav", self._get_audio),
        ]

    def _find_clip(self, request: web.Request) -> _StoredClip:
        """Find the clip that `request` selects, or raise HTTP 404."""
        alarm_id = int(request.match_info["id"])
        alarms = self._alarm_list.read_alarm_list(JournalQuery(id=alarm_id))["alarms"]
        paths = find_clip_paths(self._context.journal.state_directory, alarms[0]) if alarms else {}
        number = parse_query(request, _ClipQuery).clip or max(paths, default=0)
        try:
            revision = f"{number}-{len(paths)}-{paths[number].stat().st_size}"
        except (KeyError, OSError):
            raise web.HTTPNotFound(text=f"no clip is stored for alarm {alarm_id}") from None
        return _StoredClip(alarms[0], paths[number], number, list(paths), revision)

    def _build_evidence(self, request: web.Request) -> Record | None:
        stored_clip = self._find_clip(request)
        if stored_clip.revision == parse_query(request, _ClipQuery).after:
            return None
        alarm = stored_clip.alarm
        site = self._context.get_site_view().site
        models = site.models.values()
        model = next((model for model in models if model.manifest.name == alarm["model"]), None)
        site_context = SiteContext(site.settings, site.route)
        view = evidence.build_evidence_view(_read_clip(stored_clip), alarm, model, site_context)
        return view | {
            "clip": stored_clip.number,
            "clips": stored_clip.all_numbers,
            "revision": stored_clip.revision,
        }

    async def _get_evidence(self, request: web.Request) -> web.Response:
        return make_json_response(await self._run_in_worker(self._build_evidence, request))

    async def _get_audio(self, request: web.Request) -> web.Response:
        """Respond with the sound, or with a byte range of it, which a browser needs for seeking."""
        wav_bytes = await self._run_in_worker(
            lambda: evidence.encode_clip_wav(_read_clip(self._find_clip(request)))
        )
        response = web.Response(body=wav_bytes, content_type="audio/wav")
        response.headers["Accept-Ranges"] = "bytes"
        if "Range" not in request.headers:
            return response

        try:
            offsets = range(len(wav_bytes))[request.http_range]
        except ValueError:
            offsets = range(0)
        if not offsets:
            raise web.HTTPRequestRangeNotSatisfiable(
                text=f"the Range header is invalid; the sound has {len(wav_bytes)} bytes"
            )
        response.set_status(206)
        response.body = wav_bytes[offsets.start : offsets.stop]
        response.headers["Content-Range"] = f"bytes {offsets[0]}-{offsets[-1]}/{len(wav_bytes)}"
        return response


def _read_clip(stored_clip: _StoredClip) -> Clip:
    clip = read_clip(stored_clip.path)
    if len(clip.samples) < views.TRACE_POINT_COUNT:
        raise web.HTTPNotFound(text=f"the clip of alarm {stored_clip.alarm['id']} is too short")
    return clip
