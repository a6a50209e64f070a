"""Tests the clips that are extracted from a site's background."""

import numpy as np
import pytest
from msgspec.structs import replace

from calibration.data.background import open_background
from calibration.data.clips import extract_background_clips
from edge.recordings.recording import FileOptions


@pytest.mark.parametrize("rate_hz", [2000, 4000, 8000])
def test_simulated_event_lies_inside_its_span(tmp_path, tunnel, rate_hz):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "noise.npy", rng.standard_normal((4 * rate_hz, 2)))
    background = open_background(tmp_path / "noise.npy", FileOptions(rate_hz))
    front_end = replace(tunnel.manifest.front_end, rate_hz=rate_hz, min_rate_hz=rate_hz)

    clips = extract_background_clips(rng, background, front_end, clip_count=20)

    event_clips = [clip for clip in clips if clip.spans]
    assert len(event_clips) == 10
    for clip in event_clips:
        ((_, start_index, stop_index),) = clip.spans
        assert start_index <= np.abs(clip.samples).argmax() < stop_index
