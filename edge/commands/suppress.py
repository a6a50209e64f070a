"""`edge-daemon suppress`: disarms a zone temporarily, or issues a permit for authorised work."""

import time
from datetime import datetime, timezone, tzinfo
from pathlib import Path
from typing import Any

import click

from edge.commands import common, site_options
from edge.core.clock import parse_time
from edge.core.errors import DasedgeError
from edge.core.text import escape_unprintable
from edge.outputs.terminal import format_permit, format_record
from edge.site.local_time import get_time_zone
from edge.site.settings import Site, Suppression
from edge.storage.annotations import MAX_SUPPRESSION_MINUTES, Annotator
from edge.storage.database import SITE_PERMITS_KEY, TIME_ZONE_KEY
from edge.storage.journal_client import JournalClient, extract_permits
from edge.storage.operator_permits import add_permit, lift_permit

METRES = common.FiniteFloatRange(-1e7, 1e7)


@click.command(cls=common.Command)
@site_options.site_argument
@site_options.state_option
@click.option("--zone", help="The name of the zone.")
@click.option("--from-m", type=METRES, help="Instead of a zone, the start of a range in metres.")
@click.option("--to-m", type=METRES, help="The end of that range.")
@click.option(
    "--label", "labels", multiple=True, help="Suppress only this label. The option can be repeated."
)
@click.option(
    "--from",
    "start",
    metavar="TIME",
    help="The start, in ISO 8601 format and the site's time zone. Default: now.",
)
@click.option("--until", metavar="TIME", help="The end, in the format of --from.")
@click.option(
    "--minutes",
    type=common.FiniteFloatRange(0, MAX_SUPPRESSION_MINUTES),
    help="Instead of --until, the duration. 0 lifts an operator's suppression of a whole zone.",
)
@click.option("--reason", default="", help="The reason or reference, which the journal stores.")
@click.option("--list", "should_list", is_flag=True, help="List the current and future permits.")
@click.option("--lift", "lifted_id", metavar="ID", help="Lift the permit with this id.")
@site_options.operator_option
def suppress(
    site_file: Path | None,
    state: Path | None,
    should_list: bool,
    lifted_id: str | None,
    operator: str,
    **options: Any,
) -> None:
    """Suppress the alarms of a zone, or issue a work permit.

    With --from-m and --to-m, --label or --from, the suppression is a permit. Activity under a
    permit is journalled, but notifies nobody.
    """
    state_directory = site_options.resolve_state_directory(site_file, state)
    if should_list:
        _print_permits(state_directory)
        return
    if lifted_id:
        permit = lift_permit(state_directory, lifted_id, operator)
        click.echo(format_record(permit.to_record("lifted")))
        return

    time_zone_name = JournalClient(state_directory).read_settings().get(TIME_ZONE_KEY)
    suppression = _build_suppression(get_time_zone(Site(time_zone=time_zone_name)), **options)
    if suppression.is_permit or suppression.zone is None:
        permit = add_permit(state_directory, suppression, operator)
        click.echo(format_record(permit.to_record("start")))
        return

    minutes = options["minutes"]
    if minutes is None:
        minutes = (suppression.until.timestamp() - time.time()) / 60
        if not 0 < minutes <= MAX_SUPPRESSION_MINUTES:
            raise DasedgeError(f"--until is {options['until']}; expected one of the next 30 days")
    annotator = Annotator(state_directory, operator)
    if not annotator.suppress_zone(suppression.zone, minutes, suppression.reason):
        outcome = "was not suppressed by an operator"
    elif minutes:
        outcome = f"is suppressed for {round(minutes, 3):g} minute(s)"
    else:
        outcome = "is released"
    click.echo(escape_unprintable(f"{suppression.zone} {outcome}"))


def _build_suppression(
    time_zone: tzinfo,
    start: str | None,
    until: str | None,
    minutes: float | None,
    labels: tuple[str, ...],
    **fields: Any,
) -> Suppression:
    """Convert the command's options. `fields` are those that need no conversion."""
    if (minutes is None) == (until is None):
        raise click.UsageError("expected exactly one of --minutes and --until")
    try:
        start_s = parse_time(start, time_zone) if start else time.time()
        until_s = parse_time(until, time_zone) if until else start_s + 60 * (minutes or 0)
        return Suppression(
            labels=labels or None,
            start=datetime.fromtimestamp(start_s, timezone.utc) if start else None,
            until=datetime.fromtimestamp(until_s, timezone.utc),
            **fields,
        )
    except (ValueError, OverflowError) as error:
        raise click.UsageError(str(error)) from error


def _print_permits(state_directory: Path) -> None:
    settings = JournalClient(state_directory).read_settings()
    now_s = time.time()
    lines = [
        format_permit(permit.to_record("active" if permit.includes_time(now_s) else "planned"))
        for permit in (*settings.get(SITE_PERMITS_KEY, ()), *extract_permits(settings))
        if permit.until_s > now_s
    ]
    click.echo("\n".join(map(escape_unprintable, lines)) or "No permits")
