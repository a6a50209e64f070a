"""Compares an old and a new model, zone by zone, and decides whether the new model is worse.

Suppressing a nuisance can also suppress threats, so the comparison measures both: the detection of
simulated threats, the nuisance alarms on the background, and the alarms on labelled clips.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from calibration.comparison.channel_selection import (
    iter_adjusted_channels,
    select_distributed_channels,
)
from calibration.comparison.detection_counts import DetectionCounts
from calibration.comparison.tables import (
    SKIPPED_HEADER,
    ZONE_HEADER,
    Table,
    build_level_row,
    build_skipped_rows,
    build_zone_row,
    group_by_label,
)
from calibration.comparison.threats import get_threat_family
from calibration.comparison.trials import LEVELS_DB, SkippedThreat, Trial, TrialEnvironment
from calibration.data.labels import LabelledFile
from calibration.scoring.nuisance import count_nuisance_alarms
from calibration.scoring.replay import replay_recording
from calibration.scoring.survey import UnixTimeRange, build_background_survey
from edge import Model
from edge.core.errors import DataError
from edge.core.records import Record
from edge.core.text import escape_unprintable, format_table
from edge.scan.pool import map_in_forked_processes
from edge.site.channel_map import ChannelMap

# The default of `--spots`, which is the number of positions at which threats are simulated.
DEFAULT_SPOT_COUNT = 24
REPEATS_PER_ADJUSTED_CHANNEL = 2
WHOLE_SITE_LABEL = "Whole site"
NO_ZONE_LABEL = "(in no zone)"


class ClipResult(NamedTuple):
    """The result of replaying one labelled clip through both models."""

    name: str
    """The clip's file name."""
    zone: str
    is_threat: bool
    """Whether the clip has a label that either model detects."""
    has_alarm_by_model: tuple[bool, ...]


