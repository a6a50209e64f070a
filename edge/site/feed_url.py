"""Parses feed URLs, and validates them against the rest of the site's `[feed]` table.

A feed URL selects a transport and its options, as in `udp://127.0.0.1:5005` and
`serial:///dev/ttyUSB0?baud=921600&format=text`. Inconsistent settings are rejected here, before any
socket or serial port is opened.
"""

import ipaddress
import re
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from edge.core.errors import FeedError
from edge.core.table_cells import DateOrder, DecimalMark
from edge.site.packet_layout import PacketLayout
from edge.site.settings import FeedSettings

FEED_URL_EXAMPLES = (
    "udp://127.0.0.1:5005, tcp://HOST:PORT, optodas://HOST:PORT, file:///DIRECTORY or "
    "serial:///dev/ttyUSB0?baud=921600"
)
NETWORK_SCHEMES = ("udp", "tcp", "optodas")
DIRECTORY_OPTION_NAMES = {"pattern", "dataset", "date_order", "decimal_mark"}
MAX_COUNTER_BITS = 52
_HOST_NAME_PATTERN = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")


class FeedOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The query parameters of a feed URL."""

    format: Literal["native", "text"] = "native"
    counter_bits: Annotated[int, msgspec.Meta(ge=8, le=MAX_COUNTER_BITS)] | None = None
    """The width of the sample counter that starts each line of a text feed, if there is one."""
    baud: Annotated[int, msgspec.Meta(gt=0, le=100_000_000)] = 921_600
    listen: bool = False
    """Whether a TCP feed accepts a connection from the sender, instead of connecting to it."""
    interface: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]{1,15}$")] | None = None
    """The name of the network interface on which a UDP feed joins its multicast group."""
    pattern: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] = "*"
    """A shell pattern that selects the files of a directory feed by their relative paths."""
    dataset: str | None = None
    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None


class FeedUrl(msgspec.Struct, frozen=True):
    """A parsed feed URL."""

    text: str
    """The URL as it was given."""
    scheme: str
    address: str
    """The host, or the path of the serial device or the directory."""
    port: int
    """The network port, or 0 if the feed has none."""
    options: FeedOptions
    settings: FeedSettings = FeedSettings()
    """The site's `[feed]` table, with the command-line options applied."""

    @property
    def is_directory(self) -> bool:
        """Whether the feed consists of the files in a directory."""
        return self.scheme == "file"

    @property
    def has_spacing_metadata(self) -> bool:
        """Whether the stream itself can report its channel spacing."""
        layout = self.settings.layout
        return self.scheme in ("optodas", "file") or bool(layout and layout.spacing_m)

    @property
    def has_position_metadata(self) -> bool:
        """Whether the stream itself can determine the positions of its channels."""
        layout = self.settings.layout
        return self.has_spacing_metadata or bool(layout and layout.start_channel)

    @property
    def has_sample_counter(self) -> bool:
        """Whether the feed numbers its samples, so that lost samples can be counted."""
        if self.settings.layout:
            return self.settings.layout.counter is not None
        return self.options.format == "native" or self.options.counter_bits is not None


def parse_feed_url(text: str) -> FeedUrl:
    """Parse the URL in `text`. The result has the default `settings`.

    Raises:
        FeedError: The URL is malformed, or its scheme or one of its options is not supported.
    """
    try:
        parts = urlsplit(text)
        options = _parse_options(parts.query, parts.scheme)
        if options.interface and not (parts.scheme == "udp" and _is_multicast(parts.hostname)):
            raise ValueError("interface requires a udp:// URL whose host is a multicast address")
        if parts.scheme in NETWORK_SCHEMES and parts.hostname and parts.port is not None:
            _validate_host(parts.hostname)
            return FeedUrl(
                text=text,
                scheme=parts.scheme,
                address=parts.hostname,
                port=parts.port,
                options=options,
            )
        if parts.scheme in ("serial", "file") and parts.path and not parts.netloc:
            path = unquote(parts.path, errors="surrogateescape")
            if "\0" in path:
                raise ValueError("the path contains a null character")
            if parts.scheme == "file" and (parts.fragment or not path.startswith("/")):
                raise ValueError("expected an absolute path, in which # is written as %23")
            return FeedUrl(text=text, scheme=parts.scheme, address=path, port=0, options=options)
        raise ValueError(f"expected a feed URL such as {FEED_URL_EXAMPLES}")
    except (ValueError, msgspec.ValidationError) as error:
        raise FeedError(f"{text}: {error}") from error


