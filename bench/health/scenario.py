"""Run one simulated attack with injected faults through the daemon's components.

The components run in this process, on simulated clocks and with no socket, so a scenario is
deterministic and runs faster than real time.
"""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.health.fault_injection import (
    COMMISSION_KIND,
    HUNG_INTAKE_KIND,
    LONG_REPLAY_KIND,
    NOISE_LEAD_S,
    RESTART_FAULTS,
    InjectedFault,
    apply_link_faults,
    compute_long_replay_s,
    corrupt_samples,
    generate_fault,
)
from edge.core.clock import Clocks, parse_time
from edge.core.records import Record
from edge.core.stream import Source
from edge.feeds.frames import DecodeResult, Frame
from edge.feeds.intake import IntakeItem
from edge.feeds.reader import FeedReader
from edge.feeds.requirements import build_feed_requirements
from edge.service.core import DaemonCore
from edge.simulate import tunnel
from edge.simulate.line import LOCATION_TOLERANCE_M, Line
from edge.simulate.scene import Event, Scene
from edge.site.feed_url import resolve_feed_url
from edge.site.loading import LoadedSite, load_site
from edge.site.site_file import read_site
from edge.storage.command_queue import COMMISSION_COMMAND, insert_command
from edge.storage.transactions import open_transaction

DURATION_S = 100
ATTACK_DURATION_S = 40
ATTACK_LEVEL_DB = 25
PACKET_S = 0.2
"""The duration of the samples in one packet, which is also the step of the simulated clocks."""
MAX_INJECTED_FAULTS = 4
LINE_CHANNEL_COUNT = 48
LINE_SPACING_M = 5
LINE_RATE_HZ = 500
SENSOR_COUNT = 4
BLOW_INTERVAL_S = 3
MAX_ALARM_DELAY_S = 5
"""An alarm counts as a detection if it is raised at most this long after the attack ends."""
EPOCH_S = 1.8e9
"""The Unix time at which every scenario starts."""
COMMISSIONED_PROBABILITY = 0.5
INITIAL_COMMISSION = InjectedFault(
    COMMISSION_KIND, start_s=0.5, stop_s=0.5, channels=slice(0), severity=0
)
EXTRA_FAULT_PROBABILITY = 0.25
"""The probability of an additional cut, and separately that of an additional `commission`."""
RUNNING_ENGINE_PROBABILITY = 0.05
REPORTING_FAULT_KINDS = (
    "not_watching",
    "reduced_sensitivity",
    "not_commissioned",
    "site_mismatch",
    "baseline_lost",
)
"""The faults that tell an operator that threats can be missed on the channels that they name."""


class SimulatedClocks(Clocks):
    """Clocks that advance only when `now_s`, the time since the scenario's start, is assigned."""

    now_s = 0.0

    def get_wall_time_s(self) -> float:
        """Return `now_s` as a Unix time."""
        return EPOCH_S + self.now_s

    def get_monotonic_time_s(self) -> float:
        """Return `now_s` as the time since a boot 1,000 s before the scenario."""
        return 1000 + self.now_s

    get_uptime_s = get_monotonic_time_s

    def is_synchronised(self) -> bool:
        """Return True, whatever the state of the system clock."""
        return True


@dataclass
class ScenarioOutcome:
    """What the daemon reported during one scenario."""

    records: list[Record] = field(default_factory=list)
    """The records that the daemon would print, in order."""
    open_fault_history: list[tuple[float, dict[str, str]]] = field(default_factory=list)
    """For each status update, the stream time in seconds and the open faults' messages by kind."""


