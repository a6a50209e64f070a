"""`edge-daemon record`: saves a live feed to files, for replay or as background for training."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from edge import loop
from edge.commands import common, site_options
from edge.core.clock import format_utc_time
from edge.core.errors import FeedError, WriteError
from edge.core.faults import Fault
from edge.core.files import ensure_writable
from edge.core.text import escape_unprintable
from edge.outputs.terminal import print_record
from edge.service.feed_opening import create_feed_converter, open_intake
from edge.service.recorder import Recorder
from edge.service.tap import TapReader
from edge.site.loading import load_site
from edge.site.settings import FeedSettings
from edge.site.site_file import read_site
from edge.storage.journal_client import JournalClient, JournalQuery
from edge.storage.sample_buffer import compute_decimation_factor
from edge.storage.state_directory import get_state_directory, is_state_locked


@click.command(cls=common.Command)
@site_options.add_feed_options
@site_options.state_option
@click.option(
    "--out",
    "output_directory",
    type=common.PATH,
    required=True,
    metavar="DIR",
    help="The output directory, which must be new or empty.",
)
@click.option(
    "--duration",
    "duration_s",
    type=common.POSITIVE,
    default=600,
    show_default=True,
    help="The duration to record, in seconds.",
)
@click.option(
    "--full-rate",
    "is_full_rate",
    is_flag=True,
    help="Save at the feed's sample rate, instead of downsampling to the rate the models need.",
)
def record(
    site_file: Path | None,
    output_directory: Path,
    duration_s: float,
    is_full_rate: bool,
    **site_overrides: Any,
) -> None:
    """Save a feed to files, for example as background for training.

    If a daemon is running, it provides a copy of its samples and continues to monitor the feed.
    """
    site = site_options.resolve_site_settings(site_file, **site_overrides)
    has_entries = output_directory.is_dir() and any(output_directory.iterdir())
    if output_directory.is_file() or has_entries:
        raise WriteError(f"--out {output_directory}: is not empty; give a new or empty directory")
    ensure_writable(output_directory / "part")
    save_stream = partial(
        _save_first_stream,
        output_directory=output_directory,
        duration_s=duration_s,
        is_full_rate=is_full_rate,
    )

    # If --feed overrides the site file's URL, the site's daemon is not receiving that feed.
    is_other_feed = False
    if site_file:
        is_other_feed = site_overrides["url"] not in (None, read_site(site_file).feed.url)
    state_directory = get_state_directory(site)

    if is_state_locked(state_directory) and not is_other_feed:
        start_time = format_utc_time(time.time())
        with (
            common.capture_stop_signals() as stop_event,
            closing(TapReader(state_directory, stop_event.is_set)) as tap,
        ):
            message = f"Recording {duration_s:g} s from the daemon on {state_directory}"
            click.echo(escape_unprintable(message))
            # The daemon has already converted the samples, so the default feed settings apply.
            save_stream(tap, feed=FeedSettings(), get_stored_rate_hz=lambda: tap.stored_rate_hz)
        _warn_if_alarms_raised(state_directory, start_time)
        return

    with closing(open_intake(site, must_open=True)) as intake:
        loaded_site = load_site(site)
        common.install_stop_handlers(intake.stop)
        message = f"Recording {intake.url} for {duration_s:g} s; the feed is not monitored"
        click.echo(escape_unprintable(message))
        save_stream(intake, feed=site.feed, get_stored_rate_hz=lambda: loaded_site.stored_rate_hz)


def _warn_if_alarms_raised(state_directory: Path, start_time: str) -> None:
    alarms = JournalClient(state_directory).iter_alarms(JournalQuery(since=start_time))
    alarm_count = len(list(alarms))
    if alarm_count:
        click.echo(
            f"{alarm_count:,} alarm(s) were raised during the recording. "
            "To be used as background, it must contain no threat"
        )


def _save_first_stream(
    items: Iterable[Any],
    feed: FeedSettings,
    get_stored_rate_hz: Callable[[], float],
    output_directory: Path,
    duration_s: float,
    is_full_rate: bool,
) -> None:
    """Save the first stream in `items` as strain rate, and print its faults and totals.

    Args:
        items: The stream items and faults from the intake or from a daemon's tap.
        feed: The spacing and physical quantity of the samples.
        get_stored_rate_hz: Returns the sample rate that the models need. It is called only after
            the stream has started, because a tap receives the rate from the daemon.
        output_directory: The directory for the files.
        duration_s: The maximum duration to save.
        is_full_rate: Whether to save the samples without downsampling.

    Raises:
        FeedError: `items` ended before any stream started.
    """
    for source, stream_items in loop.split_streams(items):
        if source is None:
            _print_faults(stream_items)
            continue

        decimation_factor = 1
        if not is_full_rate:
            decimation_factor = compute_decimation_factor(get_stored_rate_hz(), source.rate_hz)
        source = source._replace(spacing_m=feed.spacing_m or source.spacing_m)
        recorder = Recorder(output_directory, source, decimation_factor, duration_s)
        converter = create_feed_converter(feed, source.spacing_m)
        try:
            _print_faults(
                recorder.save_stream(loop.run_stream(stream_items, converter, detector=None))
            )
        finally:
            size = f"{recorder.saved_bytes / 1e6:,.1f} MB in {recorder.file_count:,} file(s)"
            message = f"Saved {recorder.saved_s:,.1f} s, {size}, in {output_directory}"
            click.echo(escape_unprintable(message))

        if recorder.lost_s:
            click.echo(f"{recorder.lost_s:,.1f} s were lost in transit, and are gaps in the files")
        if recorder.remaining_sample_count > 0:
            click.echo(
                f"The recording is shorter than --duration ({duration_s:g} s): the stream ended, "
                "or the command was stopped"
            )
        return
    raise FeedError("nothing usable arrived, so nothing was saved")


def _print_faults(items: Iterable[object]) -> None:
    """Consume all `items`, and print those that are faults."""
    for item in items:
        if isinstance(item, Fault):
            print_record(item.to_record(), as_json=False)
