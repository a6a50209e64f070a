"""The `edge-daemon` entry point, which dispatches to the subcommand's module."""

import importlib

import click

# Each name is both a module of `edge.commands` and the command in it. `--help` uses this order.
COMMANDS = [
    "demo",
    "run",
    "check",
    "alarms",
    "history",
    "suppress",
    "commission",
    "record",
    "sniff",
    "scan",
    "info",
    "feed",
    "backup",
    "restore",
    "diagnostics",
]


class _LazyCommandGroup(click.Group):
    """Imports only the requested subcommand, which reduces the daemon's memory use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"edge.commands.{cmd_name}")
        return getattr(module, cmd_name)


@click.group(cls=_LazyCommandGroup, context_settings={"max_content_width": 100})
@click.version_option(package_name="dasedge")
def main() -> None:
    """Detect intrusions with fibre-optic sensors. To try it, run: edge-daemon demo"""
