"""Test that an attack raises an alarm, or that a fault reports its channel during the attack.

All times in these tests are on the scenario's simulated clocks.
"""

from functools import cache

import pytest

from bench.health.fault_injection import (
    COMMISSION_KIND,
    FAULT_KINDS,
    LINK_FAULT_KINDS,
    LONG_REPLAY_KIND,
    RESTART_FAULTS,
    InjectedFault,
)
from bench.health.scenario import contains_channel, generate_scenario, load_scenario_site
from edge.service import coverage
from tests.helpers import filter_by_type

MODEL_NAMES = ("perimeter", "tunnel")
TOLERATED_FAULT_KINDS = (
    "restart loop",
    "index wraps",
    "huge index",
    "clock in 1970",
    "rate changes",
    COMMISSION_KIND,
    *RESTART_FAULTS,
)
"""The faults that do not prevent the daemon from detecting the attack."""
SLOW_FAULT_KINDS = ("in-band noise", LONG_REPLAY_KIND, "cut")
"""The faults that take longer than 20 s to develop or to confirm, which have their own tests."""


@cache
def get_site(model_name):
    return load_scenario_site(model_name, is_line=model_name == "perimeter")


def make_scenario(model_name, injected_faults, seed=1):
    return generate_scenario(get_site(model_name), seed, injected_faults)


def make_single_fault_scenario(model_name, kind, stop_s=100):
    """Return a scenario with one severe fault, which starts at 10 s and covers the attack."""
    scenario = make_scenario(model_name, [])
    centre_channel = scenario.attack.channel
    radius_channels = 4 * scenario.attack.radius_channels
    channels = slice(max(0, centre_channel - radius_channels), centre_channel + radius_channels + 1)
    # For "fewer channels", the severity is the fraction of the channels that remain.
    severity = 0.01 if kind == "fewer channels" else 0.9
    fault = InjectedFault(kind, start_s=10, stop_s=stop_s, channels=channels, severity=severity)
    return scenario._replace(injected_faults=[fault])


def make_permanent_fault(kind, start_s, channels, severity):
    """Return a fault that is still active when the scenario ends."""
    return InjectedFault(kind, start_s=start_s, stop_s=101, channels=channels, severity=severity)


def get_final_open_faults(outcome):
    _, open_faults = outcome.open_fault_history[-1]
    return open_faults


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_random_faults_cause_no_silent_failure(tmp_path, model_name):
    classifications = set()
    for seed in range(10):
        scenario = generate_scenario(get_site(model_name), seed)
        outcome = scenario.run(tmp_path / str(seed))
        classifications.add(scenario.classify_outcome(outcome))
    assert classifications >= {"alarm", "not_watching"}
    assert "silent" not in classifications


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_healthy_feed_raises_alarm_and_no_fault(tmp_path, model_name):
    scenario = make_scenario(model_name, injected_faults=[], seed=0)
    outcome = scenario.run(tmp_path)
    assert scenario.classify_outcome(outcome) == "alarm"
    assert filter_by_type(outcome.records, "fault") == []


@pytest.mark.parametrize("kind", [kind for kind in FAULT_KINDS if kind not in SLOW_FAULT_KINDS])
def test_fault_is_tolerated_or_reported_promptly_and_then_cleared(tmp_path, kind):
    # Half of the link faults run on `tunnel`, so that both models are tested.
    model_name = "tunnel" if kind in LINK_FAULT_KINDS[5:] else "perimeter"
    scenario = make_single_fault_scenario(model_name, kind, stop_s=85)
    outcome = scenario.run(tmp_path)
    reported_times_s = [
        time_s
        for time_s, open_faults in outcome.open_fault_history
        if contains_channel(open_faults.get("not_watching", ""), scenario.attack.channel)
    ]

    if kind in TOLERATED_FAULT_KINDS:
        assert scenario.classify_outcome(outcome) == "alarm"
        assert reported_times_s == []
    else:
        # The upper bound has a margin of 8 s, because a replayed buffer is recognised only when it
        # repeats, and dropouts leave some valid samples.
        assert 20 < reported_times_s[0] < 10 + 15 + 8
        assert reported_times_s[-1] > 84
        if kind != "phase wraps":
            assert "not_watching" not in get_final_open_faults(outcome)


def test_high_noise_on_one_cell_is_reported_with_its_position(tmp_path):
    fault = make_permanent_fault("high noise", start_s=10, channels=slice(7, 8), severity=0.3)
    outcome = make_scenario("perimeter", [fault]).run(tmp_path)
    message = get_final_open_faults(outcome)["not_watching"]
    assert message.startswith("not watching channel 7 (35 m), in Site: noise")


def test_outcome_is_silent_if_coverage_check_is_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr(coverage, "MAX_DEFICIT_S", 1e6)
    scenario = make_single_fault_scenario("perimeter", "buffer replayed")
    assert scenario.classify_outcome(scenario.run(tmp_path)) == "silent"


