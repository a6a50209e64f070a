"""The shipped `events` model classifies real blows and walks that are added to real noise."""

from bench.events import rotation
from bench.events.quality import load_real_background
from bench.perimeter.threats import load_strikes
from edge import load_model


def test_real_blows_and_walks_are_classified_correctly(real_data, monkeypatch):
    monkeypatch.setattr(rotation, "BLOW_TRIAL_COUNT", 10)
    model = load_model("events")
    noise_clips = load_real_background(real_data / "bjtu/das_data", rate_hz=None)

    blows = [blow[:, ::2] for blow in load_strikes(real_data)[::2]]
    assert min(rotation.measure_blow_accuracies(model, noise_clips, blows)) >= 90

    walk_paths = sorted(real_data.glob("walks/*.flac"))[::14]
    assert rotation.measure_walk_accuracy(model, noise_clips, walk_paths) >= 90


def test_repeated_low_frequency_blows_are_labelled_digging(real_data, monkeypatch):
    monkeypatch.setattr(rotation, "DIGGING_REPEAT_COUNT", 4)
    noise_clips = load_real_background(real_data / "bjtu/das_data", rate_hz=None)

    accuracy = rotation.measure_digging_accuracy(
        load_model("events"), noise_clips, load_strikes(real_data), rotation.SOFT_SOIL_SLOWDOWN
    )
    assert accuracy >= 90
