"""`edge-daemon run`: starts the daemon, connects it to signals, and prints its records."""

import signal
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from edge.commands import common, site_options
from edge.outputs.printer import Printer
from edge.service.daemon import Daemon
from edge.site.feed_url import NETWORK_SCHEMES, parse_feed_url
from edge.storage.state_directory import get_state_directory


@click.command(cls=common.Command)
@site_options.add_feed_options
@site_options.state_option
@click.option(
    "--console",
    "console_port",
    type=click.IntRange(0, 65_535),
    metavar="PORT",
    help="Serve the operator's console on this port.",
)
@click.option(
    "--no-gate",
    "is_gate_disabled",
    is_flag=True,
    help="Disable the gate, so that the network scores every window.",
)
@common.json_option
def run(
    site_file: Path | None, is_gate_disabled: bool, as_json: bool, **site_overrides: Any
) -> None:
    """Monitor a live feed until Ctrl-C or SIGTERM. SIGHUP reloads the site file and the models."""
    read_settings = partial(site_options.resolve_site_settings, site_file, **site_overrides)
    site = read_settings()
    url = parse_feed_url(site.feed.url)
    # Until the reload handler is installed, SIGHUP must not terminate the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with ExitStack() as stack:
        # No sensor can be configured to send to an ephemeral port. Such a run is therefore a test,
        # and its state is temporary unless a site file or --state is given.
        has_ephemeral_port = url.scheme in NETWORK_SCHEMES and not url.port
        if has_ephemeral_port and not site.state and not site_file:
            directory_name = stack.enter_context(tempfile.TemporaryDirectory(prefix="dasedge-"))
            state_directory = Path(directory_name)
        else:
            state_directory = get_state_directory(site)

        daemon = Daemon(site, state_directory, is_gate_enabled=not is_gate_disabled)
        for model in daemon.site.models.values():
            common.warn_if_simulated(model)
        common.install_stop_handlers(daemon.stop)
        signal.signal(signal.SIGHUP, lambda *_: daemon.request_reload(read_settings))

        printer = stack.enter_context(closing(Printer(as_json)))
        for record in daemon.run(printer):
            printer.put(record)
