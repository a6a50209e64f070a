"""The steps of an export that apply only when a model is trained for a site.

They split the site's background, raise thresholds to suppress its nuisances, and compare the new
model with its base model, so that a bundle that misses obvious threats is not deployed.
"""

import dataclasses
import logging
from pathlib import Path

from msgspec.structs import replace

from calibration.comparison.comparison import Comparison, compare_models
from calibration.comparison.trials import TrialEnvironment
from calibration.data.background import Background
from calibration.data.labels import BACKGROUND
from calibration.scoring.channel_thresholds import fit_thresholds
from calibration.scoring.nuisance import NuisanceRate, compute_monitored_extent
from calibration.scoring.survey import Survey, build_background_survey, build_clip_survey
from edge.commands.common import ProgressPrinter
from edge.core.errors import DataError
from edge.front_ends.base import FrontEnd
from edge.front_ends.feature_extractor import validate_stream_for_front_end
from edge.model.bundle import Bundle, write_bundle
from edge.model.loading import Model, build_verified_model
from edge.model.manifest import Manifest
from edge.pipeline.site_context import SiteContext
from export.tasks.base import Job

# The fraction of the background that is used for training. The remainder sets the thresholds.
TRAINING_FRACTION = 0.75
MIN_BACKGROUND_S = 60
MAX_BACKGROUND_S = 4 * 3600
# Thresholds are raised per channel only on a line that is longer than this. On a shorter line, a
# nuisance at one position is likely to occur at the other positions too.
PER_CHANNEL_MIN_LENGTH_KM = 1.0
# The network was trained on each labelled clip, so the next occurrence of the same nuisance may
# score this much higher than the clip does.
HEADROOM_LOGITS = 1.5

log = logging.getLogger(__name__)


def split_background(background: Background, front_end: FrontEnd) -> tuple[Background, Background]:
    """Split `background` by time into a training part and a later part that sets the thresholds.

    Raises:
        DataError: The background is too short or too long.
        StreamError: `front_end` cannot process its rate, channel count or spacing.
    """
    line_info = background.info
    validate_stream_for_front_end(front_end, line_info.rate_hz, line_info.channel_count)
    # The layout is not needed, but computing it rejects an unsuitable spacing before training.
    front_end.compute_layout(line_info.spacing_m)
    if not MIN_BACKGROUND_S <= background.duration_s <= MAX_BACKGROUND_S:
        raise DataError(
            f"--background holds {background.duration_s:,.1f} s of {line_info.channel_count:,} "
            f"channel(s), but site training needs {MIN_BACKGROUND_S} to {MAX_BACKGROUND_S:,} s. "
            "Expected shape: (time, channel)"
        )

    split_index = round(TRAINING_FRACTION * len(background.sample_range))
    training_background = background.slice_samples(0, split_index)
    held_out = background.slice_samples(split_index, None)
    log.info(
        "%s channel(s): training on the first %.0f s, setting thresholds on the last %.0f s",
        f"{line_info.channel_count:,}",
        training_background.duration_s,
        held_out.duration_s,
    )
    return training_background, held_out


def raise_thresholds(
    model: Model, held_out: Background
) -> tuple[Manifest, dict[str, NuisanceRate]]:
    """Raise the thresholds of `model` until the background `held_out` produces no alarm.

    Returns:
        The manifest with the new thresholds. Its `quality` holds only the held-out metrics. The
        second value is each label's nuisance rate at those thresholds.

    Raises:
        DataError: Suppressing an alarm would need a threshold that misses obvious threats.
    """
    survey = build_background_survey(model, held_out, SiteContext())
    line_info = held_out.info
    unit, extent = compute_monitored_extent(
        model.manifest, line_info.channel_count, line_info.spacing_m
    )
    is_long_line = unit == "km" and extent > PER_CHANNEL_MIN_LENGTH_KM
    manifest = fit_background_thresholds(survey, is_long_line)

    nuisance_rates = {
        label: survey.compute_nuisance_rate(label, manifest) for label in model.manifest.labels
    }
    for label, nuisance_rate in nuisance_rates.items():
        log.info("held-out background, %s: %s", label, nuisance_rate)
    log.info("to demonstrate a lower rate, run edge-calibrate thresholds on a longer recording")

    window_counts = survey.window_counts
    assert window_counts is not None
    quality = {
        "held_out_background_s": held_out.duration_s,
        "held_out_gate_pass_share": window_counts.passed_gate / max(1, window_counts.analysed),
    }
    return replace(manifest, quality=quality), nuisance_rates


def fit_background_thresholds(survey: Survey, is_long_line: bool) -> Manifest:
    """Return a manifest at whose thresholds `survey` has no alarm.

    On a short line, an alarm raises the threshold of the whole line, unless it is in the range of a
    site head. The outputs there differ from those of the other channels.

    Raises:
        DataError: Suppressing an alarm would need a threshold that misses obvious threats.
    """

    def fit_manifest(fitted_survey: Survey, per_channel: bool) -> Manifest:
        fit = fit_thresholds(fitted_survey, max_alarms_per_day=0, per_channel=per_channel)
        if fit.ceiling_warnings:
            raise DataError(fit.ceiling_warnings[0])
        return fit.manifest

    if not is_long_line:
        ranges = survey.model.manifest.site_head_ranges
        other_hits = [
            hit
            for hit in survey.hits
            if not any(first <= hit.channel <= last for first, last in ranges)
        ]
        manifest = fit_manifest(dataclasses.replace(survey, hits=other_hits), per_channel=False)
        survey = dataclasses.replace(survey, model=survey.model.with_manifest(manifest))
    return fit_manifest(survey, per_channel=True)


