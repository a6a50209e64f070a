"""Applies the health reports of successive streams to the site's faults, coverage and baseline.

A channel counts as monitored only if its samples are both scored and valid, so this module combines
the detectors' scored time with the channel statuses.
"""

from dataclasses import replace

import numpy as np

from edge.core.clock import Clocks
from edge.core.faults import FaultCondition
from edge.core.limits import MAX_CHANNELS
from edge.core.stream import Source
from edge.health.baseline import Baseline
from edge.health.channel_status import ChannelStatus
from edge.health.commissioning import Acceptance
from edge.health.fault_messages import build_channel_condition, describe_fault
from edge.health.geometry import Geometry
from edge.health.monitor import HealthMonitor, HealthReport
from edge.health.sampler import HealthSampler
from edge.pipeline.health_stage import HealthStage, list_bands, uses_whole_spectrum
from edge.service.coverage import Coverage
from edge.service.detector_set import DetectorSet
from edge.service.reporter import Reporter
from edge.service.sensitivity import Sensitivity, compute_zone_losses_db, list_desensitised_ranges
from edge.site.channel_map import ChannelMap
from edge.site.loading import LoadedSite, build_declared_source
from edge.storage.baseline_store import BaselineStore
from edge.storage.database import CHANNEL_COUNT_KEY
from edge.storage.fingerprint_store import FingerprintStore
from edge.storage.journal import Journal

COMMISSION_ADVICE = "run edge-daemon commission"
FINGERPRINT_SAVE_INTERVALS = 600


