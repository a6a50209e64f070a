"""Renders an alarm's evidence clip as images, model scores and audio.

An operator uses them to decide whether the alarm is true or a nuisance.
"""

import io
import math
import wave
from pathlib import Path

import numpy as np

from edge.console.views import compute_trace_envelopes, encode_image, render_spectrogram
from edge.core.errors import SiteError, StreamError
from edge.core.records import Record
from edge.dsp.levels import (
    compute_row_levels_db,
    normalise_signal,
    subtract_common_mode_db,
    subtract_median_db,
)
from edge.model.loading import Model
from edge.model.manifest import as_score
from edge.pipeline.recording_pipeline import compute_threshold_logits, create_pipeline
from edge.pipeline.site_context import SiteContext
from edge.recordings.clip import SUFFIX, Clip
from edge.recordings.recording import RecordingInfo
from edge.storage.waterfall import MAX_LEVEL_DB, MIN_LEVEL_DB, quantise_levels

CLIP_WATERFALL_ROW_COUNT = 200
MIN_WAV_RATE_HZ = 8000
"""The lowest sample rate that browsers play."""
MIN_AUDIBLE_RATE_HZ = 2000
"""A clip with a lower rate is sped up, because a buried fibre's frequencies are too low to hear."""


def build_evidence_view(
    clip: Clip, alarm: Record, model: Model | None, site_context: SiteContext
) -> Record:
    """Build the response of `GET alarms/ID/evidence`.

    Args:
        clip: The alarm's evidence clip.
        alarm: The alarm's latest record.
        model: The currently loaded model that has the alarm's model name, or None to omit the
            scores. It can be a different version from the one that raised the alarm.
        site_context: The site, whose zones determine the thresholds.

    Returns:
        The clip's waterfall and scores, and the trace and spectrogram of its alarm channel.
        Times are in seconds from the start of the clip.
    """
    sample_count, column_count = clip.samples.shape
    levels_db = subtract_common_mode_db(_compute_relative_levels_db(clip))
    column = _find_alarm_column(clip)
    signal = clip.samples[:, column]
    return {
        "duration_s": sample_count / clip.rate_hz,
        "rate_hz": clip.rate_hz,
        "alarm_s": [alarm[key] - clip.start_s for key in ("start_s", "end_s")],
        "channel": clip.first_channel + column * clip.channel_step,
        "channels": [clip.first_channel, clip.first_channel + column_count * clip.channel_step],
        "waterfall": encode_image(quantise_levels(levels_db.T[::-1], MIN_LEVEL_DB, MAX_LEVEL_DB)),
        "trace": compute_trace_envelopes(signal[:, None])[0],
        "spectrogram": render_spectrogram(signal, clip.rate_hz),
        "sound_speed": _compute_playback_speed(clip.rate_hz),
        "scores": _score_clip(clip, alarm, model, site_context) if model else None,
    }


def encode_clip_wav(clip: Clip) -> bytes:
    """Encode the alarm channel of `clip` as a 16-bit mono WAV file.

    The audio is normalised, and is sped up by the `sound_speed` of `build_evidence_view`.
    """
    signal = normalise_signal(clip.samples[:, _find_alarm_column(clip)])
    playback_rate_hz = clip.rate_hz * _compute_playback_speed(clip.rate_hz)
    upsampling_factor = math.ceil(MIN_WAV_RATE_HZ / playback_rate_hz)
    signal = normalise_signal(np.fft.irfft(np.fft.rfft(signal), upsampling_factor * len(signal)))

    wav_buffer = io.BytesIO()
    with wave.open(wav_buffer, "wb") as wav_file:
        wav_file.setnchannels(1)
        wav_file.setsampwidth(2)
        wav_file.setframerate(round(upsampling_factor * playback_rate_hz))
        wav_file.writeframes((30_000 * signal).astype("<i2").tobytes())
    return wav_buffer.getvalue()


def _compute_relative_levels_db(clip: Clip) -> np.ndarray:
    """Compute the levels relative to each channel's median, with shape (row, channel)."""
    row_samples = max(16, len(clip.samples) // CLIP_WATERFALL_ROW_COUNT)
    return subtract_median_db(compute_row_levels_db(clip.samples, row_samples))


def _find_alarm_column(clip: Clip) -> int:
    """Return the column at which the alarm was when `clip` was recorded. It may since have moved.

    A clip that does not record that channel gives its strongest column.
    """
    if clip.alarm_channel is None:
        levels_db = np.nan_to_num(_compute_relative_levels_db(clip))
        return int(np.quantile(levels_db, 0.97, axis=0).argmax())
    column = round((clip.alarm_channel - clip.first_channel) / clip.channel_step)
    return min(max(0, column), clip.samples.shape[1] - 1)


def _score_clip(
    clip: Clip, alarm: Record, model: Model, site_context: SiteContext
) -> Record | None:
    """Compute each label's highest score in each window, and the thresholds at the alarm.

    The result is None if `model` or the site does not support the clip's sample rate or geometry.
    """
    manifest = model.manifest
    sample_count, channel_count = clip.samples.shape
    info = RecordingInfo(
        path=Path(f"alarm-{alarm['id']}{SUFFIX}"),
        rate_hz=clip.rate_hz,
        channel_count=channel_count,
        sample_count=sample_count,
        spacing_m=clip.spacing_m,
        first_channel=clip.first_channel,
        channel_step=clip.channel_step,
        line_channel_count=clip.line_channels,
        marks=clip.marks,
    )
    try:
        pipeline = create_pipeline(
            model, info, site_context, should_track=False, is_gate_enabled=False
        )
    except (SiteError, StreamError):
        return None

    times_s = []
    window_scores = []
    for detection in pipeline.detector.analyse_block(clip.samples):
        if detection.batch and (tile_scores := detection.batch.scores):
            end_times_s = detection.batch.window_batch.spans_s[:, 1]
            for window_index in np.unique(tile_scores.window_indices).tolist():
                is_in_window = tile_scores.window_indices == window_index
                max_logits = tile_scores.logits[is_in_window].max(axis=(0, 1))
                times_s.append(round(float(end_times_s[window_index]), 3))
                window_scores.append([round(as_score(logit), 3) for logit in max_logits.tolist()])

    column = _find_alarm_column(clip)
    threshold_logits = compute_threshold_logits(manifest, info, site_context)[column].tolist()
    thresholds = [round(as_score(logit), 6) for logit in threshold_logits]

    label_scores = zip(*window_scores, strict=True)
    scores_by_label = dict(zip(manifest.labels, label_scores, strict=False))
    return {
        "times_s": times_s,
        "labels": scores_by_label,
        "thresholds": dict(zip(manifest.labels, thresholds, strict=True)),
    }


def _compute_playback_speed(rate_hz: float) -> int:
    """Return the speed-up factor, from 1 to 4, that makes a clip at `rate_hz` audible."""
    if rate_hz >= MIN_AUDIBLE_RATE_HZ:
        return 1
    return min(4, math.ceil(MIN_AUDIBLE_RATE_HZ / rate_hz))
