"""Socket creation and binding for a feed's URL, common to UDP and TCP."""

import socket
from typing import Any

from edge.core.errors import FeedError
from edge.feeds.transports.resolver import Resolver
from edge.site.feed_url import FeedUrl


def create_socket(
    url: FeedUrl, socket_kind: socket.SocketKind, resolver: Resolver | None = None
) -> tuple[socket.socket, Any]:
    """Create a non-blocking socket of `socket_kind`, in the address family of `url`.

    Without a `resolver`, the call waits for the lookup of a host name.

    Returns:
        The socket, and the resolved address to bind, connect or send to.

    Raises:
        FeedError: If the host cannot be resolved, or the socket cannot be created.
    """
    family, address = (resolver or Resolver()).resolve_host(url.address, url.port)[0]
    try:
        new_socket = socket.socket(family, socket_kind)
    except OSError as error:
        raise FeedError(f"{url.text}: {error}") from error
    new_socket.setblocking(False)
    return new_socket, address


def bind_socket(url: FeedUrl, listener: socket.socket, address: Any) -> str:
    """Bind `listener` to `address`, and return the text of `url` with the assigned port.

    A TCP socket also starts to listen.

    Raises:
        FeedError: If binding fails, in which case `listener` is closed.
    """
    try:
        listener.bind(address)
        if listener.type == socket.SOCK_STREAM:
            listener.listen()
    except OSError as error:
        listener.close()
        raise FeedError(f"cannot listen on {url.text}: {error.strerror}") from error
    assigned_port = listener.getsockname()[1]
    return url.text.replace(f":{url.port}", f":{assigned_port}")


def resolve_allowed_senders(url: FeedUrl, resolver: Resolver) -> set[str]:
    """Return the IP addresses of the hosts in `feed.senders`. An empty set allows every sender.

    A transport calls this only when it opens, so later DNS changes have no effect.

    Raises:
        FeedError: If a host cannot be resolved.
    """
    try:
        return {
            address.socket_address[0]
            for host in url.settings.senders
            for address in resolver.resolve_host(host)
        }
    except FeedError as error:
        raise FeedError(f"feed.senders: {error}") from error