class Scenario(NamedTuple):
    """A simulated stream that contains one attack, with the faults to inject into it."""

    site: LoadedSite
    scene: Scene
    attack: Event
    injected_faults: list[InjectedFault]
    seed: int
    """The seed for the faults' random effects, such as noise and packet loss."""

    def run(self, state_directory: Path) -> ScenarioOutcome:
        """Process the whole stream, with the daemon's files in the new `state_directory`."""
        rng = np.random.default_rng(self.seed)
        rate_hz = self.scene.rate_hz
        samples = self.scene.samples()
        # A cut comes first, because its noise level is relative to that of the intact fibre.
        for fault in sorted(self.injected_faults, key=lambda fault: fault.kind != "cut"):
            corrupt_samples(samples, rate_hz, fault, rng)

        # The daemon runs until each restart fault, and then once more until the end of the stream.
        daemon_stops = sorted(
            (fault.start_s, fault.kind)
            for fault in self.injected_faults
            if fault.kind in RESTART_FAULTS
        )
        daemon_stops.append((len(samples) / rate_hz, ""))

        outcome = ScenarioOutcome()
        clocks = SimulatedClocks()
        commission_times_s = sorted(
            fault.start_s for fault in self.injected_faults if fault.kind == COMMISSION_KIND
        )
        for stop_s, fault_kind in daemon_stops:
            with DaemonCore(self.site, state_directory, (), clocks) as core:
                feed_runner = core.feed_runner
                supervisor = core.supervisor
                updated_at_s = None
                for _ in feed_runner.run(self._iter_intake_items(samples, clocks, stop_s, rng)):
                    # A packet produces several items, but needs only one status update.
                    if clocks.now_s == updated_at_s:
                        continue
                    updated_at_s = clocks.now_s
                    supervisor.update_status({})
                    while commission_times_s and clocks.now_s >= commission_times_s[0]:
                        del commission_times_s[0]
                        _submit_commission(core)
                    _record_daemon_state(outcome, clocks.now_s, core)
                core.journal.flush()
                _record_daemon_state(outcome, clocks.now_s, core)

            corrupted_files_glob = RESTART_FAULTS.get(fault_kind)
            if corrupted_files_glob:
                for path in state_directory.glob(corrupted_files_glob):
                    path.write_bytes(rng.bytes(path.stat().st_size))
        return outcome

    def classify_outcome(self, outcome: ScenarioOutcome) -> str:
        """Return how the daemon reported the attack, as the first of these values that applies.

        Returns:
            "alarm" if it raised an alarm; one of `REPORTING_FAULT_KINDS` if a fault of that kind
            covered the attack's channel at some time during the attack; "commissioned" if the
            command told the operator that the channel was unused, loud or weak; otherwise "silent".
        """
        if self._is_attack_detected(outcome):
            return "alarm"

        attack = self.attack
        history_during_attack = [
            open_faults
            for time_s, open_faults in outcome.open_fault_history
            if attack.start_s <= time_s <= attack.end_s
        ]
        for kind in REPORTING_FAULT_KINDS:
            messages = {open_faults.get(kind, "") for open_faults in history_during_attack}
            if any(contains_channel(message, attack.channel) for message in messages):
                return kind

        for record in outcome.records:
            if record["type"] == "commissioned":
                _, accepted_ranges = record["reason"].split(";", 1)
                if contains_channel(accepted_ranges, attack.channel):
                    return "commissioned"
        return "silent"

    def _is_attack_detected(self, outcome: ScenarioOutcome) -> bool:
        """Return whether an alarm matches the attack's channel and time."""
        deadline_s = self.attack.end_s + MAX_ALARM_DELAY_S
        return any(
            abs(record["channel"] - self.attack.channel) <= self.attack.radius_channels
            and self.attack.start_s <= parse_time(record["raised"]) - EPOCH_S <= deadline_s
            for record in outcome.records
            if record["type"] == "alarm"
        )

    def _iter_intake_items(
        self, samples: np.ndarray, clocks: SimulatedClocks, stop_s: float, rng: np.random.Generator
    ) -> Iterator[IntakeItem]:
        """Yield what the intake process would produce, and advance `clocks` to `stop_s`."""
        feed = self.site.settings.feed
        rate_hz = self.scene.rate_hz
        source = Source(0, samples.shape[1], rate_hz)
        packet_samples = round(PACKET_S * rate_hz)

        transport: Any = _FakeTransport()
        requirements = build_feed_requirements(feed, self.site.manifests)
        reader = FeedReader(transport, resolve_feed_url(feed), requirements.validate_source, clocks)

        first_index = round(clocks.now_s * rate_hz)
        for start_index in range(first_index, int(stop_s * rate_hz), packet_samples):
            # A packet has the timestamp of its first sample, and arrives after its last sample.
            stop_index = start_index + packet_samples
            time_ns = round(1e9 * clocks.get_wall_time_s())
            clocks.now_s = stop_index / rate_hz

            active_faults = [
                fault
                for fault in self.injected_faults
                if fault.start_s <= clocks.now_s < fault.stop_s
            ]
            if any(fault.kind == HUNG_INTAKE_KIND for fault in active_faults):
                yield None
                continue

            frame = Frame(
                source=source,
                start_index=start_index,
                first_channel=0,
                samples=samples[start_index:stop_index],
                time_ns=time_ns,
            )
            transport.pending_results = apply_link_faults(frame, clocks.now_s, active_faults, rng)
            yield from reader.read()
            yield from reader.health.poll_fault_changes()
            yield reader.health.counts


