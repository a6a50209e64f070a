"""The console's HTTP server, which serves the page and the API from a background thread.

Browsers poll the API, so no data is queued for them, and a slow browser cannot delay the daemon.
"""

import logging
import ssl
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from edge.console.actions import ActionApi
from edge.console.api import ReadApi
from edge.console.guard import SECURITY_HEADERS, RequestGuard
from edge.console.requests import Operator, parse_body
from edge.core.errors import DasedgeError
from edge.core.settings import Settings
from edge.outputs.interface import OutputContext
from edge.outputs.loop_thread import LoopThread, format_url_host
from edge.site.output_settings import Console

PAGE_DIRECTORY = Path(__file__).parent / "page"
MAX_BODY_BYTES = 32 << 10
KEEPALIVE_TIMEOUT_S = 30.0


class _LoginBody(Settings, frozen=True):
    token: str
    operator: Operator = ""


class ConsoleServer:
    """The output that serves the console. Its `address` is the URL of the page."""

    error_message = None

    def __init__(self, settings: Console, context: OutputContext) -> None:
        logging.getLogger("aiohttp.server").addFilter(_is_safe_to_log)
        self._guard = RequestGuard(settings, context.journal)
        self._loop_thread = LoopThread("dasedge-console")
        port = self._loop_thread.start(self._start_server(settings, context))
        scheme = "https" if settings.cert_file else "http"
        self.address = f"{scheme}://{format_url_host(settings.host)}:{port}/"

    def close(self) -> None:
        """Shut down the server, and stop its thread."""
        self._loop_thread.run(self._runner.cleanup())
        self._loop_thread.stop()

    async def _start_server(self, settings: Console, context: OutputContext) -> int:
        """Start listening, and return the port that was bound."""
        application = self._build_application(context)
        tls_context = None
        if settings.cert_file:
            tls_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls_context.load_cert_chain(settings.cert_file, settings.key_file)

        self._runner = web.AppRunner(
            application,
            access_log=None,
            shutdown_timeout=0.5,
            keepalive_timeout=KEEPALIVE_TIMEOUT_S,
        )
        await self._runner.setup()
        listener = web.TCPSite(self._runner, settings.host, settings.port, ssl_context=tls_context)
        await listener.start()
        return self._runner.addresses[0][1]

    def _build_application(self, context: OutputContext) -> web.Application:
        @web.middleware
        async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
            """Check access before each handler, and convert errors to JSON responses."""
            try:
                self._guard.check_access(request)
                response = await handler(request)
                if request.path.startswith("/api/") and not response.prepared:
                    self._guard.renew_session(request, response)
            except web.HTTPError as error:
                response = web.json_response({"error": error.text}, status=error.status)
            except (msgspec.DecodeError, DasedgeError) as error:
                status_code = 409 if isinstance(error, DasedgeError) else 400
                response = web.json_response({"error": str(error)}, status=status_code)
            return response

        application = web.Application(middlewares=[handle_request], client_max_size=MAX_BODY_BYTES)
        action_api = ActionApi(context, self._guard)
        read_api = ReadApi(context, action_api)
        application.add_routes(
            [
                web.get("/", self._get_page),
                web.static("/page", PAGE_DIRECTORY),
                web.post("/api/login", self._log_in),
                web.post("/api/logout", self._log_out),
                web.get("/api/session", self._get_session),
                *action_api.build_routes(),
                *read_api.build_routes(),
            ]
        )
        application.on_response_prepare.append(_add_security_headers)
        return application

    async def _get_page(self, _: web.Request) -> web.FileResponse:
        return web.FileResponse(PAGE_DIRECTORY / "index.html")

    async def _log_in(self, request: web.Request) -> web.Response:
        body = await parse_body(request, _LoginBody)
        return self._guard.log_in(request, body.token, body.operator.strip())

    async def _log_out(self, request: web.Request) -> web.Response:
        return self._guard.log_out(request)

    async def _get_session(self, request: web.Request) -> web.Response:
        identity = self._guard.require_role(request, "viewer")
        return web.json_response(
            {"signed_in": identity.has_session, "operator": identity.name, "role": identity.role}
        )


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)


def _is_safe_to_log(log_record: logging.LogRecord) -> bool:
    """Filter out HTTP parse errors, whose messages can quote a token from the request."""
    return not (log_record.exc_info and isinstance(log_record.exc_info[1], HttpProcessingError))
