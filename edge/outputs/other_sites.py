"""Keeps the latest state of other boards' sites, from the status that each publishes over MQTT.

Those messages come from the network, so they are validated and limited before they are shown.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Protocol, runtime_checkable

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from edge.core.faults import FaultCondition
from edge.core.records import Severity
from edge.site.output_settings import CONSOLE_URL_PATTERN

MAX_STATUS_BYTES = 4 << 20
MAX_LISTED_ALARMS = 50
# A board publishes its status every 30 s.
STATUS_TIMEOUT_S = 75.0
# Without retained messages, the first status can take this long to arrive.
FIRST_STATUS_TIMEOUT_S = 35.0
CONNECTION_TIMEOUT_S = 5.0
PENDING_PROBLEM = "no status has arrived yet"

UtcTime = Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")]


class AlarmSummary(msgspec.Struct, frozen=True):
    """The fields of a current alarm that other consoles show."""

    id: int
    state: str
    label: str
    severity: Severity
    time: UtcTime
    channel: int
    position_m: float | None = None
    zone: str | None = None
    sensor: str | None = None
    acknowledged: str | None = None


class OtherSite(msgspec.Struct, frozen=True):
    """The part of a site's status that other consoles show."""

    site: str
    online: bool = False
    console_url: Annotated[str, Meta(pattern=CONSOLE_URL_PATTERN)] | None = None
    current_alarms: Annotated[tuple[AlarmSummary, ...], Meta(max_length=MAX_LISTED_ALARMS)] = ()
    unacknowledged: int = 0
    faults: dict[str, str] = {}
    fault_severities: dict[str, Severity] = {}
    acknowledged_faults: dict[str, str] = {}
    problem: str | None = None
    """Why the site's present state is unknown. The other fields are then the last known values."""


@runtime_checkable
class OtherSiteSource(Protocol):
    """An output that receives the status of other sites."""

    def list_other_sites(self) -> list[OtherSite]:
        """Return the latest state of each configured site."""


class OtherSiteTable:
    """The state of the sites that have `names`. Any thread may call the methods."""

    def __init__(self, names: Iterable[str]) -> None:
        self._created_at_s = time.monotonic()
        self._sites = {name: OtherSite(name, problem=PENDING_PROBLEM) for name in names}
        self._received_at_s: dict[str, float] = {}

    def add_status(self, name: str, payload: bytes) -> None:
        """Store the status message `payload` of the site `name`."""
        previous = self._sites[name]
        try:
            status = msgspec.json.decode(payload[:MAX_STATUS_BYTES], type=OtherSite)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            self._sites[name] = replace(previous, online=False, problem="its status is invalid")
        else:
            if status.online:
                # This board has its own `site_offline` fault, so the other's is not repeated.
                status.faults.pop("site_offline", None)
                self._sites[name] = replace(status, site=name, problem=None)
            else:
                self._sites[name] = replace(previous, online=False, problem="it is offline")
        self._received_at_s[name] = time.monotonic()

    def list_sites(self, is_connected: bool) -> list[OtherSite]:
        """Return each site's state, given whether this board is connected to the broker."""
        now_s = time.monotonic()
        age_s = now_s - self._created_at_s
        sites = []
        for name, site in self._sites.items():
            problem = site.problem
            if not is_connected and age_s > CONNECTION_TIMEOUT_S:
                problem = "this board has no connection to the MQTT broker"
            elif name not in self._received_at_s and age_s > FIRST_STATUS_TIMEOUT_S:
                problem = "it has published no status"
            elif now_s - self._received_at_s.get(name, now_s) > STATUS_TIMEOUT_S:
                problem = problem or "its status has stopped arriving"
            sites.append(replace(site, online=problem is None, problem=problem))
        return sites


def build_offline_condition(sites: Sequence[OtherSite]) -> FaultCondition | None:
    """Return the condition of the `site_offline` fault, or None if it should be clear."""
    offline_sites = [site for site in sites if site.problem not in (None, PENDING_PROBLEM)]
    if not offline_sites:
        return None
    message = "; ".join(
        f"the state of {site.site} is unknown: {site.problem}" for site in offline_sites
    )
    return FaultCondition(message, frozenset(site.site for site in offline_sites))
