"""Opens a site's feed, and selects the function that reads it in the intake process."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from edge.core.errors import SiteError, StateError
from edge.core.heap import configure_heap_retention
from edge.core.stream import FileCursor
from edge.directory_feed.server import serve_directory
from edge.dsp.quantity import StrainRateConverter
from edge.feeds.intake import Intake, serve_packets
from edge.feeds.requirements import build_site_requirements
from edge.model.bundle import read_bundle
from edge.model.loading import find_bundle
from edge.site.feed_url import resolve_feed_url
from edge.site.loading import resolve_model_names
from edge.site.settings import FeedSettings, Site
from edge.storage.database import FILE_CURSOR_KEY
from edge.storage.journal_client import JournalClient


def open_intake(site: Site, must_open: bool = False, state_directory: Path | None = None) -> Intake:
    """Open the feed of `site`, with the requirements of its models.

    Args:
        site: The site's settings.
        must_open: Whether an unavailable feed is an error.
        state_directory: The directory of the journal, from which a directory feed resumes.

    Raises:
        DasedgeError: If a bundle cannot be read, the feed's settings do not suit a model, its extra
            is missing, or `must_open` is set and the feed is unavailable.
    """
    configure_heap_retention()
    manifests = [read_bundle(find_bundle(name)).manifest for name in resolve_model_names(site)]
    requirements = build_site_requirements(site, manifests)
    url = resolve_feed_url(site.feed)
    if not url.is_directory:
        return Intake(requirements, serve_packets, must_open)

    if state_directory and state_directory.resolve() == Path(url.address).resolve():
        raise SiteError(f"{url.address} is both the feed and the state directory; expected two")
    cursor = read_file_cursor(state_directory) if state_directory else None
    if cursor and cursor.directory != os.fsencode(Path(url.address)):
        cursor = None
    serve = partial(serve_directory, state_directory=state_directory)
    return Intake(requirements, serve, must_open, cursor)


def read_file_cursor(state_directory: Path) -> FileCursor | None:
    """Return the stored position of a directory feed, or None if the journal has none."""
    # The daemon reports a journal that cannot be read.
    with suppress(StateError):
        return JournalClient(state_directory).read_settings().get(FILE_CURSOR_KEY)
    return None


def create_feed_converter(feed: FeedSettings, spacing_m: float | None) -> StrainRateConverter:
    """Create the converter for the samples that the intake of `feed` delivers."""
    # Each file states its own quantity, so the intake of a directory feed converts the samples.
    if resolve_feed_url(feed).is_directory:
        return StrainRateConverter("strain_rate")
    return StrainRateConverter(feed.carries, feed.effective_phase_turn, spacing_m)
