"""`edge-daemon diagnostics`: writes one archive for support."""

from pathlib import Path

import click

from edge.commands import common, site_options
from edge.service.diagnostics import write_diagnostics
from edge.site.site_file import read_site


@click.command(cls=common.Command)
@click.argument("site_file", type=common.PATH, metavar="SITE.toml")
@site_options.state_option
@site_options.archive_option
def diagnostics(site_file: Path, state: Path | None, output_path: Path) -> None:
    """Write an archive for support, which contains no secrets."""
    state_directory = site_options.resolve_state_directory(site_file, state)
    write_diagnostics(read_site(site_file), state_directory, output_path)
    click.echo(f"Wrote {output_path}")
