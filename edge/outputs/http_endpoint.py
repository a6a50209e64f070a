"""Sends HTTP requests for the webhook and for notifications.

The URL can itself be a secret, so no message in this module includes it.
"""

import ssl
from typing import Any

import httpx

from edge.core.errors import SiteError
from edge.outputs.delivery import DeliveryError, create_client_tls_context
from edge.site.output_settings import Secret, is_loopback

# Every other failure status could apply to any request, so its request is retried.
CONTENT_REJECTION_STATUSES = (400, 409, 413, 422)


class HttpEndpoint:
    """A client for one endpoint. It does not follow redirects.

    Args:
        key: The site file's key for the endpoint's table, for error messages.
        url: The endpoint's URL, which may contain a user name and a password if it is a secret.
        ca_file: The certificate authorities that verify the endpoint, or None for the system's.
        timeout_s: The timeout of each request.
        token: A bearer token.
        uses_digest: Whether the URL's credentials are for digest, and not basic, authentication.

    Raises:
        SiteError: An argument is invalid, or the site file contains the URL's password.
    """

    def __init__(
        self,
        key: str,
        url: str | Secret,
        ca_file: str | None,
        timeout_s: float,
        token: Secret | None = None,
        uses_digest: bool = False,
    ) -> None:
        self.url_text = url.read() if isinstance(url, Secret) else url
        try:
            parsed_url = httpx.URL(self.url_text)
            credentials = (parsed_url.username, parsed_url.password)
            self._client = httpx.Client(
                auth=httpx.DigestAuth(*credentials) if uses_digest else None,
                headers={"Authorization": f"Bearer {token.read()}"} if token else {},
                timeout=timeout_s,
                verify=create_client_tls_context(ca_file),
                trust_env=not is_loopback(parsed_url.host),
            )
        except (httpx.InvalidURL, UnicodeError):
            raise SiteError(f"{key}.url or {key}.token is not valid in an HTTP request") from None

        if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
            raise SiteError(f"{key}.url must start with https:// or http://, followed by a host")
        if parsed_url.password and not isinstance(url, Secret):
            raise SiteError(
                f"{key}.url contains a password; give the URL as "
                "{ env = ... } or { file = ... }"
            )

    def probe_connection(self) -> str | None:
        """Send a HEAD request, and return an error message only if there is no response."""
        try:
            self._client.head(self.url_text)
        except httpx.HTTPError as error:
            return _format_connection_error(error)
        return None

    def send_request(self, method: str, url: str, **options: Any) -> None:
        """Send one request with httpx's `options`, and raise DeliveryError unless it succeeds."""
        try:
            with self._client.stream(method, url, **options) as response:
                if not response.is_success:
                    raise DeliveryError(
                        f"the endpoint returns HTTP status {response.status_code}, expected 2xx",
                        is_content_rejected=response.status_code in CONTENT_REJECTION_STATUSES,
                    )
        except httpx.HTTPError as error:
            raise DeliveryError(_format_connection_error(error)) from None
        except httpx.InvalidURL:
            raise DeliveryError("a value makes the URL invalid", is_content_rejected=True) from None


def _format_connection_error(error: httpx.HTTPError) -> str:
    """Name only the type of `error` and any TLS failure, because its text can contain the URL."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    return f"the endpoint is unreachable ({cause or type(error).__name__})"
