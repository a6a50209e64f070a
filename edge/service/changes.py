"""Publishes a record for each suppression, reload and model change.

These events change how a site is monitored, so the journal stores them as an audit trail.
"""

from collections.abc import Iterable

from edge.alarms.arming import ArmingState
from edge.alarms.permits import SITE_FILE_SOURCE, Permit, list_site_permits
from edge.core.clock import Clocks, format_utc_time
from edge.core.records import Record, build_suppression_record
from edge.service.reporter import Reporter
from edge.site.loading import LoadedSite
from edge.site.local_time import to_unix_s
from edge.site.settings import RELOADABLE_KEYS, Site
from edge.storage.command_queue import Command, CommandQueue
from edge.storage.database import MODELS_KEY, SITE_PERMITS_KEY, SITE_SUPPRESSIONS_KEY
from edge.storage.journal import Journal

# A site-file suppression as the journal stores it: (zone, UTC end time in ISO 8601, reason).
_SuppressionEntry = tuple[str, str, str]


def report_site_changes(
    reporter: Reporter,
    journal: Journal,
    clocks: Clocks,
    site: LoadedSite,
    previous_site: LoadedSite | None,
) -> None:
    """Publish the changes that `site` introduces, and store its models and suppressions.

    Models and suppressions are compared with the values in the journal's settings, so a change
    made while the daemon was stopped is also reported. `previous_site` is the site that was in
    effect before a reload, or None at start-up.
    """
    records: list[Record] = []

    model_ids = site.model_ids
    stored_model_ids = journal.settings.get(MODELS_KEY)
    has_new_models = model_ids != stored_model_ids
    if previous_site:
        records.append(_build_reload_record(site, previous_site, has_new_models))
    if stored_model_ids and has_new_models:
        reason = "a reload" if previous_site else "a restart"
        records.append(
            {"type": "model", "model_ids": model_ids, "was": stored_model_ids, "reason": reason}
        )

    suppressions = _list_suppressions(site.settings)
    stored_suppressions = journal.settings.get(SITE_SUPPRESSIONS_KEY, [])
    current_time = format_utc_time(clocks.get_wall_time_s())
    records += _build_suppression_changes(suppressions, stored_suppressions, current_time)
    permits = list_site_permits(site.settings)
    stored_permits = journal.settings.get(SITE_PERMITS_KEY, [])
    records += _build_permit_changes(permits, stored_permits, clocks.get_wall_time_s())

    reporter.publish_records(records)
    if permits != stored_permits:
        journal.set_setting(SITE_PERMITS_KEY, permits)
    if has_new_models:
        journal.set_setting(MODELS_KEY, model_ids)
    if suppressions != stored_suppressions:
        journal.set_setting(SITE_SUPPRESSIONS_KEY, suppressions)


def _build_reload_record(
    site: LoadedSite, previous_site: LoadedSite, has_new_models: bool
) -> Record:
    changed_keys = [
        key
        for key in RELOADABLE_KEYS
        if getattr(site.settings, key) != getattr(previous_site.settings, key)
    ]
    # A bundle can be replaced on disk without any change to the `models` key.
    if has_new_models and "models" not in changed_keys:
        changed_keys.append("models")

    reason = f"changed: {', '.join(changed_keys)}" if changed_keys else "no setting had changed"
    return {
        "type": "reloaded",
        "model": site.model_names,
        "zones": len(site.settings.zones),
        "warnings": site.warnings,
        "reason": reason,
    }


def _list_suppressions(settings: Site) -> list[_SuppressionEntry]:
    return [
        (entry.zone, format_utc_time(to_unix_s(entry.until, settings)), entry.reason)
        for entry in settings.suppressions
        if entry.zone is not None and not entry.is_permit
    ]


def _build_suppression_changes(
    suppressions: list[_SuppressionEntry],
    stored_suppressions: list[_SuppressionEntry],
    current_time: str,
) -> list[Record]:
    """Return a record for each unexpired suppression added to or removed from the site file."""
    records = []
    for entry in dict.fromkeys([*stored_suppressions, *suppressions]):
        zone, end_time, reason = entry
        is_unexpired = end_time > current_time
        if is_unexpired and entry not in suppressions:
            records.append(
                build_suppression_record("lifted", zone, "taken out of the file", SITE_FILE_SOURCE)
            )
        elif is_unexpired and entry not in stored_suppressions:
            records.append(
                build_suppression_record("start", zone, reason, SITE_FILE_SOURCE, until=end_time)
            )
    return records


def _build_permit_changes(
    permits: list[Permit], stored_permits: list[Permit], now_s: float
) -> list[Record]:
    """Return a record for each unexpired permit removed from or added to the site file."""
    unchanged_permits = set(permits) & set(stored_permits)
    return [
        permit.to_record(state)
        for state, candidates in (("lifted", stored_permits), ("start", permits))
        for permit in candidates
        if permit.until_s > now_s and permit not in unchanged_permits
    ]


class SuppressionReporter:
    """Publishes operators' suppression changes, and the expiry of any suppression.

    An operator's command queues its record as a durable command, so no record is lost while the
    daemon is stopped.
    """

    def __init__(self, reporter: Reporter, commands: CommandQueue, clocks: Clocks) -> None:
        self._reporter = reporter
        self._commands = commands
        self._clocks = clocks
        self._end_uptime_s_by_zone: dict[str, float] = {}
        self._active_permits: tuple[Permit, ...] = ()

    def publish_changes(self, change_commands: Iterable[Command], arming: ArmingState) -> None:
        """Publish the queued records, and an `ended` record for each expired suppression.

        Args:
            change_commands: The pending commands whose arguments are the queued records.
            arming: The zones that are disarmed now, and the permits that are in effect.
        """
        uptime_s = self._clocks.get_uptime_s()

        for command in change_commands:
            self._reporter.publish_records([command.arguments])
            self._commands.complete_command(command)

        end_uptime_s_by_zone = {
            zone: uptime_s + disarm_status.remaining_s
            for zone, disarm_status in arming.disarmed_zones.items()
            if disarm_status.remaining_s is not None
        }
        # `remaining_s` is rounded, so a suppression that ends up to 1 s early counts as expired.
        expiry_records = [
            build_suppression_record("ended", zone, "its time ran out", source=None)
            for zone, end_uptime_s in self._end_uptime_s_by_zone.items()
            if zone not in end_uptime_s_by_zone and uptime_s > end_uptime_s - 1
        ]
        now_s = self._clocks.get_wall_time_s()
        expiry_records += [
            permit.to_record("ended") | {"source": None, "operator": None}
            for permit in self._active_permits
            if now_s > permit.until_s - 1 and permit not in arming.permits
        ]
        self._reporter.publish_records(expiry_records)
        self._active_permits = arming.permits
        self._end_uptime_s_by_zone = end_uptime_s_by_zone