def _list_nuisance_clips(job: Job) -> list[Path]:
    """Return the paths of the job's nuisance clips that are from the same line as the last one."""
    recordings = (
        file.open_recording(None) for file in job.labelled_clips if file.labels == {BACKGROUND}
    )
    clips = [clip for clip in recordings if clip.line_channel_count]
    return [clip.path for clip in clips if clip.line_channel_count == clips[-1].line_channel_count]


def select_site_head_labels(model: Model, job: Job) -> Manifest:
    """Return the manifest of `model`, with its site head limited to the labels that need it.

    Those are the labels whose primary outputs score a nuisance clip of the range within
    `HEADROOM_LOGITS` of an alarm. A pump, for example, then does not affect `digging`.
    """
    manifest = model.manifest
    clip_paths = _list_nuisance_clips(job) if manifest.site_head_ranges else []
    if not clip_paths:
        return manifest

    no_labels = ((),) * len(manifest.site_head_ranges)
    primary_model = model.with_manifest(replace(manifest, site_head_labels=no_labels))
    survey = build_clip_survey(primary_model, clip_paths, HEADROOM_LOGITS)
    # Each label is tracked alone, because an alarm absorbs the hits of lower-priority labels.
    reports = [
        report for label in manifest.labels for report in survey.compute_alarm_reports(label)
    ]

    labels_by_range = []
    for first_channel, last_channel in manifest.site_head_ranges:
        labels = {item.label for item in reports if first_channel <= item.channel <= last_channel}
        # If no clip reproduces its alarm, any label may have raised it.
        sorted_labels = tuple(sorted(labels or manifest.labels))
        labels_by_range.append(sorted_labels)
        log.info(
            "site head at channels %d to %d: %s",
            first_channel,
            last_channel,
            ", ".join(sorted_labels),
        )
    return replace(manifest, site_head_labels=tuple(labels_by_range))


def raise_thresholds_at_nuisances(model: Model, job: Job) -> Manifest:
    """Return the manifest of `model`, with higher thresholds at the labelled nuisances of `job`.

    A threshold is raised on the channels of each nuisance clip that, after training, still scores
    within `HEADROOM_LOGITS` of an alarm.
    """
    clip_paths = _list_nuisance_clips(job)
    if not clip_paths:
        return model.manifest
    survey = build_clip_survey(model, clip_paths, HEADROOM_LOGITS)
    threshold_fit = fit_thresholds(survey, max_alarms_per_day=0, clamp_to_ceiling=True)

    for increase in threshold_fit.increases:
        log.info(
            "%s at channels %d to %d: threshold raised from %.3f to %.3f",
            increase.label,
            increase.channels[0],
            increase.channels[-1],
            increase.old_threshold,
            increase.new_threshold,
        )
    if threshold_fit.ceiling_warnings:
        log.warning(
            "Warning: %d labelled nuisance(s) score too high for any safe threshold to suppress",
            len(threshold_fit.ceiling_warnings),
        )
    return threshold_fit.manifest


def compare_with_base_model(job: Job, new_bundle: Bundle, position_count: int) -> Comparison | None:
    """Compare `new_bundle` with the job's base bundle, on simulated threats and labelled clips.

    The threats are added at `position_count` positions to the held-out background. Without a
    background, they are added to simulated noise with the geometry of the training data.

    Returns:
        The comparison, or None if `position_count` is 0, the job has no base bundle, or the job
        has neither a background nor a data set.
    """
    if not (job.base_bundle and position_count and (job.held_out or job.data_set)):
        return None

    if job.held_out:
        line_info = job.held_out.info
    else:
        assert job.data_set is not None
        line_info = job.data_set.train[-1].open_recording(job.data_set.rate_hz).full_line_info
        spacing_m = line_info.spacing_m or job.data_set.spacing_m
        line_info = dataclasses.replace(line_info, spacing_m=spacing_m)

    log.info("comparing the new model with the base model")
    environment = TrialEnvironment(line_info, SiteContext(), job.held_out)
    return compare_models(
        old_model=build_verified_model(job.base_bundle),
        new_model=build_verified_model(new_bundle),
        environment=environment,
        labelled_files=job.labelled_clips,
        spot_count=position_count,
        on_progress=ProgressPrinter("Compared"),
    )


def write_bundle_if_sensitive(job: Job, bundle: Bundle, comparison: Comparison | None) -> None:
    """Write `bundle` to `job.output_path`, unless `comparison` reports insensitive channels.

    A daemon may load the file at `job.output_path`, so a bundle with insensitive channels is
    written beside that path instead.

    Raises:
        DataError: The bundle misses even the highest-level threats on some channels.
    """
    descriptions = comparison.describe_insensitive_channels() if comparison else []
    if descriptions:
        rejected_path = job.get_sibling_path(".deaf.dasedge")
        write_bundle(bundle, rejected_path)
        raise DataError(
            f"{job.output_path} was not written: {'; '.join(descriptions)}. A labelled nuisance "
            "on those channels is too similar to a threat. Remove its clips from --data, or use "
            f"{rejected_path} if that position is protected by other means"
        )
    write_bundle(bundle, job.output_path)
