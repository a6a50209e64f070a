"""Sends one notification: through Apprise, as a custom HTTP request, or as a line over TCP.

Each `create_*` function validates its settings, and returns a function that sends the fields of one
message or raises `DeliveryError`. No error message includes the URL, which can be a secret.
"""

import logging
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

import apprise

from edge.core.errors import SiteError
from edge.outputs import messages
from edge.outputs.delivery import DeliveryError
from edge.outputs.http_endpoint import HttpEndpoint
from edge.site.output_settings import Notification, Secret

TIMEOUT_S = 10.0

Sender = Callable[[dict[str, str]], None]


def create_sender(settings: Notification) -> Sender:
    """Create the sender that the URL's scheme and the template select.

    Raises:
        SiteError: The URL or the template is invalid.
    """
    url = settings.url.read() if isinstance(settings.url, Secret) else settings.url
    scheme = url.partition("://")[0].lower()
    messages.validate_template(settings.template or "")
    if scheme == "tcp":
        return _create_tcp_sender(url, settings.template or "{message}")
    if scheme in ("http", "https") and settings.template is not None:
        return _create_http_sender(settings, settings.template)
    return _create_apprise_sender(url, settings.template or "{message}")


def _create_apprise_sender(url: str, template: str) -> Sender:
    # Apprise's log messages can contain the URL.
    logging.getLogger(apprise.LOGGER_NAME).disabled = True
    service = apprise.Apprise(asset=apprise.AppriseAsset(app_id="dasedge", app_desc="dasedge"))
    if not service.add(url):
        raise SiteError(
            "url is not a valid Apprise URL; for a custom HTTP request, also give a template"
        )

    def send_message(fields: dict[str, str]) -> None:
        is_critical = fields["severity"] == "critical"
        result = service.notify(
            body=messages.render_template(template, fields, messages.escape_line),
            title=fields["title"],
            notify_type=apprise.NotifyType.FAILURE if is_critical else apprise.NotifyType.WARNING,
            # Apprise escapes plain text for a service that uses HTML or Markdown.
            body_format=apprise.NotifyFormat.TEXT,
        )
        if not result:
            raise DeliveryError("the service is unreachable, or rejects the message")

    return send_message


def _create_http_sender(settings: Notification, template: str) -> Sender:
    endpoint = HttpEndpoint(
        "notifications", settings.url, settings.ca_file, TIMEOUT_S, uses_digest=settings.digest
    )
    if "{" in urlsplit(endpoint.url_text).netloc:
        raise SiteError("url has a field in its host; expected fields only in its path and query")
    messages.validate_template(endpoint.url_text)
    method = settings.method or ("POST" if template else "GET")
    content_type = settings.content_type or messages.infer_content_type(template)
    escape = messages.select_escape(content_type)

    def send_request(fields: dict[str, str]) -> None:
        headers = {"Idempotency-Key": fields["event"]}
        if template:
            headers["Content-Type"] = content_type
        url = messages.render_template(endpoint.url_text, fields, messages.escape_url)
        body = messages.render_template(template, fields, escape)
        endpoint.send_request(method, url, content=body.encode(), headers=headers)

    return send_request


def _create_tcp_sender(url: str, template: str) -> Sender:
    try:
        address = (urlsplit(url).hostname or "", urlsplit(url).port or 0)
    except ValueError:
        address = ("", 0)
    if not all(address):
        raise SiteError("url is invalid; expected tcp://HOST:PORT")
    if not template.endswith(("\r", "\n")):
        template += "\r\n"

    def send_line(fields: dict[str, str]) -> None:
        line = messages.render_template(template, fields, messages.escape_line)
        try:
            with socket.create_connection(address, TIMEOUT_S) as connection:
                connection.sendall(line.encode())
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise DeliveryError(f"the receiver is unreachable ({reason})") from None

    return send_line
