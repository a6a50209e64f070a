"""Opens the daemon's stores, and gives each component the ones that it uses.

The components need no socket, thread or real clock, so the fault scenarios run them directly.
"""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from edge.core.clock import Clocks
from edge.core.faults import PERSISTENT_FAULT_KINDS
from edge.service.feed_runner import FeedRunner
from edge.service.reporter import Reporter
from edge.service.site_health import SiteHealth
from edge.service.stream_processor import StreamServices
from edge.service.supervisor import Supervisor
from edge.service.tap import SampleTap
from edge.site.loading import LoadedSite
from edge.storage.baseline_store import BaselineStore
from edge.storage.clip_store import ClipStore
from edge.storage.fingerprint_store import FingerprintStore
from edge.storage.floor_store import FloorStore
from edge.storage.history_store import HistoryStore
from edge.storage.journal import Journal


class DaemonCore(ExitStack):
    """The daemon without its feed and outputs, as a context manager that closes the stores.

    Args:
        site: The initial site.
        state_directory: The directory of the journal and the other stores.
        output_names: The outputs for which the journal tracks delivery.
        clocks: The time source.
        is_gate_enabled: If False, every window is sent to the network.
    """

    def __init__(
        self,
        site: LoadedSite,
        state_directory: Path,
        output_names: Iterable[str],
        clocks: Clocks,
        is_gate_enabled: bool = True,
    ) -> None:
        super().__init__()
        settings = site.settings
        journal = Journal(
            state_directory, output_names, clocks.get_wall_time_s(), PERSISTENT_FAULT_KINDS
        )
        self.journal = self.enter_context(closing(journal))
        clip_store = ClipStore(state_directory, 1e6 * settings.evidence.quota_mb)
        self.callback(clip_store.close)
        floor_store = FloorStore(state_directory, journal.persisted_faults.get("floor_lost"))
        self.callback(floor_store.close)
        history_store = HistoryStore(state_directory, 1e6 * settings.history.quota_mb)
        self.callback(history_store.close)
        self._baseline_store = BaselineStore(journal)
        self._fingerprint_store = FingerprintStore(state_directory)
        self.callback(self.save_health_state)
        self._tap = SampleTap(state_directory)

        self.reporter = Reporter(settings.name, journal, clocks)
        health = SiteHealth(
            site, self.reporter, journal, self._baseline_store, self._fingerprint_store, clocks
        )
        self.services = StreamServices(
            reporter=self.reporter,
            health=health,
            clocks=clocks,
            clip_store=clip_store,
            floor_store=floor_store,
            history_store=history_store,
            tap=self._tap,
            is_gate_enabled=is_gate_enabled,
        )
        self.feed_runner = FeedRunner(site, self.services, journal)
        self.supervisor = Supervisor(
            feed_runner=self.feed_runner,
            reporter=self.reporter,
            journal=journal,
            health=health,
            clocks=clocks,
            stores_by_fault_kind={
                "evidence_lost": clip_store,
                "history_lost": history_store,
                "floor_lost": floor_store,
                "baseline_lost": self._baseline_store,
            },
        )

    def open_tap_if_requested(self) -> None:
        """Start copying the samples if `edge-daemon record` has asked for them."""
        self._tap.open_if_requested()

    def save_health_state(self) -> None:
        """Write the baseline and the fingerprints, if they have changed."""
        self._fingerprint_store.flush()
        self._baseline_store.flush()
