"""Opens and closes the outputs that a site configures.

An output that cannot start must not stop detection, so it is reported as a fault and retried.
"""

import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from edge.core.errors import SiteError, require_extra
from edge.core.settings import Settings
from edge.outputs.interface import Output, OutputContext
from edge.outputs.other_sites import OtherSite, OtherSiteSource
from edge.site.output_settings import Secret
from edge.site.settings import Site

# Each key names both a table of the site file and a package extra. Each value is "module:class".
OUTPUT_CLASSES = {
    "mqtt": "edge.outputs.mqtt:MqttOutput",
    "webhook": "edge.outputs.webhook:WebhookOutput",
    "notifications": "edge.outputs.notification:NotificationOutput",
    "prometheus": "edge.outputs.prometheus:PrometheusOutput",
    "modbus": "edge.outputs.modbus:ModbusOutput",
    "relay": "edge.outputs.relay:RelayOutput",
    "console": "edge.console.server:ConsoleServer",
}


class OutputSet:
    """The outputs of `site`, which the constructor opens with `context`.

    One thread at a time opens and closes the outputs. Any thread may read `error_messages`.
    """

    def __init__(self, site: Site, context: OutputContext) -> None:
        self._settings = _get_output_settings(site)
        self._context = context
        self._start_errors: dict[str, str] = {}
        # The secrets and file contents with which each output was opened.
        self._secrets: dict[str, list[object]] = {}
        self.open_outputs: dict[str, Output] = {}
        self.open_missing_outputs()

    @property
    def addresses(self) -> dict[str, str]:
        """The address of each open output that listens for connections, by output name."""
        return {
            name: output.address for name, output in self.open_outputs.items() if output.address
        }

    @property
    def error_messages(self) -> dict[str, str | None]:
        """Each output's error message, or None if it is working, by output name."""
        # Iterate over a copy, because another thread may open or close an output.
        open_outputs = list(self.open_outputs.items())
        return {name: output.error_message for name, output in open_outputs} | self._start_errors

    @property
    def other_sites(self) -> list[OtherSite]:
        """The latest state of each site in `mqtt.other_sites`."""
        settings = self._settings.get("mqtt")
        if output := self.open_outputs.get("mqtt"):
            assert isinstance(output, OtherSiteSource)
            return output.list_other_sites()
        names = settings.other_sites if settings else ()
        return [OtherSite(site=name, problem="the MQTT output cannot start") for name in names]

    def open_missing_outputs(self) -> None:
        """Try to open each output that is not open, and record any failure in `error_messages`."""
        for name in self._settings:
            if name in self.open_outputs:
                continue
            try:
                self._open_output(name)
                self._start_errors.pop(name, None)
            except Exception as error:  # Detection must continue, whatever a library raises.
                reason = getattr(error, "strerror", None) or error
                self._start_errors[name] = f"it cannot start: {reason}"

    def find_outputs_with_changed_secrets(self) -> list[str]:
        """Return the names of the open outputs whose secrets or certificates have changed.

        Raises:
            SiteError: A secret or a certificate cannot be read.
        """
        return [
            name
            for name in self.open_outputs
            if _read_secrets(self._settings[name]) != self._secrets[name]
        ]

    def reopen_outputs(self, output_names: Iterable[str]) -> None:
        """Close the outputs in `output_names`, and then open every output that is not open."""
        for name in output_names:
            self._close_output(name)
        self.open_missing_outputs()

    def close(self) -> None:
        """Close all outputs, in the reverse of the order in which they were opened."""
        for name in reversed(list(self.open_outputs)):
            self._close_output(name)

    def _open_output(self, name: str) -> None:
        settings = self._settings[name]
        output_class = _import_output_class(name)
        self._secrets[name] = _read_secrets(settings)
        output = output_class(settings, self._context)
        self.open_outputs[name] = output

        if output.address:
            # Store the actual port, so that an ephemeral port is reused if the output is reopened.
            address_without_scheme = output.address.rpartition("//")[2]
            port = urlsplit(f"//{address_without_scheme}").port
            self._settings[name] = replace(settings, port=port)

    def _close_output(self, name: str) -> None:
        # A failure to close one output must not leave the others open.
        with suppress(Exception):
            self.open_outputs.pop(name).close()


def validate_outputs(site: Site) -> list[str]:
    """Check the prerequisites of the outputs of `site`, and return the outputs' names.

    Raises:
        DasedgeError: An output's extra, secret or certificate is missing.
    """
    output_settings = _get_output_settings(site)
    for name, settings in output_settings.items():
        _import_output_class(name)
        _read_secrets(settings)
    return list(output_settings)


def _get_output_settings(site: Site) -> dict[str, Any]:
    """Return the settings by output name. Each notification is an output, named by its index."""
    settings: dict[str, Any] = {}
    for name in OUTPUT_CLASSES:
        if name == "notifications":
            settings |= {
                f"{name}[{index}]": entry for index, entry in enumerate(site.notifications)
            }
        elif getattr(site, name):
            settings[name] = getattr(site, name)
    return settings


def list_cursor_names(site: Site) -> list[str]:
    """Return the names of the delivery cursors that the outputs of `site` need in the journal."""
    names = [name for name in ("mqtt", "webhook") if getattr(site, name)]
    return names + [entry.cursor_name for entry in site.notifications]


def _import_output_class(name: str) -> Callable[[Any, OutputContext], Output]:
    name = name.partition("[")[0]
    module_name, _, class_name = OUTPUT_CLASSES[name].partition(":")
    with require_extra(name, f"[{name}]"):
        return getattr(importlib.import_module(module_name), class_name)


def _read_secrets(settings: Settings) -> list[object]:
    """Return the value of each `Secret` in `settings`, and the contents of each `*_file`."""
    secrets: list[object] = []
    for key, value in asdict(settings).items():
        if isinstance(value, Secret):
            secrets.append(value.read())
        elif key == "users":
            secrets += [user.token.read() for user in value]
        elif value and key.endswith("_file"):
            try:
                secrets.append(Path(value).read_bytes())
            except OSError as error:
                raise SiteError(f"{key} {value}: {error.strerror}") from error
    return secrets
