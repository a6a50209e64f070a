"""Collects what support needs to diagnose a site into one zip archive.

It contains no secret, samples, console session or operator's note. Settings are copied from the
parsed site and not from its file, whose comments could contain anything.
"""

import platform
import sys
import zipfile
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path

import msgspec

from edge.core.board import read_board_state
from edge.core.clock import Clocks, format_utc_time
from edge.core.errors import DasedgeError
from edge.core.files import get_free_bytes, open_atomic
from edge.core.records import Record
from edge.core.version import VERSION
from edge.site.settings import Site
from edge.storage.journal_client import JournalClient, JournalQuery
from edge.storage.state_directory import is_state_locked

REDACTED = "(redacted)"
# The values of these keys are, or can contain, credentials or personal data.
PRIVATE_KEYS = {"url", "template", "username", "password", "token", "client_id", "name"}
PRIVATE_TABLES = ("mqtt", "webhook", "notifications", "console")
OPERATOR_KEYS = ("note", "acknowledged_by", "judged_by", "operator")
MAX_RECORDS = 2000


def write_diagnostics(site: Site, state_directory: Path, output_path: Path) -> None:
    """Write the archive. A part that cannot be read contains its error instead."""
    journal = JournalClient(state_directory)
    collectors: dict[str, Callable[[], object]] = {
        "system": _describe_system,
        "site": lambda: _redact_site(site),
        "state": lambda: _describe_state(state_directory),
        "faults": lambda: journal.read_faults()[-MAX_RECORDS:],
        "alarms": lambda: _remove_operator_text(
            list(journal.iter_alarms(JournalQuery(limit=MAX_RECORDS)))
        ),
        "changes": lambda: _remove_operator_text(
            journal.read_changes(JournalQuery())[-MAX_RECORDS:]
        ),
        "monitored-time": lambda: journal.read_daily_monitored_time(JournalQuery())[-MAX_RECORDS:],
    }
    with (
        open_atomic(output_path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, collect in collectors.items():
            try:
                content = msgspec.json.encode(collect())
            except (DasedgeError, OSError, ValueError, msgspec.DecodeError) as error:
                content = msgspec.json.encode({"error": ascii(str(error))})
            archive.writestr(f"{name}.json", msgspec.json.format(content))


def _describe_system() -> Record:
    clocks = Clocks()
    return {
        "version": VERSION,
        "time": format_utc_time(clocks.get_wall_time_s()),
        "uptime_s": round(clocks.get_uptime_s()),
        "platform": platform.platform(),
        "python": sys.version,
        **read_board_state()._asdict(),
        "load_average": Path("/proc/loadavg").read_text().strip(),
        "memory": Path("/proc/meminfo").read_text().splitlines()[:3],
        "packages": sorted(f"{package.name}=={package.version}" for package in distributions()),
    }


def _describe_state(state_directory: Path) -> Record:
    sizes_bytes = {
        path.name: sum(item.stat().st_size for item in (path, *path.glob("*")) if item.is_file())
        for path in sorted(state_directory.iterdir())
    }
    return {
        "is_daemon_running": is_state_locked(state_directory),
        "free_bytes": get_free_bytes(state_directory),
        "sizes_bytes": sizes_bytes,
    }


def _redact_site(site: Site) -> Record:
    settings = msgspec.to_builtins(site)
    return settings | {table: _redact_values(settings[table]) for table in PRIVATE_TABLES}


def _redact_values(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: REDACTED if item and key in PRIVATE_KEYS else _redact_values(item)
            for key, item in value.items()
        }
    return [_redact_values(item) for item in value] if isinstance(value, list | tuple) else value


def _remove_operator_text(records: list[Record]) -> list[Record]:
    return [
        {key: value for key, value in record.items() if key not in OPERATOR_KEYS}
        for record in records
    ]
