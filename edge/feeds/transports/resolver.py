"""Resolves host names in background threads, because `getaddrinfo` has no timeout parameter.

A lookup blocks for many seconds if a name server is unreachable. The intake process must continue
to send its heartbeat, and to respond to a stop request, during that time.
"""

import socket
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from edge.core.errors import FeedError

# This is how long a command waits for its host names before it reports an error.
LOOKUP_TIMEOUT_S = 15.0
MIN_LOOKUP_INTERVAL_S = 1.0


class HostAddress(NamedTuple):
    """One address of a host."""

    family: socket.AddressFamily
    socket_address: tuple[Any, ...]
    """The address in the form that `socket.bind` accepts. Its first item is the IP address."""


class Resolver:
    """A cache of the addresses of hosts.

    Args:
        timeout_s: For this long after construction, `resolve_host` waits for a first lookup.
            After that, it never blocks.
    """

    def __init__(self, timeout_s: float = LOOKUP_TIMEOUT_S) -> None:
        self._deadline_s = time.monotonic() + timeout_s
        self._lookups: dict[tuple[str, int], _Lookup] = {}

    def resolve_host(self, host: str, port: int = 0) -> list[HostAddress]:
        """Return the addresses of `host` from its last successful lookup, each with `port`.

        For a host name, the call also starts a new lookup if one is due. A caller that retries
        therefore follows changes to the name's addresses.

        Raises:
            FeedError: No lookup of `host` has succeeded yet.
        """
        with suppress(OSError, UnicodeError):
            return _query_addresses(host, port, socket.AI_NUMERICHOST)

        lookup = self._lookups.setdefault((host, port), _Lookup(host, port))
        lookup.start_if_due()
        lookup.first_result_event.wait(max(0.0, self._deadline_s - time.monotonic()))
        if not lookup.addresses:
            raise FeedError(f"cannot resolve {host}: {lookup.error_message}")
        return lookup.addresses


class _Lookup:
    """The repeated lookup of one host name, which uses at most one thread at a time."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._is_running = False
        self._due_at_s = 0.0
        self.first_result_event = threading.Event()
        self.addresses: list[HostAddress] = []
        self.error_message = "the name lookup has not finished"

    def start_if_due(self) -> None:
        if not self._is_running and time.monotonic() >= self._due_at_s:
            self._is_running = True
            # A daemon thread does not delay the exit of the process.
            threading.Thread(target=self._run, name="dasedge-lookup", daemon=True).start()

    def _run(self) -> None:
        try:
            self.addresses = _query_addresses(self._host, self._port, flags=0)
        except (OSError, UnicodeError) as error:
            self.error_message = getattr(error, "strerror", None) or str(error)
        self._due_at_s = time.monotonic() + MIN_LOOKUP_INTERVAL_S
        self._is_running = False
        self.first_result_event.set()


def _query_addresses(host: str, port: int, flags: int) -> list[HostAddress]:
    # Without a socket type, each address would be repeated for every type.
    address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
    return [HostAddress(family, socket_address) for family, *_, socket_address in address_infos]