class SiteHealth:
    """The health of one site. Only the detection thread calls its methods.

    For each stream, call `apply_site` and `start_stream`, and then `record_step` for each step.

    Attributes:
        coverage: The deficit of every expected channel, which the supervisor evaluates.
        sensitivity: The latest sensitivity. Each change replaces the object.
        report_count: The number of health reports so far.
    """

    def __init__(
        self,
        site: LoadedSite,
        reporter: Reporter,
        journal: Journal,
        baseline_store: BaselineStore,
        fingerprint_store: FingerprintStore,
        clocks: Clocks,
    ) -> None:
        self._site = site
        self._reporter = reporter
        self._journal = journal
        self._baseline_store = baseline_store
        self._fingerprint_store = fingerprint_store
        self._stored_fingerprints = fingerprint_store.initial_arrays
        self._next_save_count = 0
        self._clocks = clocks
        self.channel_map = site.build_fallback_channel_map(
            build_declared_source(site).channel_count, site.settings.feed.spacing_m
        )
        self.coverage = Coverage(
            self.channel_map,
            clocks.get_monotonic_time_s(),
            reporter.open_faults.get("not_watching"),
        )
        stored_baseline = baseline_store.baseline
        self.sensitivity = Sensitivity(bool(stored_baseline and stored_baseline.is_commissioned))
        self.report_count = 0
        self._monitor: HealthMonitor | None = None
        self._last_baseline: Baseline | None = None
        self._last_loss_db: np.ndarray | None = None
        # The duration of the received samples that have not been reported as scored.
        self._unscored_s = 0.0

    @property
    def monitor(self) -> HealthMonitor:
        """The monitor of the current or the last stream, of which there must have been one."""
        assert self._monitor is not None
        return self._monitor

    def apply_site(
        self, site: LoadedSite, source: Source, channel_map: ChannelMap, sampler: HealthSampler
    ) -> HealthStage:
        """Use `site` and `channel_map` for the stream `source`, and return its health stage."""
        self._site = site
        self.channel_map = channel_map
        is_line = any(manifest.tracking.is_line for manifest in site.manifests)
        geometry = Geometry(source._replace(stream_id=0), is_line)
        bands = list_bands(site.manifests)
        is_broadband = uses_whole_spectrum(site.manifests)

        # The monitor outlives a sender's restart, so that restarts cannot postpone a fault.
        monitor = self._monitor
        configuration = (geometry, bands, is_broadband)
        if not monitor or configuration != (
            monitor.geometry,
            monitor.baseline.bands,
            monitor.is_broadband,
        ):
            self._last_baseline = self._baseline_store.load_baseline(geometry, bands)
            # A journal that was replaced has lost its open faults.
            was_reduced = "reduced_sensitivity" in self._reporter.open_faults
            self._monitor = HealthMonitor(
                geometry,
                self._last_baseline,
                is_broadband,
                was_sensitivity_reduced=was_reduced or bool(self._journal.loss_message),
            )

        self._last_loss_db = None
        self.sensitivity = replace(
            self.sensitivity,
            desensitised_ranges=list_desensitised_ranges(site.manifests, channel_map),
        )
        self._update_expected_channels()
        return HealthStage(sampler, self.monitor, site.manifests)

    def start_stream(self) -> None:
        """Start the stream for which `apply_site` has just been called."""
        self.monitor.probes.start_stream(self._stored_fingerprints)
        self._stored_fingerprints = {}

    def save_fingerprints(self) -> None:
        """Pass the fingerprints to their store. Call this at the end of each stream."""
        self._fingerprint_store.set_arrays(vars(self.monitor.probes))

    def record_step(
        self, received_s: float, reports: list[HealthReport], detectors: DetectorSet
    ) -> None:
        """Record the `reports` of a step in which `detectors` analysed `received_s` of samples."""
        now_s = self._clocks.get_monotonic_time_s()
        if received_s:
            self.coverage.record_sample_arrival(now_s)
        self._unscored_s += received_s
        for report in reports:
            self.report_count += 1
            self._save_baseline()
            # The fingerprints of a replay must also survive a crash.
            if self.monitor.probes.is_repeating and self.report_count >= self._next_save_count:
                self._next_save_count = self.report_count + FINGERPRINT_SAVE_INTERVALS
                self.save_fingerprints()
            self._update_faults(report)
            self._update_sensitivity(report)

            # Windows are scored across short gaps, but only received samples count as monitored.
            scored_s = np.minimum(detectors.drain_scored_time_s(), self._unscored_s)
            self._unscored_s = min(self._unscored_s - scored_s.max(), 2 * detectors.window_s)
            self.coverage.record_scored_time(
                scored_s=scored_s * report.present_fraction,
                channel_statuses=report.statuses,
                is_used=report.is_used,
                now_s=now_s,
            )
            is_valid = report.statuses == ChannelStatus.VALID
            self.coverage.record_valid_time(
                report.received_s * np.max(is_valid * report.present_fraction)
            )

    def accept_baseline(self, acceptance: Acceptance) -> None:
        """Replace the baseline and the expected channel count with those of `acceptance`."""
        self.monitor.accept_baseline(acceptance.baseline)
        self._last_baseline = acceptance.baseline
        self._baseline_store.replace_baseline(acceptance.baseline)
        self._journal.set_setting(CHANNEL_COUNT_KEY, self.monitor.geometry.source.channel_count)
        self.sensitivity = replace(self.sensitivity, is_commissioned=True)
        self._update_expected_channels()
        self._reporter.set_faults(fibre_cut=None, reduced_sensitivity=None, not_commissioned=None)

    def _save_baseline(self) -> None:
        monitor = self.monitor
        if monitor.baseline is not self._last_baseline:
            self._last_baseline = monitor.baseline
            self._baseline_store.refine_baseline(monitor.baseline, monitor.geometry)

    def _update_faults(self, report: HealthReport) -> None:
        conditions: dict[str, FaultCondition | None] = {}
        for kind, is_affected in report.affected_channels.items():
            if is_affected.any():
                message = describe_fault(kind, report, self.channel_map)
                message += _get_advice(kind, int(is_affected.argmax()), report)
                conditions[kind] = build_channel_condition(message, is_affected, self.channel_map)
            elif kind != "fibre_cut" or not self._baseline_store.error_message:
                # Without the baseline, the repair of a cut cannot be verified.
                conditions[kind] = None
        self._reporter.set_faults(**conditions)

    def _update_sensitivity(self, report: HealthReport) -> None:
        if report.loss_db is not self._last_loss_db:
            self._last_loss_db = report.loss_db
            zone_losses_db = compute_zone_losses_db(
                report.loss_db * report.is_used, self.channel_map
            )
            self.sensitivity = replace(self.sensitivity, zone_losses_db=zone_losses_db)

    def _update_expected_channels(self) -> None:
        """Update `site_mismatch`, and the channels for which the coverage expects scores."""
        source = self.monitor.geometry.source
        mismatches = [
            self.channel_map.describe_out_of_range_entries(),
            *(
                manifest.describe_channel_mismatch(source.channel_count)
                for manifest in self._site.manifests
            ),
            self._describe_uncovered_fibre(),
        ]
        messages = [message for message in mismatches if message]
        self._reporter.set_faults(
            site_mismatch=FaultCondition("; ".join(messages), frozenset(messages))
        )

        channel_map = self.channel_map
        channel_count = self._site.settings.feed.channels or self._update_max_channel_count()
        if channel_count > source.channel_count:
            channel_map = self._site.build_fallback_channel_map(channel_count, source.spacing_m)
        self.coverage.set_expected_channels(channel_map, source.channel_count)

    def _update_max_channel_count(self) -> int:
        """Return the channel count that covers the longest fibre since the last commissioning.

        The journal stores the count at the baseline's spacing.
        """
        geometry = self.monitor.geometry
        feed_count = geometry.source.channel_count
        baseline = self._baseline_store.baseline
        baseline_count = len(baseline.is_used) if baseline else 0
        stored_count = self._journal.settings.get(CHANNEL_COUNT_KEY, baseline_count)
        if baseline and baseline.spacing_m != geometry.spacing_m:
            # The last channel may be lost to rounding when the spacing changes.
            return min(
                MAX_CHANNELS, int((stored_count - 1) * baseline.spacing_m / geometry.spacing_m)
            )
        if self._journal.settings.get(CHANNEL_COUNT_KEY) != max(stored_count, feed_count):
            self._journal.set_setting(CHANNEL_COUNT_KEY, max(stored_count, feed_count))
        return stored_count

    def _describe_uncovered_fibre(self) -> str | None:
        """Describe the baseline's fibre that the stream omits before its last channel."""
        baseline = self._baseline_store.baseline
        geometry = self.monitor.geometry
        if not baseline:
            return None
        distances_m = baseline.distances_m[baseline.find_uncovered_channels(geometry)]
        distances_m = distances_m[distances_m < geometry.compute_distances_m().max()]
        if not len(distances_m):
            return None
        return (
            f"the feed no longer covers fibre between {distances_m.min():,.0f} m and "
            f"{distances_m.max():,.0f} m; if that is intended, {COMMISSION_ADVICE}"
        )


def _get_advice(kind: str, first_channel: int, report: HealthReport) -> str:
    """Return the sentence, if any, that tells an operator when to accept the fault `kind`."""
    if kind == "not_commissioned":
        return f". Check them, and then {COMMISSION_ADVICE}"
    if kind == "fibre_cut" and not report.is_known[first_channel]:
        return f". If it should end there, {COMMISSION_ADVICE}"
    # A change of gain shifts every level, which resembles a cut at channel 0 or a rise of noise.
    if kind in ("fibre_cut", "reduced_sensitivity") and report.affected_channels[kind].all():
        return f". After a change of gain, {COMMISSION_ADVICE}"
    return ""
