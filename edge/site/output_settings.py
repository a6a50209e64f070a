"""The schemas of the site file's output tables, which docs/outputs.md describes.

They are separate from the outputs, so that a site file can be validated without importing any
output's library. A site file refers to each secret, and never contains its value.
"""

import hashlib
import ipaddress
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from edge.core.errors import SiteError
from edge.core.records import Severity
from edge.core.settings import Settings

MAX_USERS = 200
MAX_OTHER_SITES = 100
CONSOLE_URL_PATTERN = r"^https?://[^\s@]{1,500}$"

Name = Annotated[str, Meta(min_length=1, max_length=200)]
Names = Annotated[tuple[str, ...], Meta(min_length=1)]
Role = Literal["viewer", "guard", "supervisor"]
"""Each role also has the rights of those before it."""
Port = Annotated[int, Meta(ge=0, le=65_535)]
"""A TCP port to listen on. With 0, the operating system chooses a free port."""
Pin = Annotated[int, Meta(ge=0, le=1000)]
"""A GPIO pin, in gpiozero's numbering."""


class Secret(Settings, frozen=True, kw_only=True):
    """A reference to a secret, as either the name of an environment variable or a file path."""

    env: str | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        if (self.env is None) == (self.file is None):
            received = "neither" if self.env is None else "both"
            raise ValueError(f"a secret requires exactly one of env and file, but has {received}")

    def read(self) -> str:
        """Read the secret's current value, without leading and trailing whitespace.

        Raises:
            SiteError: The secret is unreadable, empty or not one line of printable text. The
                message never contains the secret.
        """
        try:
            text = Path(self.file).read_text() if self.file else os.environ.get(self.env or "", "")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", "the file is not valid text")
            raise SiteError(f"cannot read the secret in {self.file}: {reason}") from None
        secret = text.strip()
        if not secret or not secret.isprintable():
            raise SiteError(
                f"the secret in {self.file or self.env} is missing or invalid; expected one line "
                "of printable text"
            )
        return secret


class Mqtt(Settings, frozen=True, kw_only=True):
    """The `[mqtt]` table: the broker's address and credentials, and the topic."""

    host: Annotated[str, Meta(pattern=r"^[\w.:-]+$")]
    port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    """The default is 8883 with TLS, and 1883 without it."""
    tls: bool | None = None
    """By default, TLS is on unless `host` is a loopback address and no certificate is given."""
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    username: str | None = None
    password: Secret | None = None
    topic: Annotated[str, Meta(pattern=r"^[^#+$\x00-\x1f][^#+\x00-\x1f]{0,200}$")] | None = None
    """The prefix of every topic. The default is `dasedge/` followed by the site's name."""
    protocol: Literal["5", "3.1.1"] = "5"
    client_id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    """The default is a new random id at each start."""
    retain: bool = True
    """Whether the status is a retained message. It is turned off if an MQTT 5 broker refuses it."""
    other_sites: Annotated[tuple[Name, ...], Meta(max_length=MAX_OTHER_SITES)] = ()
    """The names of the sites whose alarms and faults this board's console also shows."""

    def __post_init__(self) -> None:
        if self.password and not self.username:
            raise ValueError("password requires username, which is not set")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file require TLS, but tls is false")


class Webhook(Settings, frozen=True, kw_only=True):
    """The `[webhook]` table: the HTTP endpoint that receives each record."""

    url: str | Secret
    token: Secret | None = None
    """The bearer token for the Authorization header."""
    ca_file: str | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=120)] = 10.0


class Notification(Settings, frozen=True, kw_only=True):
    """A `[[notifications]]` entry: a destination for messages, and the records that it gets."""

    url: str | Secret
    min_severity: Severity = "warning"
    zones: Names | None = None
    labels: Names | None = None
    """Alarm labels and fault kinds."""
    template: Annotated[str, Meta(max_length=10_000)] | None = None
    after_s: Annotated[float, Meta(ge=0, le=86_400)] = 0
    """If not 0, the message is sent after this time, and only if nobody has acknowledged it."""
    method: Literal["GET", "POST", "PUT"] | None = None
    content_type: Annotated[str, Meta(pattern=r"^[\w.+-]+/[\w.+-]+$")] | None = None
    digest: bool = False
    ca_file: str | None = None
    """These last four keys apply to a custom HTTP request."""

    @property
    def cursor_name(self) -> str:
        """The name of the delivery cursor, which is unchanged when other entries are edited."""
        identity = (
            self.url,
            self.min_severity,
            self.zones,
            self.labels,
            self.template,
            self.after_s,
        )
        return f"notification {hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:16]}"


class Listener(Settings, frozen=True, kw_only=True):
    """The address on which a server listens. The `[prometheus]` table uses this class directly."""

    host: str = "127.0.0.1"
    port: Port = 9464


class Modbus(Listener, frozen=True, kw_only=True):
    """The `[modbus]` table: the address of the Modbus TCP server."""

    port: Port = 5020


class User(Settings, frozen=True, kw_only=True):
    """A `[[console.users]]` entry."""

    name: Annotated[str, Meta(min_length=1, max_length=100)]
    role: Role
    token: Secret


class Console(Listener, frozen=True, kw_only=True):
    """The `[console]` table: the console's address, access token and TLS certificate."""

    port: Port = 8080
    token: Secret | None = None
    """A token that has a supervisor's rights, and that identifies nobody."""
    users: Annotated[tuple[User, ...], Meta(max_length=MAX_USERS)] = ()
    url: Annotated[str, Meta(pattern=CONSOLE_URL_PATTERN)] | None = None
    """The address at which operators reach this console, for links from elsewhere."""
    names: tuple[str, ...] = ()
    """The host names to accept in the Host header, in addition to IP addresses and localhost."""
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if self.token is None and not self.users and (self.names or not is_loopback(self.host)):
            cause = "names is set" if self.names else f"host is {self.host!r}"
            raise ValueError(
                f"token is not set, but {cause}; a console that other machines can reach needs a "
                "token or users"
            )


class Relay(Settings, frozen=True, kw_only=True):
    """The `[relay]` table: the GPIO pins that drive the relays."""

    alarm_pin: Pin
    fault_pin: Pin | None = None
    heartbeat_pin: Pin | None = None
    critical_pin: Pin | None = None
    active_high: bool = True
    """Whether a high level energises a relay."""


def is_loopback(host: str) -> bool:
    """Test whether `host` is a loopback IP address or "localhost", without a DNS lookup."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
