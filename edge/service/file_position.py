"""Tracks the position of a directory feed, whose samples are analysed some time after they occur.

The position is stored in the journal after the alarms that precede it, so that a restart neither
skips samples nor repeats more than a second of work.
"""

from edge.alarms.arming import ArmingState, find_delayed_disarmed_zones
from edge.alarms.permits import list_site_permits
from edge.core.stream import FileCursor
from edge.site.local_time import find_active_schedules
from edge.site.settings import Site
from edge.storage.database import FILE_CURSOR_KEY
from edge.storage.journal import Journal
from edge.storage.journal_client import extract_permits, extract_suppressions

SAVE_INTERVAL_S = 1.0


class FilePosition:
    """The latest cursor of the feed, which `journal` stores. Only the detection thread uses it.

    Attributes:
        cursor: The position after the samples that have been analysed. It is None for other feeds.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.cursor: FileCursor | None = None
        self._save_due_at_s = 0.0

    @property
    def allowance_s(self) -> float:
        """The time for which a healthy feed delivers no samples."""
        return self.cursor.allowance_s if self.cursor else 0.0

    def save_cursor(self, now_s: float) -> None:
        """Store the cursor if it has changed and a save is due. Infinity always makes one due."""
        if self.cursor is None or now_s < self._save_due_at_s:
            return
        if self.cursor != self._journal.settings.get(FILE_CURSOR_KEY):
            self._journal.set_setting(FILE_CURSOR_KEY, self.cursor)
            self._save_due_at_s = now_s + SAVE_INTERVAL_S

    def select_arming(self, site: Site, current: ArmingState) -> ArmingState:
        """Return the arming state for the next samples, given the one that applies now."""
        if self.cursor is None:
            return current
        settings = self._journal.settings
        is_clock_trusted = current.active_schedules is not None
        time_s = self.cursor.next_time_ns / 1e9
        disarmed_zones = find_delayed_disarmed_zones(
            site,
            current.disarmed_zones,
            suppressions=extract_suppressions(settings),
            sample_time_s=time_s if is_clock_trusted else None,
            completed_s=self.cursor.completed_s,
        )
        permits = current.permits
        active_schedules = None
        if is_clock_trusted:
            permits = (*list_site_permits(site), *extract_permits(settings))
            active_schedules = find_active_schedules(site, time_s)
        active_permits = tuple(permit for permit in permits if permit.includes_time(time_s))
        return ArmingState(disarmed_zones, active_permits, active_schedules)
