"""Converts an alarm or fault record to a readable message, or fills a template with its fields.

Each value is escaped for its destination, because zone names and fault messages are arbitrary text.
"""

import html
import json
import re
from collections.abc import Callable
from datetime import datetime
from urllib.parse import quote

from edge.core.clock import parse_time
from edge.core.errors import SiteError
from edge.core.records import Record
from edge.site.local_time import get_time_zone
from edge.site.settings import Site

RECORD_FIELDS = (
    "site",
    "type",
    "id",
    "event",
    "severity",
    "label",
    "zone",
    "sensor",
    "channel",
    "position_m",
    "latitude",
    "longitude",
    "speed_m_s",
    "direction",
    "score",
    "time",
)
FIELD_NAMES = (*RECORD_FIELDS, "zone_number", "local_time", "title", "message")
# Any other brace is literal text, so a JSON template needs no escaping.
_FIELD_PATTERN = re.compile(r"\{(\w+)\}")

Escape = Callable[[str], str]


def build_fields(record: Record, site: Site, unacknowledged_s: float = 0) -> dict[str, str]:
    """Return the text of each of `FIELD_NAMES`, which is empty if `record` has no such value.

    A fault's kind is its `label`. If `unacknowledged_s` is not 0, the title states that time.
    """
    record = {"label": record.get("kind")} | record
    fields = {name: "" if record.get(name) is None else str(record[name]) for name in RECORD_FIELDS}
    zone_numbers = (
        index for index, zone in enumerate(site.zones) if zone.name == record.get("zone")
    )
    fields["zone_number"] = str(next(zone_numbers, ""))
    local_time = datetime.fromtimestamp(parse_time(record["time"]), get_time_zone(site))
    fields["local_time"] = f"{local_time:%Y-%m-%d %H:%M:%S %Z}"

    subject = fields["label"].replace("_", " ")
    if record["type"] == "alarm":
        subject += f" at {_format_location(record)}"
        sentences = [f"{subject}, since {fields['local_time']}", f"Alarm {record['id']}"]
        if record.get("speed_m_s"):
            sentences.append(
                f"Moving at {abs(record['speed_m_s']):g} m/s, {record['direction']} distance"
            )
        if record.get("latitude") is not None:
            sentences.append(f"Coordinates {record['latitude']}, {record['longitude']}")
    else:
        subject = f"fault: {subject}"
        sentences = [f"{subject} at {fields['local_time']}: {record['message']}"]

    prefix = f"{record['severity'].upper()} {record['site']}: "
    if unacknowledged_s:
        prefix = f"Not acknowledged after {unacknowledged_s:g} s. {prefix}"
    fields["title"] = escape_line(prefix + subject)
    fields["message"] = f"{prefix}{'. '.join(sentences)}."
    if site.console and site.console.url:
        fields["message"] += f" {site.console.url}"
    return fields


def _format_location(alarm: Record) -> str:
    location = f"channel {alarm['channel']}"
    if alarm["position_m"] is not None:
        location = f"{alarm['position_m']:,.0f} m"
    return ", ".join(filter(None, [alarm.get("sensor") or location, alarm.get("zone")]))


def validate_template(template: str) -> None:
    """Raise SiteError if `template` names a field that does not exist."""
    for name in _FIELD_PATTERN.findall(template):
        if name not in FIELD_NAMES:
            raise SiteError(
                f"the template has no field {{{name}}}; expected one of {', '.join(FIELD_NAMES)}"
            )


def render_template(template: str, fields: dict[str, str], escape: Escape) -> str:
    """Replace each `{name}` in `template` with its escaped value."""
    return _FIELD_PATTERN.sub(lambda match: escape(fields[match[1]]), template)


def escape_line(text: str) -> str:
    """Replace line breaks and other control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_url(text: str) -> str:
    """Percent-encode `text` as one component of a URL or a form."""
    return quote(text, safe="")


def infer_content_type(template: str) -> str:
    """Return the media type that the start of `template` shows."""
    if re.match(r'\s*(\{\s*"|\[\s*["{])', template):
        return "application/json"
    if template.lstrip().startswith("<"):
        return "application/xml"
    is_form = re.fullmatch(r"\w+=\S*", template)
    return "application/x-www-form-urlencoded" if is_form else "text/plain"


def select_escape(content_type: str) -> Escape:
    """Return the function that escapes a value within a body of `content_type`."""
    if content_type.endswith("json"):
        return lambda text: json.dumps(text)[1:-1]
    if content_type.endswith(("xml", "html")):
        return lambda text: html.escape(escape_line(text))
    return escape_url if content_type.endswith("urlencoded") else escape_line