@dataclass
class Comparison:
    """The results of two models on the same tests. `str()` formats them for the terminal.

    In every pair of values, the first is the old model's and the second is the new model's.
    """

    model_ids: tuple[str, str]
    channel_map: ChannelMap
    noise_description: str
    """The noise that the threats were added to, as a noun phrase."""
    trials: list[Trial] = field(default_factory=list)
    """The trials at positions that are distributed over the zones."""
    adjusted_channel_trials: list[Trial] = field(default_factory=list)
    """Additional trials where the new model was trained on a nuisance or has a raised threshold."""
    nuisance_counts: tuple[Counter[str], ...] = ()
    """Each model's nuisance alarm count by zone name. It is empty if there was no background."""
    clip_results: list[ClipResult] = field(default_factory=list)
    skipped_threats: list[SkippedThreat] = field(default_factory=list)
    """The threats that could not be tested, at distributed positions and at adjusted channels."""

    def get_zone_name(self, channel: int) -> str:
        """Return the name of the zone of `channel`, or `NO_ZONE_LABEL` if it is in no zone."""
        zone = self.channel_map.get_zone(channel)
        return zone.name if zone else NO_ZONE_LABEL

    def build_zone_records(self) -> list[Record]:
        """Return a record for the whole site, followed by one for each zone.

        A record is omitted if it would have no trials, clips or nuisance alarms. The value of the
        key "found" is a `DetectionCounts`.
        """
        zone_names = [*(zone.name for zone in self.channel_map.site.zones), NO_ZONE_LABEL]
        zone_groups = {WHOLE_SITE_LABEL: set(zone_names)}
        if len(zone_names) > 1:
            zone_groups |= {zone_name: {zone_name} for zone_name in zone_names}

        records = []
        for group_name, group_zones in zone_groups.items():
            trials = [
                trial for trial in self.trials if self.get_zone_name(trial.channel) in group_zones
            ]
            alarm_counts = [
                sum(counts_by_zone[zone_name] for zone_name in group_zones)
                for counts_by_zone in self.nuisance_counts
            ]
            clips = [clip for clip in self.clip_results if clip.zone in group_zones]
            if trials or clips or any(alarm_counts):
                record = {
                    "zone": group_name,
                    "found": DetectionCounts.from_trials(trials),
                    "nuisance_alarms": alarm_counts,
                }
                records.append(record | _count_clips(clips))
        return records

    def describe_insensitive_channels(self) -> list[str]:
        """Describe each adjusted channel at which the new model no longer detects a label.

        A channel is listed if the old model detected every threat of that label at the highest
        level, and the new model detected none.
        """
        max_level_db = LEVELS_DB[-1]
        trials_by_target: dict[tuple[int, str], list[Trial]] = {}
        for trial in self.adjusted_channel_trials:
            if trial.level_db == max_level_db:
                trials_by_target.setdefault((trial.channel, trial.label), []).append(trial)

        descriptions = []
        for (channel, label), trials in trials_by_target.items():
            counts = DetectionCounts.from_trials(trials)
            if counts.lost == counts.trials:
                descriptions.append(
                    f"it misses {label} at {self.channel_map.format_channel(channel)} even at the "
                    f"highest level (+{max_level_db} dB)"
                )
        return descriptions

    def list_regressions(self) -> list[str]:
        """Describe each way in which the new model is worse. The list is empty if there is none."""
        regressions = []
        counts_by_group = {
            label: DetectionCounts.from_trials(trials)
            for label, trials in group_by_label(self.trials).items()
        }
        for record in self.build_zone_records():
            zone_name = record["zone"]
            counts_by_group[f"threats ({zone_name})"] = record["found"]
            old_count, new_count = record["nuisance_alarms"] or (0, 0)
            if new_count > old_count + math.sqrt(old_count):
                regressions.append(
                    f"nuisance alarms ({zone_name}) rise from {old_count:,} to {new_count:,}"
                )

        for group_name, counts in counts_by_group.items():
            if counts.has_regressed:
                regressions.append(f"the detection rate of {group_name} falls: {counts}")

        regressions += self.describe_insensitive_channels()

        for clip in self.clip_results:
            if clip.is_threat and clip.has_alarm_by_model == (True, False):
                regressions.append(f"it misses the true clip {clip.name}")
            elif not clip.is_threat and clip.has_alarm_by_model == (False, True):
                regressions.append(f"it raises an alarm on the harmless clip {clip.name}")
        return regressions

    def build_tables(self) -> dict[str, Table]:
        """Return the tables of results by title, omitting any that has no rows."""
        level_header = ("Label", *(f"+{level_db} dB" for level_db in LEVELS_DB))
        level_rows = [
            build_level_row(label, trials) for label, trials in group_by_label(self.trials).items()
        ]
        level_rows += [
            build_level_row(f"{label}, at adjusted channels", trials)
            for label, trials in group_by_label(self.adjusted_channel_trials).items()
        ]
        zone_rows = [build_zone_row(record) for record in self.build_zone_records()]

        tables: dict[str, Table] = {}
        if level_rows:
            title = f"Simulated threats detected, on {self.noise_description}"
            tables[title] = (level_header, level_rows)
        if skipped_rows := build_skipped_rows(self.skipped_threats, self.channel_map):
            tables["Simulated threats not tested"] = (SKIPPED_HEADER, skipped_rows)
        if zone_rows:
            tables["By zone"] = (ZONE_HEADER, zone_rows)
        return tables

    def format_verdict(self) -> str:
        """State whether the new model is worse and why, in one line without a full stop."""
        regressions = self.list_regressions()
        if regressions:
            return f"The new model is WORSE: {'; '.join(regressions)}"
        if self.skipped_threats:
            skipped_counts = Counter(threat.label for threat in self.skipped_threats)
            summary = ", ".join(f"{label}: {count:,}" for label, count in skipped_counts.items())
            return f"The new model is no worse, but some threats were not tested ({summary})"
        return "The new model is no worse"

    def to_record(self) -> Record:
        """Return the record that `--json` prints."""
        trials_by_condition: dict[tuple[str, str, float], list[Trial]] = {}
        for trial in self.trials:
            condition = (trial.label, trial.kind, trial.level_db)
            trials_by_condition.setdefault(condition, []).append(trial)

        detection_records = [
            {"label": label, "kind": kind, "level_db": level_db}
            | DetectionCounts.from_trials(trials)._asdict()
            for (label, kind, level_db), trials in sorted(trials_by_condition.items())
        ]
        zone_records = [
            record | {"found": record["found"]._asdict()} for record in self.build_zone_records()
        ]
        regressions = self.list_regressions()
        return {
            "type": "comparison",
            "old": self.model_ids[0],
            "new": self.model_ids[1],
            "noise": self.noise_description,
            "worse": bool(regressions),
            "reasons": regressions,
            "detection": detection_records,
            "zones": zone_records,
            "skipped": [threat._asdict() for threat in self.skipped_threats],
        }

    def __str__(self) -> str:
        sections = [escape_unprintable(" -> ".join(self.model_ids))]
        for title, table in self.build_tables().items():
            sections.append(f"{escape_unprintable(title)}\n{format_table(*table)}")
        sections.append(escape_unprintable(self.format_verdict()))
        return "\n\n".join(sections)


def _count_clips(clips: Sequence[ClipResult]) -> Record:
    """Count the true and the nuisance clips, and those of each on which each model alarmed."""
    counts: Record = {}
    for verdict, is_threat in (("true", True), ("nuisance", False)):
        flags_by_clip = [clip.has_alarm_by_model for clip in clips if clip.is_threat == is_threat]
        flags_by_model = zip(*flags_by_clip, strict=True)
        counts[f"{verdict}_clips"] = len(flags_by_clip)
        counts[f"{verdict}_alarming"] = [sum(flags) for flags in flags_by_model]
    return counts


