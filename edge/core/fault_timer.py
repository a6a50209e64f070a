"""Holds a fault's message for a duration after the event that caused it.

An event such as a lost clip or a skipped record is over immediately, but its fault must stay open
long enough for an operator or a polling system to see it.
"""

import math


class FaultTimer:
    """The message of one transient fault, and the time at which it expires.

    Every `now_s` must come from the same clock. One thread may read while another reports.

    Args:
        should_replace_message: Whether a report replaces a message that has not expired. By default
            it only changes the expiry time, because each new message publishes a fault record.

    Attributes:
        last_message: The latest message, even if it has expired. It is None until the first report.
    """

    def __init__(self, should_replace_message: bool = False) -> None:
        self._should_replace_message = should_replace_message
        self._expires_at_s = -math.inf
        self.last_message: str | None = None

    def report_fault(self, message: str, now_s: float, hold_s: float) -> None:
        """Open the fault with `message`, or keep it open, until `hold_s` seconds after `now_s`."""
        if self._should_replace_message or self.get_message(now_s) is None:
            self.last_message = message
        self._expires_at_s = now_s + hold_s

    def get_message(self, now_s: float) -> str | None:
        """Return the message, or None if `now_s` is later than its expiry time."""
        return self.last_message if now_s <= self._expires_at_s else None
