"""The `edge-calibrate report` command."""

import time
from pathlib import Path

import click

from calibration.commissioning.period_report import PeriodReport
from edge.commands import common, site_options
from edge.core.clock import parse_time
from edge.core.errors import DataError
from edge.core.files import write_text
from edge.site.local_time import get_time_zone
from edge.site.site_file import read_site
from edge.storage.journal_client import JournalClient


@click.command("report", cls=common.Command)
@click.argument("site_file", type=common.PATH, metavar="SITE.toml")
@site_options.state_option
@click.option(
    "--since",
    required=True,
    metavar="TIME",
    help="The start of the period, in ISO 8601 format. A time without an offset is in the "
    "site's time zone.",
)
@click.option(
    "--until", metavar="TIME", help="The end of the period, which is exclusive. Default: now."
)
@click.option(
    "--out",
    "output_path",
    type=common.PATH,
    default="report.html",
    show_default=True,
    help="The file to write the HTML report to.",
)
def write_period_report(
    site_file: Path, state: Path | None, since: str, until: str | None, output_path: Path
) -> None:
    """Report a period's alarms, response times, availability, faults and permits."""
    site = read_site(site_file)
    now_s = time.time()
    try:
        since_s = parse_time(since, get_time_zone(site))
        until_s = min(now_s, parse_time(until, get_time_zone(site))) if until else now_s
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if since_s >= until_s:
        raise DataError(f"--since is {since}; expected a time before both --until and now")

    journal = JournalClient(site_options.resolve_state_directory(site_file, state))
    write_text(output_path, PeriodReport(site, journal, since_s, until_s).render_html())
    click.echo(f"Wrote {output_path}")