class _FakeTransport:
    """A transport whose `read` returns `pending_results` instead of reading a socket."""

    pending_results: list[DecodeResult]
    kernel_drop_count = 0

    def read(self, _: float) -> list[DecodeResult]:
        return self.pending_results


def load_scenario_site(model_name: str, is_line: bool) -> LoadedSite:
    """Load a site with one zone and no evidence clips, for a line or else for point sensors."""
    feed: dict[str, str | int] = {"url": "udp://127.0.0.1:0"}
    if is_line:
        feed["spacing_m"] = LINE_SPACING_M
    last_channel = (LINE_CHANNEL_COUNT if is_line else SENSOR_COUNT) - 1
    settings = read_site(
        None,
        models=[model_name],
        feed=feed,
        evidence={"quota_mb": 0},
        zones=[{"name": "Site", "channels": [0, last_channel]}],
    )
    return load_site(settings)


def generate_scenario(
    site: LoadedSite, seed: int, injected_faults: list[InjectedFault] | None = None
) -> Scenario:
    """Draw an attack and up to `MAX_INJECTED_FAULTS` faults from `seed`, and perhaps a commission.

    The attack is hand digging if `site` is a line, and otherwise a series of blows on one sensor.
    On a line, it is sometimes an engine that is already running at the first start.
    `injected_faults`, if given, replaces the random faults.
    """
    rng = np.random.default_rng([seed, 0])
    is_line = bool(site.settings.feed.spacing_m)
    channel_count = LINE_CHANNEL_COUNT if is_line else SENSOR_COUNT
    channel = int(rng.integers(channel_count))
    start_s = float(rng.integers(20, DURATION_S - ATTACK_DURATION_S - 5))

    is_engine = rng.random() < RUNNING_ENGINE_PROBABILITY and injected_faults is None
    lead_s, faults = 0, injected_faults
    if faults is None:
        lead_s, faults = _generate_faults(rng, channel_count, channel, is_line)

    start_s += lead_s
    duration_s = DURATION_S + lead_s
    if is_line:
        line = Line(LINE_CHANNEL_COUNT, LINE_SPACING_M, LINE_RATE_HZ, seed)
        kind, length_s = ("hand digging", float(ATTACK_DURATION_S))
        if is_engine:
            kind, start_s, length_s = ("engine", 0.0, start_s + length_s)
        attack = line.event(kind, LINE_SPACING_M * channel, start_s, length_s, ATTACK_LEVEL_DB)
        scene = line.scene(duration_s, [attack])
    else:
        attack = Event(tunnel.THREAT_LABEL, channel, start_s, start_s + ATTACK_DURATION_S)
        blow_times_s = np.arange(start_s, attack.end_s - 1, BLOW_INTERVAL_S).tolist()
        blows = [Event(attack.label, channel, time_s, time_s + 1) for time_s in blow_times_s]
        scene = tunnel.build_scene_from_events(blows, seed, duration_s, SENSOR_COUNT)
    return Scenario(site=site, scene=scene, attack=attack, injected_faults=faults, seed=seed)


