"""Options, error reporting, progress output and signal handling for all command-line programs.

`edge-calibrate`, `edge-export` and `edge-bench` use them too, so that all behave consistently.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, get_args

import click

from edge.core.errors import DasedgeError
from edge.core.table_cells import DateOrder, DecimalMark, TableLocale
from edge.core.text import escape_unprintable
from edge.dsp.quantity import Quantity
from edge.feeds.intake import STOP_SIGNALS
from edge.model.loading import Model
from edge.model.manifest import SIMULATED_NOTE

PATH = click.Path(path_type=Path)
FILE_PATH = click.Path(dir_okay=False, path_type=Path)
MODEL_HELP = (
    "A shipped model's name, or the path of a bundle. Default: tunnel, if the channels have no "
    "spacing."
)
# The minimum intervals between progress messages. A log gains a line for each message, and a
# terminal overwrites one line.
LOG_INTERVAL_S = 5.0
TERMINAL_INTERVAL_S = 0.3

OptionDecorator = Callable[[Callable[..., None]], Callable[..., None]]


class Command(click.Command):
    """A command that prints a `DasedgeError` as one line, and exits with status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and convert a `DasedgeError` to a `click.ClickException`."""
        try:
            return super().invoke(ctx)
        except DasedgeError as error:
            raise click.ClickException(escape_unprintable(str(error))) from error


class FiniteFloatRange(click.FloatRange):
    """A `click.FloatRange` that also rejects NaN and infinity."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Parse `value`, and raise a usage error unless it is finite and within the range."""
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


POSITIVE = FiniteFloatRange(0, min_open=True)
FRACTION = FiniteFloatRange(0, 1)

spacing_option = click.option(
    "--spacing",
    "spacing_m",
    type=POSITIVE,
    metavar="M",
    help="The distance between adjacent channels, in metres.",
)
carries_option = click.option(
    "--carries",
    type=click.Choice(get_args(Quantity)),
    help="The physical quantity that the samples measure.",
)
dataset_option = click.option(
    "--dataset",
    metavar="NAME",
    help="The data to read from a file that contains several recordings: the name of an array "
    "or group, or a list of columns such as A,B,C.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object per line."
)


def add_locale_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--date-order` and `--decimal-mark` to `command`, as its parameter `locale`."""

    @click.option(
        "--date-order",
        type=click.Choice(get_args(DateOrder)),
        help="Whether a date such as 03/04/2027 in a table starts with the day or the month.",
    )
    @click.option(
        "--decimal-mark",
        type=click.Choice(get_args(DecimalMark)),
        help="The decimal mark of a table, if a number such as 1.000 is ambiguous.",
    )
    @wraps(command)
    def run_command(
        date_order: DateOrder | None, decimal_mark: DecimalMark | None, **arguments: Any
    ) -> None:
        command(locale=TableLocale(date_order, decimal_mark), **arguments)

    return run_command


def make_model_option(
    default: str | None, help_text: str = "A shipped model's name, or the path of a bundle."
) -> OptionDecorator:
    """Create a `--model` option, whose parameter is `model` and whose help shows `default`."""
    return click.option("--model", default=default, show_default=True, help=help_text)


def make_rate_option(help_text: str) -> OptionDecorator:
    """Create a `--rate` option, whose parameter is `rate_hz`."""
    return click.option("--rate", "rate_hz", type=POSITIVE, metavar="HZ", help=help_text)


file_rate_option = make_rate_option("The sample rate in Hz, for files that do not contain it.")


class ProgressPrinter:
    """A callback that prints the completed fraction, from 0 to 1, on standard error.

    Each message starts with `verb`, as in "Scanned 40% in 12 s". Messages are rate-limited, so a
    short job prints nothing.
    """

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._is_terminal = sys.stderr.isatty()
        self._start_s = time.monotonic()
        self._last_print_s = self._start_s

    def __call__(self, fraction: float) -> None:
        now_s = time.monotonic()
        interval_s = TERMINAL_INTERVAL_S if self._is_terminal else LOG_INTERVAL_S
        if now_s - self._last_print_s >= interval_s:
            self._last_print_s = now_s
            message = f"{self._verb} {fraction:.0%} in {now_s - self._start_s:,.0f} s"
            line_ending = "\r" if self._is_terminal else "\n"
            click.echo(message + line_ending, err=True, nl=False)


def warn_if_simulated(model: Model) -> Model:
    """Print a note on standard error if `model` was trained only on simulations, and return it."""
    if model.manifest.trained_on.simulated:
        click.echo(f"Note: {SIMULATED_NOTE}", err=True)
    return model


@contextmanager
def capture_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that each of `STOP_SIGNALS` sets, and restore their handlers on exit."""
    stop_event = threading.Event()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS
    }
    install_stop_handlers(stop_event.set)
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def install_stop_handlers(*callbacks: Callable[[], object]) -> None:
    """Make each of `STOP_SIGNALS` call all `callbacks`, instead of terminating the process."""

    def handle_signal(*_: object) -> None:
        for callback in callbacks:
            callback()

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, handle_signal)
