"""Drives alarm, fault and heartbeat relays from GPIO pins.

The relays are fail-safe: the alarm and fault pins are active only in the normal state, so an alarm
panel treats a failed board as an alarm.
"""

import threading
import time
import warnings
from contextlib import ExitStack

from gpiozero import BadPinFactory, GPIOZeroError, OutputDevice

from edge.core.errors import SiteError
from edge.outputs.interface import OutputContext
from edge.site.output_settings import Relay

POLL_INTERVAL_S = 0.05
MIN_ALARM_S = 2.0
"""The minimum time for which a new alarm is signalled, so that a panel detects a brief one."""
MISSING_LIBRARY_HINT = (
    ". On a Raspberry Pi, install python3-lgpio, and create the virtual environment with "
    "--system-site-packages"
)


class RelayOutput:
    """A thread that polls the status, and sets the pins accordingly.

    Raises:
        SiteError: A pin in `settings` cannot be opened, or no GPIO library is installed.
    """

    address = ""

    def __init__(self, settings: Relay, context: OutputContext) -> None:
        self._context = context
        self._closing = threading.Event()
        self._pins = _open_pins(settings)
        self._has_fault_pin = settings.fault_pin is not None
        self._thread = threading.Thread(target=self._run, name="dasedge-relay", daemon=True)
        self._thread.start()

    @property
    def error_message(self) -> str | None:
        """A message if the thread has stopped, or None."""
        return None if self._thread.is_alive() else "the thread that drives the pins has stopped"

    def close(self) -> None:
        """Stop the thread, and then deactivate and release the pins."""
        self._closing.set()
        self._thread.join()
        for pin in self._pins:
            if pin is not None:
                pin.off()
                pin.close()

    def _run(self) -> None:
        notification_count = 0
        hold_until_s = 0.0
        while not self._closing.wait(POLL_INTERVAL_S):
            status = self._context.get_status()
            now_s = time.monotonic()
            # The cumulative count also reveals an alarm that started and ended between two polls.
            if status.notifications != notification_count:
                notification_count = status.notifications
                hold_until_s = now_s + MIN_ALARM_S

            is_healthy = status.is_live and not status.faults
            is_alarm_clear = not status.open_alarms and now_s >= hold_until_s
            # Without a fault pin, the alarm pin also signals faults.
            is_operational = status.is_live if self._has_fault_pin else is_healthy
            is_heartbeat_active = status.is_detecting and int(2 * now_s) % 2 == 1
            is_critical_clear = status.is_live and not status.open_severities.get("critical")
            pin_states = (
                is_alarm_clear and is_operational,
                is_healthy,
                is_heartbeat_active,
                is_critical_clear,
            )
            for pin, is_active in zip(self._pins, pin_states, strict=True):
                if pin is not None:
                    pin.value = is_active


def _open_pins(settings: Relay) -> list[OutputDevice | None]:
    """Open the alarm, fault, heartbeat and critical pins, with None for an unused pin."""
    pins: list[OutputDevice | None] = []
    try:
        # The exit stack releases the pins that are already open if a later one fails.
        with warnings.catch_warnings(), ExitStack() as exit_stack:
            # gpiozero warns about each GPIO library that is not installed.
            warnings.simplefilter("ignore")
            for pin_number in (
                settings.alarm_pin,
                settings.fault_pin,
                settings.heartbeat_pin,
                settings.critical_pin,
            ):
                if pin_number is None:
                    pins.append(None)
                else:
                    pin = OutputDevice(pin_number, active_high=settings.active_high)
                    pins.append(exit_stack.enter_context(pin))
            exit_stack.pop_all()
    except GPIOZeroError as error:
        hint = MISSING_LIBRARY_HINT if isinstance(error, BadPinFactory) else ""
        raise SiteError(f"cannot open the GPIO pins: {str(error).rstrip('!')}{hint}") from error
    return pins