def _generate_faults(
    rng: np.random.Generator, channel_count: int, channel: int, is_line: bool
) -> tuple[int, list[InjectedFault]]:
    """Draw the faults for an attack on `channel`. The result is that of `_add_lead_time`."""
    kinds: list[str | None] = [None] * rng.integers(1, MAX_INJECTED_FAULTS + 1)
    kinds += [kind for kind in ("cut", COMMISSION_KIND) if rng.random() < EXTRA_FAULT_PROBABILITY]
    radius_channels = round(LOCATION_TOLERANCE_M / LINE_SPACING_M) if is_line else 0
    faults = [
        generate_fault(rng, DURATION_S, channel_count, channel, radius_channels, kind)
        for kind in kinds
    ]
    if any(fault.kind == LONG_REPLAY_KIND for fault in faults):
        # A buffer of one format cannot be replayed in another.
        faults = [fault for fault in faults if fault.kind not in ("rate changes", "fewer channels")]
    lead_s, faults = _add_lead_time(faults)
    if rng.random() < COMMISSIONED_PROBABILITY:
        faults.append(INITIAL_COMMISSION)
    return lead_s, faults


def _add_lead_time(faults: list[InjectedFault]) -> tuple[int, list[InjectedFault]]:
    """Delay `faults`, so that noise can persist, and a long buffer can fill, before the attack.

    Returns:
        The delay in seconds, and the faults. Those of the first start remain at the start.
    """
    leads_s = [NOISE_LEAD_S for fault in faults if fault.kind == "in-band noise"]
    leads_s += [
        compute_long_replay_s(fault.severity) for fault in faults if fault.kind == LONG_REPLAY_KIND
    ]
    lead_s = math.ceil(max(leads_s, default=0))

    delayed_faults = []
    for fault in faults:
        is_delayed = fault.start_s > 0 and fault.kind != "in-band noise"
        start_s = fault.start_s + lead_s * is_delayed
        delayed_faults.append(fault._replace(start_s=start_s, stop_s=fault.stop_s + lead_s))
    return lead_s, delayed_faults


def contains_channel(message: str, channel: int) -> bool:
    """Return whether the fault `message` names `channel`, a range with it, or the whole site.

    The message is parsed because it is the only information that an operator receives.
    """
    if "the whole site" in message or "anywhere on the site" in message:
        return True
    channel_ranges = re.findall(r"channel (\d+)(?: \([^)]*\))?(?: to channel (\d+))?", message)
    return any(
        int(first_channel) <= channel <= int(last_channel or first_channel)
        for first_channel, last_channel in channel_ranges
    )


def _submit_commission(core: DaemonCore) -> None:
    """Queue a `commission` command, and wait until the daemon's journal has read it."""
    journal = core.journal
    journal.flush()
    with open_transaction(journal.state_directory) as database:
        command_id = insert_command(database, COMMISSION_COMMAND, {}, time.monotonic() + 3600)
    while all(entry.id != command_id for entry in journal.commands.get_pending(COMMISSION_COMMAND)):
        time.sleep(0.005)


def _record_daemon_state(outcome: ScenarioOutcome, now_s: float, core: DaemonCore) -> None:
    """Append the open faults to `outcome`, and move the journal's queued records to it."""
    outcome.open_fault_history.append((now_s, core.reporter.open_faults))
    while core.journal.terminal_queue:
        outcome.records.append(core.journal.terminal_queue.popleft())
