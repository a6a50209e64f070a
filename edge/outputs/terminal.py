"""Formats records for the terminal, as human-readable text or as JSON lines.

All commands print their records through this module, so that their output is consistent. Text that
comes from users' files is escaped, so that it cannot send control characters to the terminal.
"""

import json
from typing import TextIO

import click

from edge.core.records import Record
from edge.core.text import escape_unprintable

_HEADING_AND_COLOUR_BY_STATE = {
    "start": ("ALARM", "red"),
    "update": ("ongoing", "yellow"),
    "end": ("ended", None),
}
_COLOUR_BY_SEVERITY = {"info": None, "warning": "yellow", "critical": "red"}
_LISTENER_TITLES = {"console": "Console", "prometheus": "Metrics", "modbus": "Modbus TCP"}
# These summary fields are printed only if they are not zero.
_OPTIONAL_COUNT_DESCRIPTIONS = {
    "samples_shed": "shed",
    "frames_bad": "bad frame(s)",
    "frames_late": "late or repeated frame(s)",
    "kernel_drops": "datagram(s) dropped by the kernel",
    "restarts": "sender restart(s)",
}


def print_record(
    record: Record, as_json: bool, stdout: TextIO | None = None, stderr: TextIO | None = None
) -> None:
    """Print a record to standard output, and its warnings to standard error.

    A `not_analysed` fault is printed to standard error as an error. It also appears on standard
    output only in JSON.

    Args:
        record: The record to print.
        as_json: Whether to print one JSON line instead of human-readable text.
        stdout: The stream to use instead of `sys.stdout`.
        stderr: The stream to use instead of `sys.stderr`.
    """
    is_error = record.get("kind") == "not_analysed"
    if is_error:
        click.echo(f"Error: {escape_unprintable(record['message'])}", stderr, err=True)
    for warning in record.get("warnings", ()):
        click.echo(format_warning(warning), stderr, err=True)
    if as_json:
        click.echo(json.dumps(record), stdout)
    elif not is_error:
        click.echo(format_record(record), stdout)


def format_record(record: Record) -> str:
    """Format `record` as text with ANSI colours. Only a `ready` record has several lines."""
    match record:
        case {"type": "ready", "feed": feed_url, "model_ids": model_ids, "state": state_directory}:
            lines = [
                f"Monitoring {feed_url} with model {', '.join(model_ids)}",
                f"Journal: {state_directory}",
            ]
            lines += [
                f"{title}: {record[key]}"
                for key, title in _LISTENER_TITLES.items()
                if key in record
            ]
            return "\n".join(map(escape_unprintable, lines))
        case {"type": "alarm"}:
            return _format_alarm(record)
        case {"type": "fault", "kind": kind, "state": "clear"}:
            return f"clear {kind}"
        case {"type": "fault", "kind": kind, "message": message}:
            is_critical = record.get("severity") == "critical"
            heading = click.style("FAULT", fg="red" if is_critical else "yellow", bold=True)
            return f"{heading} {kind}: {escape_unprintable(message)}"
        case {"type": "reloaded", "zones": zone_count, "model": model_names, "reason": reason}:
            return escape_unprintable(
                f"Reloaded the site, with {zone_count:,} zone(s) and model {model_names}: {reason}"
            )
        case {"type": "annotation"}:
            return escape_unprintable(format_annotation(record))
        case {"type": "commissioned", "reason": reason}:
            return escape_unprintable(f"Commissioned: {reason}")
        case {"type": "model", "model_ids": model_ids, "was": previous_ids, "reason": reason}:
            return escape_unprintable(
                f"Model changed from {', '.join(previous_ids)} to {', '.join(model_ids)} after "
                f"{reason}"
            )
        case {"type": "suppression", "permit": _}:
            return escape_unprintable(format_permit(record))
        case {"type": "suppression", "zone": zone_name, "state": state, "reason": reason}:
            if state == "start":
                text = f"Zone {zone_name} is suppressed until {record['until']}"
            else:
                text = f"Zone {zone_name} is no longer suppressed"
            if reason:
                text += f": {reason}"
            return escape_unprintable(text)
    return _format_summary(record)


