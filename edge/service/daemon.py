"""Runs a site's models on a live feed, journals the alarms, and serves the outputs.

The daemon uses three threads, so that nothing but the feed can delay detection. The detection
thread waits only for the feed. The caller's thread supervises it. The maintenance thread runs the
tasks that may be slow: reloading the site, opening outputs and accessing the disk.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

from edge.core.board import read_board_state
from edge.core.clock import Clocks
from edge.core.errors import DasedgeError, SiteError
from edge.core.fault_timer import FaultTimer
from edge.core.files import DISK_RESERVE_BYTES, get_free_bytes
from edge.core.heap import release_freed_memory
from edge.core.records import Record
from edge.feeds.requirements import build_site_requirements
from edge.outputs.interface import Output, OutputContext, SiteView
from edge.outputs.lgpio_import import preload_lgpio
from edge.outputs.other_sites import OtherSite, build_offline_condition
from edge.service import systemd
from edge.service.changes import report_site_changes
from edge.service.core import DaemonCore
from edge.service.feed_opening import open_intake
from edge.service.outputs import OutputSet, list_cursor_names
from edge.site.loading import LoadedSite, load_site
from edge.site.settings import RELOADABLE_KEYS, Site
from edge.storage.database import LABELS_KEY, TIME_ZONE_KEY, ZONES_KEY
from edge.storage.state_directory import StateLock

# The longest interval between status updates, and the maintenance thread's polling interval.
TICK_INTERVAL_S = 0.25
# The interval between disk checks, and between attempts to open an output that failed to start.
MAINTENANCE_INTERVAL_S = 1.0
MAINTENANCE_FAULT_HOLD_S = 600.0
# During shutdown, the daemon waits this long for a thread that makes no progress.
STOP_TIMEOUT_S = 10.0

ItemT = TypeVar("ItemT")


class Daemon:
    """The live service for one site.

    The constructor opens the feed, the journal and the outputs. `run` closes them when it ends.

    Args:
        site: The site's settings.
        state_directory: The directory of the journal and the other stores. The daemon locks it.
        is_gate_enabled: If False, every window is sent to the network.
        clocks: The time source, which defaults to the system's clocks.

    Attributes:
        feed_url: The URL of the opened feed, with its actual port.
    """

    def __init__(
        self,
        site: Site,
        state_directory: Path,
        is_gate_enabled: bool = True,
        clocks: Clocks | None = None,
    ) -> None:
        self._pending_site_reader: Callable[[], Site] | None = None
        # The detection thread applies each queued site, and reports the outcome in its future.
        self._pending_sites: deque[tuple[LoadedSite, Future[None]]] = deque()
        self._is_stopping = False
        self._last_progress_at_s = time.monotonic()
        self._shutdown_event = threading.Event()

        with ExitStack() as resources:
            self._state_lock = resources.enter_context(closing(StateLock(state_directory)))
            # Fork the intake process first, while this process is small and has no other threads.
            intake = open_intake(site, state_directory=state_directory)
            self._intake = resources.enter_context(closing(intake))
            self.feed_url = self._intake.url
            if site.relay:
                preload_lgpio()
            loaded_site = load_site(site)

            output_names = list_cursor_names(site)
            self._clocks = clocks or Clocks()
            core = DaemonCore(
                loaded_site, state_directory, output_names, self._clocks, is_gate_enabled
            )
            self._core = resources.enter_context(core)
            self._journal = core.journal
            self._reporter = core.reporter
            self._feed_runner = core.feed_runner
            supervisor = core.supervisor
            self._supervisor = supervisor
            self._record_site(previous_site=None)

            self._other_sites: list[OtherSite] = []
            context = OutputContext(
                site_name=site.name,
                journal=self._journal,
                get_status=lambda: supervisor.status,
                get_site_view=self._get_site_view,
                list_other_sites=lambda: self._other_sites,
            )
            self._outputs = resources.enter_context(closing(OutputSet(site, context)))
            self._resources = resources.pop_all()
        release_freed_memory()

    @property
    def site(self) -> LoadedSite:
        """The site that is currently in effect."""
        return self._feed_runner.site

    def stop(self) -> None:
        """Make `run` process the samples already received, and then end.

        This method is safe to call from a signal handler.
        """
        self._is_stopping = True
        self._intake.stop()

    def request_reload(self, read_site: Callable[[], Site]) -> None:
        """Schedule a reload of the site that `read_site` returns.

        The maintenance thread calls `read_site`, and the new site takes effect between two blocks.
        This method is safe to call from a signal handler.
        """
        self._pending_site_reader = read_site

    def run(self, terminal: Output | None = None) -> Iterator[Record]:
        """Run the daemon until `stop` is called.

        The caller must not block between records, because its thread also updates the status.

        Args:
            terminal: The output on which the caller prints the records, if printing can fail. Its
                error message is included in the `output_failing` fault.

        Yields:
            The `ready` record, each record that the journal releases, and the `summary` record.

        Raises:
            DasedgeError: A stop was requested, and detection has made no progress for
                `STOP_TIMEOUT_S`.
        """
        journal = self._journal
        with self._resources:
            systemd.notify_systemd("READY=1")
            self._update_status(terminal)
            detection = _start_thread(self._run_detection)
            maintenance = _start_thread(self._run_maintenance)
            try:
                yield self._build_ready_record()
                while not (detection.done() or maintenance.done()):
                    revision = journal.revision
                    self._update_status(terminal)
                    yield from _drain_queue(journal.terminal_queue)
                    self._check_stop_timeout()
                    timeout_s = TICK_INTERVAL_S / 10 if self._is_stopping else TICK_INTERVAL_S
                    journal.wait_for_change(revision, timeout_s)
            finally:
                systemd.notify_systemd("STOPPING=1")
                self.stop()
                self._shutdown_event.set()
                wait([detection, maintenance], STOP_TIMEOUT_S)

            self._update_status(terminal, is_last=True)
            journal.flush()
            yield from _drain_queue(journal.terminal_queue)
            # Re-raise any exception that ended a thread.
            for future in (detection, maintenance):
                if future.done():
                    future.result()
        yield self._reporter.summary.to_record()

    def _check_stop_timeout(self) -> None:
        if self._is_stopping and time.monotonic() - self._last_progress_at_s > STOP_TIMEOUT_S:
            raise DasedgeError(
                f"detection has stalled for over {STOP_TIMEOUT_S:g} s, "
                "so the daemon stopped without processing the remaining samples"
            )

    def _update_status(self, terminal: Output | None, is_last: bool = False) -> None:
        output_errors = self._outputs.error_messages
        terminal_error = terminal.error_message if terminal else None
        if terminal_error:
            output_errors["standard output"] = terminal_error
        self._other_sites = self._outputs.other_sites
        self._reporter.set_faults(site_offline=build_offline_condition(self._other_sites))
        self._supervisor.update_status(output_errors, is_last)

    def _run_detection(self) -> None:
        """Process the feed until it ends, and apply any pending site between two blocks."""
        for _ in self._feed_runner.run(self._intake):
            self._last_progress_at_s = time.monotonic()
            for site, reload_future in _drain_queue(self._pending_sites):
                try:
                    requirements = build_site_requirements(site.settings, site.manifests)
                    self._feed_runner.apply_site(site)
                except DasedgeError as error:
                    reload_future.set_exception(error)
                else:
                    self._intake.set_requirements(requirements)
                    reload_future.set_result(None)

    def _run_maintenance(self) -> None:
        due_at_s = 0.0
        failure_timer = FaultTimer()
        while not self._shutdown_event.wait(TICK_INTERVAL_S):
            tasks = [self._reload_if_requested, self._core.open_tap_if_requested]
            if time.monotonic() >= due_at_s:
                due_at_s = time.monotonic() + MAINTENANCE_INTERVAL_S
                tasks += [self._outputs.open_missing_outputs, self._check_disk, self._check_board]
            for task in tasks:
                try:
                    task()
                except Exception as error:  # Detection and the other tasks must continue.
                    message = f"{task.__name__.strip('_')} failed with {error!r}"
                    failure_timer.report_fault(message, time.monotonic(), MAINTENANCE_FAULT_HOLD_S)
            self._reporter.set_faults(
                maintenance_failing=failure_timer.get_message(time.monotonic())
            )

    def _reload_if_requested(self) -> None:
        if read_site := self._pending_site_reader:
            self._pending_site_reader = None
            self._reload_site(read_site)

    def _check_board(self) -> None:
        self._supervisor.board_state = read_board_state()

    def _check_disk(self) -> None:
        """Refresh the state lock, write any unsaved baseline, and update the `disk_full` fault."""
        state_directory = self._journal.state_directory
        self._state_lock.refresh_lock()
        self._core.save_health_state()
        with suppress(OSError):
            is_full = get_free_bytes(state_directory) < DISK_RESERVE_BYTES
            message = f"less than {DISK_RESERVE_BYTES >> 20} MB is free for {state_directory}"
            self._reporter.set_faults(disk_full=message if is_full else None)

    def _reload_site(self, read_site: Callable[[], Site]) -> None:
        """Load and apply the new site. If that fails, open `bad_site_file` and change nothing."""
        previous_site = self.site
        try:
            settings = read_site()
            self._validate_reloadable(settings)
            changed_outputs = self._outputs.find_outputs_with_changed_secrets()
            loaded_site = load_site(settings)

            reload_future = Future[None]()
            self._pending_sites.append((loaded_site, reload_future))
            while not wait([reload_future], TICK_INTERVAL_S).done:
                if self._shutdown_event.is_set():
                    return
            reload_future.result()
        except DasedgeError as error:
            message = f"the previous settings remain in effect: {error}"
            self._reporter.set_faults(bad_site_file=message)
            return

        self._outputs.reopen_outputs(changed_outputs)
        self._reporter.set_faults(bad_site_file=None)
        self._record_site(previous_site)

    def _validate_reloadable(self, settings: Site) -> None:
        """Raise `SiteError` if `settings` changes a key that is not in `RELOADABLE_KEYS`."""
        for key in settings.__struct_fields__:
            if key in RELOADABLE_KEYS:
                continue
            if getattr(settings, key) != getattr(self.site.settings, key):
                raise SiteError(f"a change to {key} needs a restart")

    def _record_site(self, previous_site: LoadedSite | None) -> None:
        """Store the site's zones, labels and time zone in the journal, and report its changes."""
        values = {
            ZONES_KEY: list(self.site.zone_names),
            LABELS_KEY: list(self.site.labels),
            TIME_ZONE_KEY: self.site.settings.time_zone,
        }
        for key, value in values.items():
            if self._journal.settings.get(key) != value:
                self._journal.set_setting(key, value)
        # `edge-daemon suppress` may read them as soon as the site is announced.
        self._journal.flush()

        report_site_changes(self._reporter, self._journal, self._clocks, self.site, previous_site)
        summary = self._reporter.summary
        summary.model = self.site.model_names
        summary.is_simulated_model = self.site.is_simulated

    def _build_ready_record(self) -> Record:
        return {
            "type": "ready",
            "feed": self.feed_url,
            "model": self.site.model_names,
            "model_ids": self.site.model_ids,
            "simulated_model": self.site.is_simulated,
            "state": str(self._journal.state_directory),
            "warnings": self.site.warnings,
            **self._outputs.addresses,
        }

    def _get_site_view(self) -> SiteView:
        processor = self._feed_runner.stream_processor
        return SiteView(self.site, self.feed_url, processor.view if processor else None)


def _start_thread(target: Callable[[], None]) -> Future[None]:
    """Run `target` in a daemon thread, and return a future for its outcome.

    An executor is not used, because a stalled executor thread prevents the process from exiting.
    """
    future = Future[None]()

    def run_target() -> None:
        try:
            target()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_target, name=f"dasedge{target.__name__}", daemon=True).start()
    return future


def _drain_queue(queue: deque[ItemT]) -> Iterator[ItemT]:
    while queue:
        yield queue.popleft()
