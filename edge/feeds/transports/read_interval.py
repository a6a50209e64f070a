"""Adapts the interval between the reads of a socket to its data rate.

A long interval makes the bursts large, which saves CPU time, but it must not fill the socket's
receive buffer.
"""

MIN_READ_INTERVAL_S = 0.0005
MAX_READ_INTERVAL_S = 0.06


def adjust_read_interval_s(interval_s: float, used_bytes: int, buffer_bytes: int) -> float:
    """Scale `interval_s` so that a receive buffer of `buffer_bytes` is a quarter full at each read.

    `used_bytes` is what the last burst occupied. The interval at most doubles. It returns to its
    minimum after an empty burst, because the data rate is then unknown.
    """
    scale = min(2, buffer_bytes / 4 / used_bytes) if used_bytes else 0
    return min(MAX_READ_INTERVAL_S, max(MIN_READ_INTERVAL_S, interval_s * scale))
