"""Sends each record of the journal to an HTTP endpoint, as the JSON body of a POST."""

from edge.core.records import Record
from edge.outputs.delivery import DeliveryWorker
from edge.outputs.http_endpoint import HttpEndpoint
from edge.outputs.interface import OutputContext
from edge.site.output_settings import Webhook


class WebhookOutput(DeliveryWorker):
    """A `DeliveryWorker` whose destination is the HTTP endpoint in `settings`.

    Raises:
        SiteError: The URL, the token or the CA file is invalid.
    """

    address = ""

    def __init__(self, settings: Webhook, context: OutputContext) -> None:
        self._endpoint = HttpEndpoint(
            "webhook", settings.url, settings.ca_file, settings.timeout_s, settings.token
        )
        super().__init__("webhook", context.journal, self._post_record)

    def probe_connection(self) -> str | None:
        """Test the connection. A test POST is not sent, because it could page an operator."""
        return self._endpoint.probe_connection()

    def _post_record(self, record: Record) -> None:
        headers = {"Idempotency-Key": record["event"]}
        self._endpoint.send_request("POST", self._endpoint.url_text, json=record, headers=headers)
