"""The `tap-test` and `accept` commands of `edge-calibrate`, which commission a new line."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec
import numpy as np

from calibration.commissioning import acceptance
from calibration.commissioning.acceptance_report import AcceptanceReport
from calibration.commissioning.tap_test import Mark, find_marks, iter_distance_warnings
from calibration.data.background import open_background
from edge.commands import common, site_options
from edge.commands.common import PATH
from edge.core.clock import format_utc_time, parse_time
from edge.core.errors import DataError
from edge.core.files import write_text
from edge.core.records import Record
from edge.core.table_cells import TableLocale
from edge.model.bundle import read_bundle
from edge.model.loading import find_bundle, list_shipped_models
from edge.recordings.recording import FileOptions
from edge.service.monitored_time import NO_ZONE_NAME
from edge.site.channel_map import ChannelMap
from edge.site.loading import LoadedSite, load_site
from edge.site.local_time import get_time_zone
from edge.site.site_file import read_site
from edge.storage.database import CHANNEL_COUNT_KEY
from edge.storage.journal_client import JournalClient, JournalQuery


@click.command("tap-test", cls=common.Command)
@click.argument("recording_path", type=PATH, metavar="RECORDING")
@click.option(
    "--marks",
    "marks_path",
    type=PATH,
    required=True,
    metavar="CSV",
    help="The table of marks. Its columns are position_m, and the start_s and end_s of the "
    "interval of the recording that contains the mark's taps.",
)
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@common.add_locale_options
@common.json_option
def run_tap_test(
    recording_path: Path,
    marks_path: Path,
    rate_hz: float | None,
    spacing_m: float | None,
    dataset: str | None,
    locale: TableLocale,
    as_json: bool,
) -> None:
    """Map channels to distances, from taps at known positions.

    RECORDING is a file or a directory of consecutive files. The command finds the channel of the
    taps at each mark, and prints the [line] table for the site file.
    """
    file_options = FileOptions(rate_hz=rate_hz, spacing_m=spacing_m, dataset=dataset, locale=locale)
    recording = open_background(recording_path, file_options)
    marks = find_marks(recording, marks_path, locale)

    warnings = []
    if recording.info.spacing_m:
        warnings = list(iter_distance_warnings(marks, recording.info.spacing_m))

    if as_json:
        click.echo(msgspec.json.encode({"type": "tap_test", "marks": marks, "doubts": warnings}))
    else:
        click.echo(_format_line_table(marks, warnings))


def _format_line_table(marks: Sequence[Mark], warnings: Sequence[str]) -> str:
    """Format `marks` as the site file's `[line]` table, followed by `warnings` as comments."""
    mark_lines = [
        f"  [{mark.channel}, {mark.position_m}],  # {mark.rise_db:.0f} dB above the background"
        for mark in marks
    ]
    warning_lines = [f"# {warning}" for warning in warnings]
    return "\n".join(["[line]", "marks = [", *mark_lines, "]", *warning_lines])


@click.command("accept", cls=common.Command)
@site_options.site_argument
@site_options.state_option
@click.option(
    "--trials",
    "trials_path",
    type=PATH,
    required=True,
    metavar="CSV",
    help="The table of staged intrusions. Its columns are time, label, either position_m or "
    "channel, and optionally duration_s.",
)
@click.option(
    "--since",
    "since_s",
    type=parse_time,
    metavar="TIME",
    help="The start of the period in which nuisance alarms are counted, in UTC unless it has an "
    "offset. Default: the start of the first trial.",
)
@click.option(
    "--until",
    "until_s",
    type=parse_time,
    metavar="TIME",
    help="The end of the period in which nuisance alarms are counted. Default: "
    f"{acceptance.GRACE_S:g} s after the last trial ends.",
)
@click.option(
    "--length-km",
    type=common.POSITIVE,
    help="The length of the line in kilometres, for the nuisance rate. Default: computed from the "
    "positions of the site's channels.",
)
@click.option(
    "--within",
    "match_radius_m",
    type=common.POSITIVE,
    default=50,
    show_default=True,
    help="The maximum distance between a trial and its alarm, in metres.",
)
@click.option(
    "--min-detection",
    "min_detection_percent",
    type=common.FiniteFloatRange(0, 100),
    metavar="%",
    help="Pass criterion: the minimum percentage of trials that are detected.",
)
@click.option(
    "--max-per-day",
    "max_alarms_per_day",
    type=common.POSITIVE,
    help="Pass criterion: the maximum for the 95% upper bound of the nuisance rate, in alarms per "
    "km (or per sensor) per day.",
)
@click.option(
    "--max-error",
    "max_error_m",
    type=common.POSITIVE,
    metavar="M",
    help="Pass criterion: the maximum for the 90th percentile of the position error, in metres.",
)
@click.option(
    "--max-delay",
    "max_delay_s",
    type=common.POSITIVE,
    metavar="S",
    help="Pass criterion: the maximum for the 90th percentile of the alarm delay, in seconds.",
)
@click.option(
    "--out",
    "output_path",
    type=PATH,
    default="acceptance.html",
    show_default=True,
    help="The file to write the HTML report to.",
)
@common.add_locale_options
@common.json_option
def run_acceptance_test(
    site_file: Path | None,
    state: Path | None,
    trials_path: Path,
    since_s: float | None,
    until_s: float | None,
    length_km: float | None,
    match_radius_m: float,
    output_path: Path,
    locale: TableLocale,
    as_json: bool,
    **criteria: float | None,
) -> None:
    """Score staged intrusions against the journal's alarms.

    The command exits with status 1 if a pass criterion is not met.
    """
    loaded_site = load_site(read_site(site_file))
    journal = JournalClient(site_options.resolve_state_directory(site_file, state))
    # An alarm with the severity `info` notified nobody, so it is no detection and no nuisance.
    alarms = [alarm for alarm in journal.iter_alarms(JournalQuery()) if alarm["severity"] != "info"]

    labels = set(loaded_site.labels) if site_file else _collect_possible_labels(alarms)
    time_zone = get_time_zone(loaded_site.settings)
    trials = acceptance.read_trials(trials_path, time_zone, labels, locale)
    last_alarm_s = parse_time(alarms[-1]["raised"]) if alarms else 0
    # The board's or the sender's clock may be ahead of this machine's.
    now_s = max(time.time(), last_alarm_s, journal.read_last_monitored_s())
    period_s = _resolve_period(trials, since_s, until_s, now_s)

    stored_channel_count = journal.read_settings().get(CHANNEL_COUNT_KEY)
    channel_map, unit, zone_extents = _compute_zone_extents(
        loaded_site, stored_channel_count, length_km
    )
    result = acceptance.evaluate_trials(
        trials=trials,
        alarms=alarms,
        period_s=period_s,
        channel_map=channel_map,
        exposure=acceptance.Exposure(unit, zone_extents, journal.read_monitored_time_s(*period_s)),
        match_radius_m=match_radius_m,
    )
    _print_location_warnings(result, channel_map)

    assumed_model_ids = [
        f"{model_id} (by the site file; the journal does not say)"
        for model_id in loaded_site.model_ids
    ]
    model_ids = journal.read_model_ids(*period_s) or assumed_model_ids
    report = AcceptanceReport(result, acceptance.Criteria(**criteria), model_ids)
    html = report.render_html(
        loaded_site.settings.name, journal.read_faults(), is_simulated=loaded_site.is_simulated
    )
    write_text(output_path, html)

    click.echo(msgspec.json.encode(report.to_record()) if as_json else report)
    click.echo(f"Wrote {output_path}", err=True)
    sys.exit(1 if report.has_passed is False else 0)


