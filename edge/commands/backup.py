"""`edge-daemon backup`: writes a site's state and settings to one file."""

from pathlib import Path

import click

from edge.commands import common, site_options
from edge.site.site_file import read_site
from edge.storage.backup import write_backup


@click.command(cls=common.Command)
@click.argument("site_file", type=common.PATH, metavar="SITE.toml")
@site_options.state_option
@site_options.archive_option
def backup(site_file: Path, state: Path | None, output_path: Path) -> None:
    """Back up a site, whether or not its daemon is running."""
    state_directory = site_options.resolve_state_directory(site_file, state)
    write_backup(site_file, read_site(site_file), state_directory, output_path)
    click.echo(f"Wrote {output_path} ({output_path.stat().st_size / 1e6:,.1f} MB)")