def compare_models(
    old_model: Model,
    new_model: Model,
    environment: TrialEnvironment,
    labelled_files: Sequence[LabelledFile] = (),
    spot_count: int = DEFAULT_SPOT_COUNT,
    true_alarm_spans: Sequence[UnixTimeRange] = (),
    on_progress: Callable[[float], object] = lambda _: None,
) -> Comparison:
    """Run both models on simulated threats, on the background and on labelled clips.

    Args:
        old_model: The reference model.
        new_model: The model that would replace it.
        environment: The line and its noise. Nuisance alarms are counted only on a background.
        labelled_files: The clips to replay through both models.
        spot_count: The number of positions at which threats are simulated. It also limits the
            number of adjusted channels that receive additional trials.
        true_alarm_spans: The Unix time ranges in which the background's alarms are not nuisances.
        on_progress: A callback that receives the completed fraction of the trials, from 0 to 1.

    Raises:
        DataError: The models are for different types of sensor.
    """
    if get_threat_family(old_model.manifest) != get_threat_family(new_model.manifest):
        raise DataError(
            f"the models {old_model.manifest.name} and {new_model.manifest.name} are for different "
            "types of sensor; expected two models for the same type"
        )

    models = (old_model, new_model)
    background = environment.background
    comparison = Comparison(
        model_ids=(old_model.model_id, new_model.model_id),
        channel_map=environment.site_context.build_channel_map(environment.line_info),
        noise_description=f"the background {background.name}" if background else "simulated noise",
    )
    _add_trials(comparison, models, environment, spot_count=spot_count, on_progress=on_progress)
    if background:
        _add_nuisance_counts(comparison, models, environment, true_alarm_spans)
    for file in labelled_files:
        _add_clip_result(comparison, models, environment, file)
    return comparison


def _add_trials(
    comparison: Comparison,
    models: tuple[Model, Model],
    environment: TrialEnvironment,
    spot_count: int,
    on_progress: Callable[[float], object],
) -> None:
    """Run the trials in parallel, and add their results to `comparison`."""
    # A task is a channel and a trial index.
    distributed_channels = select_distributed_channels(comparison.channel_map, spot_count)
    distributed_tasks = [(channel, index) for index, channel in enumerate(distributed_channels)]

    old_model, new_model = models
    channel_count = environment.line_info.channel_count
    targets = list(iter_adjusted_channels(old_model.manifest, new_model.manifest, channel_count))
    targets = targets[:spot_count]
    adjusted_channels = dict.fromkeys(channel for channel, _ in targets)
    tasks = [*distributed_tasks, *product(adjusted_channels, range(REPEATS_PER_ADJUSTED_CHANNEL))]

    def run_task(task: tuple[int, int]) -> list[Trial | SkippedThreat]:
        channel, trial_index = task
        return list(environment.run_trials(models, channel, trial_index))

    for task_index, results in enumerate(map_in_forked_processes(run_task, tasks)):
        is_distributed = task_index < len(distributed_tasks)
        trials = comparison.trials if is_distributed else comparison.adjusted_channel_trials
        for result in results:
            if not is_distributed and (result.channel, result.label) not in targets:
                continue
            if isinstance(result, SkippedThreat):
                comparison.skipped_threats.append(result)
            else:
                trials.append(result)
        on_progress((task_index + 1) / len(tasks))


def _add_nuisance_counts(
    comparison: Comparison,
    models: tuple[Model, Model],
    environment: TrialEnvironment,
    true_alarm_spans: Sequence[UnixTimeRange],
) -> None:
    """Run each model on the background in parallel, and add its alarm counts to `comparison`."""

    def count_alarms_by_zone(model_index: int) -> Counter[str]:
        assert environment.background is not None
        survey = build_background_survey(
            models[model_index], environment.background, environment.site_context, true_alarm_spans
        )
        counts_by_zone = Counter[str]()
        for alarm in survey.compute_ended_alarms():
            zone_name = comparison.get_zone_name(alarm.channel)
            counts_by_zone[zone_name] += count_nuisance_alarms([alarm.end_s - alarm.start_s])
        return counts_by_zone

    model_indices = range(len(models))
    comparison.nuisance_counts = tuple(map_in_forked_processes(count_alarms_by_zone, model_indices))


def _add_clip_result(
    comparison: Comparison,
    models: tuple[Model, Model],
    environment: TrialEnvironment,
    file: LabelledFile,
) -> None:
    """Replay `file` through both models, and add the result to `comparison`."""
    line_info = environment.line_info
    recording = file.open_recording(line_info.rate_hz)
    recording = replace(recording, spacing_m=recording.spacing_m or line_info.spacing_m)
    alarms_by_model = [
        replay_recording(model, recording, environment.site_context) for model in models
    ]

    # The clip belongs to the zone of its first alarm or, if it has none, of its middle channel.
    alarm_channels = [alarm.channel for alarms in alarms_by_model for alarm in alarms]
    if alarm_channels:
        channel = alarm_channels[0]
    else:
        channel = recording.to_line_channel(recording.channel_count // 2)

    old_model, new_model = models
    model_labels = old_model.manifest.labels + new_model.manifest.labels
    clip_result = ClipResult(
        name=file.path.name,
        zone=comparison.get_zone_name(min(channel, line_info.channel_count - 1)),
        is_threat=not file.labels.isdisjoint(model_labels),
        has_alarm_by_model=tuple(bool(alarms) for alarms in alarms_by_model),
    )
    comparison.clip_results.append(clip_result)