def _collect_possible_labels(alarms: Sequence[Record]) -> set[str]:
    """Return the labels of `alarms` and of every shipped model.

    These are the valid trial labels when there is no site file to identify the models that ran.
    """
    labels = {alarm["label"] for alarm in alarms}
    for model_name in list_shipped_models():
        labels.update(read_bundle(find_bundle(model_name)).manifest.labels)
    return labels


def _resolve_period(
    trials: Sequence[acceptance.Trial],
    since_s: float | None,
    until_s: float | None,
    now_s: float,
) -> tuple[float, float]:
    """Return the test period in Unix time. By default, it spans `trials`, which are sorted."""
    if since_s is None:
        since_s = trials[0].start_s
    last_end_s = max(trial.start_s + trial.duration_s for trial in trials) + acceptance.GRACE_S
    until_s = min(until_s or last_end_s, now_s)

    if since_s >= until_s:
        raise DataError(
            f"--since ({format_utc_time(since_s)}) must be before --until "
            f"({format_utc_time(until_s)}); they default to the start of the first trial and the "
            "end of the last, and the period cannot extend into the future"
        )
    return since_s, until_s


def _compute_zone_extents(
    loaded_site: LoadedSite, stored_channel_count: int | None, length_km: float | None
) -> tuple[ChannelMap, str, dict[str, float]]:
    """Build the site's channel map, and compute the size of each zone.

    Args:
        loaded_site: The site's settings and models.
        stored_channel_count: The journal's channel count, for a site without `feed.channels`.
        length_km: If given, the zones' lengths are scaled so that this is their sum.

    Returns:
        The channel map, the unit of the sizes ("km" or "sensor"), and the size of each zone by
        name. A zone without channels is omitted.
    """
    site = loaded_site.settings
    channel_count = site.feed.channels or stored_channel_count or len(site.sensors)
    spacing_m = site.feed.spacing_m
    if not (channel_count or length_km):
        raise DataError(
            "the site's channel count is unknown; pass --length-km, or set feed.channels in the "
            "site file"
        )
    if length_km:
        channel_count = channel_count or round(1000 * length_km / (spacing_m or 1)) or 1
        spacing_m = spacing_m or 1000 * length_km / channel_count
    channel_map = loaded_site.build_fallback_channel_map(channel_count, spacing_m)

    is_line = any(manifest.tracking.is_line for manifest in loaded_site.manifests)
    if spacing_m and (is_line or length_km):
        unit = "km"
        channel_extents = np.append(np.abs(np.diff(channel_map.positions_m)), spacing_m) / 1000
        channel_extents *= (length_km or channel_extents.sum()) / channel_extents.sum()
    else:
        unit = "sensor"
        channel_extents = np.ones(channel_count)

    # The modulo maps the index -1, of a channel in no zone, to the last name.
    zone_names = [*(zone.name for zone in channel_map.site.zones), NO_ZONE_NAME]
    name_indices = channel_map.zone_indices % len(zone_names)
    extents = np.bincount(name_indices, weights=channel_extents, minlength=len(zone_names)).tolist()
    zone_extents = {
        name: extent for name, extent in zip(zone_names, extents, strict=True) if extent
    }
    return channel_map, unit, zone_extents


def _print_location_warnings(result: acceptance.AcceptanceResult, channel_map: ChannelMap) -> None:
    """Print a warning for each missed trial whose location is not near any channel."""
    for trial_result in result.trial_results:
        trial = trial_result.trial
        if not trial_result.alarm and not trial.is_near_line(result.match_radius_m, channel_map):
            click.echo(
                f"Warning: the trial at {format_utc_time(trial.start_s)} is off the line: its "
                f"location ({trial.format_location()}) matches no channel of the site",
                err=True,
            )