def format_annotation(annotation: Record) -> str:
    """Format an `annotation` record. The result is not escaped."""
    alarm_ids = annotation["ids"]
    subject = ", ".join(annotation.get("faults") or [f"#{alarm_id}" for alarm_id in alarm_ids[:5]])
    if len(alarm_ids) > 5:
        subject += f" and {len(alarm_ids) - 5:,} more"
    operator = annotation["operator"] or "An unnamed operator"
    if annotation["action"] == "acknowledge":
        return f"{operator} acknowledged {subject}"
    values = [annotation.get(name) for name in ("verdict", "true_label", "note")]
    value_text = " ".join(filter(None, values)) or "(removed)"
    return f"{operator} set the {annotation['action']} of {subject}: {value_text}"


def format_permit(permit: Record) -> str:
    """Format the `suppression` record of a permit. The result is not escaped."""
    extent = permit["zone"] or f"{permit['from_m']:,.0f} to {permit['to_m']:,.0f} m"
    parts = [extent, " and ".join(permit["labels"] or ["all labels"])]
    if permit["from"]:
        parts.append(f"from {permit['from']}")
    parts += filter(None, [f"until {permit['until']}", permit["reason"]])
    state = "issued" if permit["state"] == "start" else permit["state"]
    return f"Permit {permit['permit']} {state}: {', '.join(parts)}"


def format_warning(message: str) -> str:
    """Escape `message`, and prefix it with a coloured "WARN"."""
    return f"{click.style('WARN', fg='yellow', bold=True)} {escape_unprintable(message)}"


def format_alarm_location(alarm: Record) -> str:
    """Format the channel, position, sensor and zone of `alarm`. The result is not escaped."""
    channel_text = f"channel {alarm['channel']}"
    if alarm["position_m"] is not None:
        channel_text += f" ({alarm['position_m']:,.0f} m)"
    return ", ".join(filter(None, [channel_text, alarm.get("sensor"), alarm.get("zone")]))


def _format_alarm(alarm: Record) -> str:
    # A record that should notify a person has the same heading as a new alarm.
    heading_state = "start" if alarm.get("notify") else alarm["state"]
    heading, colour = _HEADING_AND_COLOUR_BY_STATE[heading_state]
    if heading_state == "start":
        colour = _COLOUR_BY_SEVERITY[alarm.get("severity", "critical")]
    styled_heading = click.style(heading, fg=colour, bold=bool(colour))

    time_text = f"at {alarm['start_s']:.2f} s"
    if alarm["state"] != "start":
        time_text = f"from {alarm['start_s']:.2f} to {alarm['end_s']:.2f} s"
    parts = [f"#{alarm['id']} {alarm['label']} on {format_alarm_location(alarm)} {time_text}"]
    parts += filter(
        None, [alarm.get("severity"), alarm.get("permit") and f"permit {alarm['permit']}"]
    )
    if alarm.get("vehicle_count", 1) > 1:
        parts.append(f"{alarm['vehicle_count']:,} vehicles")
    elif alarm.get("direction"):
        parts.append(f"{alarm['speed_m_s']:+g} m/s" if alarm["speed_m_s"] else "crossing the line")
    parts += filter(None, [f"score {alarm['score']:.3f}", alarm["time"], alarm.get("file")])
    if alarm.get("journalled") is False:
        parts.append("NOT JOURNALLED")
    if alarm.get("interrupted"):
        parts.append("interrupted by a restart")
    return f"{styled_heading} {escape_unprintable(', '.join(parts))}"


def _format_summary(summary: Record) -> str:
    lost_count = summary["samples_lost"]
    window_count = summary["windows"]
    parts = [
        f"{summary['alarms']:,} alarm(s)",
        f"{summary['samples']:,} time steps of {summary['channels'] or 0:,} channel(s)",
        "loss unknown" if lost_count is None else f"{lost_count:,} lost",
    ]
    parts += [
        f"{summary[key]:,} {description}"
        for key, description in _OPTIONAL_COUNT_DESCRIPTIONS.items()
        if summary[key]
    ]
    if window_count:
        passed_fraction = summary["windows_passed_gate"] / window_count
        parts.append(f"{passed_fraction:.1%} of windows passed the gate")
    parts.append(escape_unprintable(f"by model {summary['model']}"))
    if summary["simulated_model"]:
        parts.append("trained only on simulation")
    return f"Summary: {', '.join(parts)}"
