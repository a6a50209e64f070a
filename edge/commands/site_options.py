"""The options of the commands that take a site file, including those that override its keys.

With these options, a simple installation needs no site file.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge.commands import common
from edge.commands.common import PATH
from edge.core.text import make_slug
from edge.site.feed_url import FEED_URL_EXAMPLES, parse_feed_url
from edge.site.settings import FeedSettings, Site
from edge.site.site_file import read_site
from edge.storage.state_directory import find_unique_state_directory, get_state_directory

site_argument = click.argument("site_file", required=False, type=PATH, metavar="[SITE.toml]")
archive_option = click.option(
    "--out",
    "output_path",
    type=PATH,
    required=True,
    metavar="FILE",
    help="The zip archive to write.",
)
state_option = click.option(
    "--state", type=PATH, metavar="DIR", help="The state directory, which contains the journal."
)
operator_option = click.option(
    "--operator",
    envvar=["SUDO_USER", "USER"],
    help="The operator's name, which is stored with the change. Default: your login name.",
)
FEED_OPTIONS: list[common.OptionDecorator] = [
    click.option(
        "--feed",
        "url",
        metavar="URL",
        help=f"The feed's URL, such as {FEED_URL_EXAMPLES}. The first example is the default. "
        "For a text feed, add format=text, and counter_bits=N if each line starts with a counter.",
    ),
    click.option("--model", "models", multiple=True, help=common.MODEL_HELP),
    common.make_rate_option(
        "The sample rate in Hz. A text feed requires it, and any other feed must match it."
    ),
    click.option(
        "--channels",
        type=click.IntRange(1),
        metavar="N",
        help="The expected channel count. A stream with any other count is rejected.",
    ),
    common.spacing_option,
    common.carries_option,
]


def add_feed_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command` with the optional site file argument and with `FEED_OPTIONS`."""
    # Click lists options in the reverse of the order in which their decorators are applied.
    for option in reversed(FEED_OPTIONS):
        command = option(command)
    return site_argument(command)


def resolve_site_settings(
    site_file: Path | None,
    state: Path | None = None,
    models: tuple[str, ...] = (),
    console_port: int | None = None,
    **feed_overrides: Any,
) -> Site:
    """Read the site file, and override its keys with the options that were given.

    Args:
        site_file: The site file. If None, the site has the default settings, and its name is
            derived from the feed's URL.
        state: The state directory.
        models: The names or paths of the models.
        console_port: The port of the operator's console.
        **feed_overrides: Keys of the `[feed]` table. A value of None is ignored.
    """
    url = parse_feed_url(feed_overrides.get("url") or FeedSettings().url)
    return read_site(
        site_file,
        name=None if site_file else make_slug(f"{url.scheme}-{url.address}-{url.port or ''}"),
        state=str(state) if state else None,
        models=models or None,
        feed=feed_overrides,
        console=None if console_port is None else {"port": console_port},
    )


def resolve_state_directory(site_file: Path | None, state_directory: Path | None) -> Path:
    """Return `state_directory` if it is given, and otherwise the one that `site_file` selects.

    If neither is given, the default location must contain exactly one journal.
    """
    if state_directory:
        return state_directory
    if site_file:
        return get_state_directory(read_site(site_file))
    return find_unique_state_directory()