def _validate_host(host: str) -> None:
    """Raise ValueError unless `host` has the syntax of an IP address or a host name.

    The daemon retries a name that does not resolve, so a malformed one must be rejected here.
    """
    if ":" in host:
        ipaddress.IPv6Address(host)
    elif not _HOST_NAME_PATTERN.fullmatch(host):
        raise ValueError(f"{host!r} is neither an IP address nor a host name")


def _is_multicast(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_multicast
    except ValueError:
        return False


def _parse_options(query: str, scheme: str) -> FeedOptions:
    """Parse the query string of a URL, and raise ValueError if an option does not apply."""
    values_by_name = dict(parse_qsl(query, keep_blank_values=True))
    if unknown_names := values_by_name.keys() - set(FeedOptions.__struct_fields__):
        valid_names = ", ".join(FeedOptions.__struct_fields__)
        raise ValueError(f"unknown option {min(unknown_names)!r}; expected one of {valid_names}")

    for name in values_by_name:
        if (name in DIRECTORY_OPTION_NAMES) != (scheme == "file"):
            raise ValueError(f"the option {name} does not apply to the scheme {scheme!r}")

    options = msgspec.convert(values_by_name, FeedOptions, strict=False)
    if options.counter_bits is not None and options.format != "text":
        raise ValueError(f"counter_bits requires format=text, but the format is {options.format}")
    if options.listen and scheme != "tcp":
        raise ValueError(f"listen requires the scheme 'tcp', but the scheme is {scheme!r}")
    return options


def resolve_feed_url(settings: FeedSettings) -> FeedUrl:
    """Parse `settings.url`, and attach `settings` to the result.

    Raises:
        FeedError: The URL is invalid, or it is inconsistent with another key of `settings`.
    """
    url = msgspec.structs.replace(parse_feed_url(settings.url), settings=settings)
    layout = settings.layout
    is_text = url.options.format == "text"
    if settings.senders and url.scheme != "udp" and not url.options.listen:
        raise FeedError(
            "feed.senders requires a udp:// feed or a tcp:// feed with listen=1, but "
            f"feed.url is a {url.scheme}:// feed that does not listen"
        )
    for host in settings.senders:
        try:
            _validate_host(host)
        except ValueError as error:
            raise FeedError(f"feed.senders: {error}") from error

    format_flags = {
        "optodas://": url.scheme == "optodas",
        "format=text": is_text,
        "[feed.layout]": bool(layout),
    }
    selected_formats = [name for name, is_selected in format_flags.items() if is_selected]
    if len(selected_formats) > 1:
        raise FeedError(f"the feed has {' and '.join(selected_formats)}; expected only one of them")

    if (is_text or (layout and not layout.rate_hz)) and settings.rate_hz is None:
        raise FeedError("this feed does not carry its sample rate; give --rate or feed.rate_hz")
    if is_text and settings.carries == "wrapped_phase" and settings.phase_turn is None:
        raise FeedError(
            "a text feed with carries = 'wrapped_phase' has no default for the value at which "
            "its phase wraps; give feed.phase_turn"
        )
    if layout:
        _validate_layout(layout, url)
    return url


def _validate_layout(layout: PacketLayout, url: FeedUrl) -> None:
    """Raise FeedError unless the packets of `layout` can be decoded from the feed at `url`."""
    if url.settings.channels is None and (layout.is_fragmented or not layout.channels):
        raise FeedError(
            "feed.channels is not set, but it is required if feed.layout is fragmented or has no "
            "channels field"
        )
    if url.scheme in ("udp", "file"):
        return

    # A byte stream has no datagram boundaries, so the layout must delimit the packets.
    if layout.header_bytes and not (layout.steps or layout.packet_steps):
        raise FeedError(
            "feed.layout has a header but neither steps nor packet_steps; a "
            f"{url.scheme}:// feed requires one of them to determine the packet length"
        )
    if url.scheme == "serial" and not (layout.sync or layout.starts_aligned):
        raise FeedError(
            "a serial feed can start in the middle of a sample, and would then be decoded as "
            "noise. Give feed.layout.sync, or starts_aligned = true if the sensor sends only "
            "after the port opens"
        )
