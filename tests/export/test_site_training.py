"""Test that site training does not deploy a bundle that misses obvious threats."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from calibration.comparison.comparison import Comparison
from calibration.comparison.trials import LEVELS_DB, Trial
from calibration.scoring.survey import Survey
from edge import load_model
from edge.core.errors import DataError
from edge.core.records import Hit
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import RecordingInfo
from export.site_training import fit_background_thresholds, write_bundle_if_sensitive
from export.tasks.base import Job


def make_comparison(max_missed_level_db):
    """Make a comparison in which only the new model misses digging, up to the given level."""
    channel_map = SiteContext().build_channel_map(RecordingInfo(Path("line"), 500, 40, 0, 5))
    trials = [
        Trial(
            channel=10,
            label="digging",
            kind="hand digging",
            level_db=level_db,
            is_detected=(True, level_db > max_missed_level_db),
        )
        for level_db in LEVELS_DB
    ]
    return Comparison(("old", "new"), channel_map, "noise", adjusted_channel_trials=trials)


def test_bundle_with_insensitive_channels_does_not_replace_existing_output(tmp_path):
    bundle = load_model("perimeter").bundle
    job = Job(tmp_path / "site.dasedge")
    job.output_path.write_bytes(b"in use")

    with pytest.raises(DataError, match=r"misses digging at channel 10 .*highest level"):
        write_bundle_if_sensitive(job, bundle, make_comparison(max_missed_level_db=LEVELS_DB[-1]))
    assert job.output_path.read_bytes() == b"in use"
    assert load_model(tmp_path / "site.deaf.dasedge").manifest.name == "perimeter"

    write_bundle_if_sensitive(job, bundle, make_comparison(max_missed_level_db=LEVELS_DB[0]))
    assert load_model(job.output_path).manifest.name == "perimeter"


@pytest.mark.parametrize(("hit_channel", "expected_raised"), [(10, [10]), (40, [10, 40, 50])])
def test_alarm_under_a_site_head_raises_only_the_local_threshold(
    perimeter, hit_channel, expected_raised
):
    line_info = RecordingInfo(Path("line"), 500, 52, 0, 5)
    manifest = replace(perimeter.manifest, site_head_ranges=((2, 18),), line_channels=52)
    hits = [Hit(time_s, time_s + 1, 0, hit_channel, "walking", logit=1.0) for time_s in range(5)]
    survey = Survey(perimeter.with_manifest(manifest), line_info, SiteContext(), hits, 90, str)

    new_manifest = fit_background_thresholds(survey, is_long_line=False)

    walking_logits = new_manifest.compute_threshold_logits(52)[:, manifest.labels.index("walking")]
    assert [channel for channel in (10, 40, 50) if walking_logits[channel] > 1] == expected_raised
