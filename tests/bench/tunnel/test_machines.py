"""The intermittent drills and the regular trains have their documented levels and timing."""

import numpy as np
import pytest

from bench.tunnel.machines import WARM_UP_S, generate_intermittent_drill, iter_regular_trains

RATE_HZ = 1000


def compute_rms_per_second(samples):
    return samples.reshape(-1, RATE_HZ).std(axis=1)


def test_intermittent_drill_starts_after_the_warm_up_and_pauses():
    rms = compute_rms_per_second(generate_intermittent_drill(1, level_db=30, rate_hz=RATE_HZ))
    is_running = rms > 5

    assert is_running.argmax() == WARM_UP_S
    assert 1 / 3 < is_running[WARM_UP_S:].mean() < 0.85
    assert 20 * np.log10(np.median(rms[is_running])) == pytest.approx(30, abs=3)


def test_a_train_passes_every_two_minutes_for_30_minutes():
    rms = compute_rms_per_second(np.concatenate(list(iter_regular_trains(1, RATE_HZ))))
    train_durations_s = (rms.reshape(15, 120) > 3).sum(axis=1)

    assert np.all((train_durations_s >= 8) & (train_durations_s <= 21))
