"""The shipped `events` model ignores the transients of real background noise, with a margin."""

import numpy as np

from bench.events.quality import load_real_background, measure_background_margin
from calibration.data.simulated_events import add_event, iter_simulated_noises
from calibration.scoring.evaluate import collect_ended_alarms
from edge import load_model
from edge.simulate.baseline_steps import BASELINE_STEP
from edge.simulate.ground_events import synthesise_varied_waveforms


def simulate_clips(kind, clip_count):
    """Return (samples, rate_hz) pairs of 2 s, each of which has one event of `kind` at +15 dB."""
    rng = np.random.default_rng(0)
    clips = []
    for _, noise in iter_simulated_noises(777, clip_count, shape=(1000, 12), rate_hz=2000):
        samples, _ = add_event(
            rng, noise, 2000, kind=kind, level_db=15, generate_waveform=synthesise_varied_waveforms
        )
        clips.append((samples, 2000))
    return clips


def test_real_background_is_one_logit_below_the_thresholds(real_data):
    noise_clips = load_real_background(real_data / "bjtu/das_data", rate_hz=None)

    alarm_row, margin_row = measure_background_margin(
        load_model("events"), noise_clips, copy_count=4, data_description="real"
    )
    assert alarm_row.value == 0
    assert margin_row.value > 1


def test_margin_is_negative_if_the_clips_contain_a_threat():
    alarm_row, margin_row = measure_background_margin(
        load_model("events"), simulate_clips("knocking", 2), copy_count=1, data_description=""
    )
    assert alarm_row.is_target_met is False
    assert margin_row.value < 0


def test_simulated_baseline_steps_rarely_raise_an_alarm():
    model = load_model("events")
    clips = simulate_clips(BASELINE_STEP, 40)

    alarm_count = sum(
        len(collect_ended_alarms(model, [samples], rate_hz)) for samples, rate_hz in clips
    )
    assert alarm_count <= 4