@pytest.mark.parametrize(
    ("first_kind", "second_kind"),
    [("random phase", "fewer channels"), ("fewer channels", "journal damaged")],
)
def test_second_fault_does_not_clear_report_of_first(tmp_path, first_kind, second_kind):
    faults = [
        make_permanent_fault(first_kind, start_s=10, channels=slice(2, 3), severity=0.5),
        make_permanent_fault(second_kind, start_s=40, channels=slice(0), severity=0.8),
    ]
    outcome = make_scenario("tunnel", faults).run(tmp_path)
    assert contains_channel(get_final_open_faults(outcome)["not_watching"], 2)


@pytest.mark.parametrize("restart_kind", ["restart loop", *RESTART_FAULTS])
def test_restart_does_not_clear_fibre_cut_fault(tmp_path, restart_kind):
    cut = make_permanent_fault("one-count noise", start_s=10, channels=slice(30, None), severity=0)
    restart = InjectedFault(restart_kind, start_s=40, stop_s=100, channels=slice(0), severity=0)
    outcome = make_scenario("perimeter", [cut, restart]).run(tmp_path)

    fault_records = filter_by_type(outcome.records, "fault")
    cut_states = {record["state"] for record in fault_records if record["kind"] == "fibre_cut"}
    assert "clear" not in cut_states
    assert "channel 30 " in get_final_open_faults(outcome)["fibre_cut"]


def test_damaged_baseline_is_reported_for_every_channel(tmp_path):
    faults = [
        make_permanent_fault("whole fibre cut", start_s=10, channels=slice(0), severity=0),
        make_permanent_fault("baseline damaged", start_s=12, channels=slice(0), severity=0),
    ]
    outcome = make_scenario("perimeter", faults).run(tmp_path)
    assert contains_channel(get_final_open_faults(outcome)["baseline_lost"], 40)


@pytest.mark.parametrize("restart_kind", [None, "daemon restarts", "restart loop"])
def test_long_replay_is_reported_across_a_restart(tmp_path, restart_kind):
    # The buffer lasts 45 s. One restart precedes the replay, and the other interrupts it.
    faults = [make_permanent_fault(LONG_REPLAY_KIND, start_s=50, channels=slice(0), severity=0.35)]
    if restart_kind:
        faults += [
            InjectedFault(restart_kind, start_s, start_s + 3, slice(0), 1) for start_s in (40, 75)
        ]
    outcome = make_scenario("perimeter", faults).run(tmp_path)

    for time_s, open_faults in outcome.open_fault_history:
        if not 50 < time_s < 70:
            assert ("not_watching" in open_faults) == (time_s >= 70)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_broken_range_stays_reported_after_a_change_of_rate(tmp_path, model_name):
    channels = slice(20, 40) if model_name == "perimeter" else slice(2, 3)
    faults = [
        make_permanent_fault("high noise", start_s=10, channels=channels, severity=0.5),
        make_permanent_fault("rate changes", start_s=40, channels=slice(0), severity=0),
    ]
    outcome = make_scenario(model_name, faults).run(tmp_path)

    message = get_final_open_faults(outcome)["not_watching"]
    assert contains_channel(message, channels.start)
    assert not contains_channel(message, 0)
    records = filter_by_type(outcome.records, "fault")
    assert ("not_watching", "clear") not in {(fault["kind"], fault["state"]) for fault in records}


@pytest.mark.parametrize("kind", ["no packets", "whole fibre cut", "buffer replayed", "cut"])
def test_commission_fails_without_a_live_signal_and_is_not_deferred(tmp_path, kind):
    faults = [
        InjectedFault(kind, start_s=10, stop_s=40, channels=slice(None), severity=0),
        InjectedFault(COMMISSION_KIND, start_s=25, stop_s=25, channels=slice(0), severity=0),
        make_permanent_fault("zeros", start_s=70, channels=slice(30, None), severity=0),
    ]
    outcome = make_scenario("perimeter", faults).run(tmp_path)
    assert filter_by_type(outcome.records, "commissioned") == []
    assert "channel 30 " in get_final_open_faults(outcome)["fibre_cut"]


def test_second_cut_notifies_again(tmp_path):
    faults = [
        make_permanent_fault("zeros", start_s=10, channels=slice(40, None), severity=0),
        make_permanent_fault("zeros", start_s=50, channels=slice(30, None), severity=0),
    ]
    records = filter_by_type(make_scenario("perimeter", faults).run(tmp_path).records, "fault")
    for kind in ("fibre_cut", "not_watching"):
        notifications = [fault for fault in records if fault["kind"] == kind and fault["notify"]]
        assert [fault["state"] for fault in notifications] == ["open", "update"]
        assert "channel 30 " in notifications[1]["message"]
