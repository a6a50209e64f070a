"""`edge-daemon restore`: puts a backup on a replacement board."""

from pathlib import Path

import click

from edge.commands import common
from edge.core.text import escape_unprintable
from edge.storage.backup import restore_backup


@click.command(cls=common.Command)
@click.argument("backup_file", type=common.PATH, metavar="FILE")
@click.option(
    "--state",
    type=common.PATH,
    required=True,
    metavar="DIR",
    help="The new state directory, which must be empty or absent.",
)
def restore(backup_file: Path, state: Path) -> None:
    """Restore a backup into a new state directory."""
    result = restore_backup(backup_file, state)
    click.echo(f"Restored {state}. Its alarm ids continue from {result.first_alarm_id}.")
    click.echo("Copy these files to the site's configuration directory, and add its secrets:")
    for path in result.site_paths:
        click.echo(f"  {escape_unprintable(str(path))}")
