"""`edge-daemon commission`: makes the running daemon accept the site's current state."""

from pathlib import Path

import click

from edge.commands import common, site_options
from edge.core.errors import CommissioningError, StateError
from edge.outputs.terminal import print_record
from edge.service.feed_opening import read_file_cursor
from edge.storage.command_queue import COMMISSION_COMMAND, submit_command
from edge.storage.state_directory import is_state_locked

# The daemon needs about five seconds of samples.
COMMISSION_TIMEOUT_S = 15.0


@click.command(cls=common.Command)
@site_options.site_argument
@site_options.state_option
@common.json_option
def commission(site_file: Path | None, state: Path | None, as_json: bool) -> None:
    """Accept the site's current state as its baseline, and print what was accepted.

    The fibre's end, the unused channels and the levels become the reference, and any machine that
    is running becomes part of the background. The command fails unless live, plausible samples
    are arriving.
    """
    state_directory = site_options.resolve_state_directory(site_file, state)
    if not is_state_locked(state_directory):
        raise StateError(
            f"no daemon is running on {state_directory}; start it, and then run commission again"
        )

    # On a directory feed, those samples can be in the second file that arrives.
    cursor = read_file_cursor(state_directory)
    timeout_s = COMMISSION_TIMEOUT_S + (2 * cursor.allowance_s if cursor else 0)
    result = submit_command(state_directory, COMMISSION_COMMAND, timeout_s)
    if "error" in result:
        raise CommissioningError(f"the baseline is unchanged, because {result['error']}")
    print_record(result, as_json)
