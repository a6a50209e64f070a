"""The `compare` and `thresholds` commands of `edge-calibrate`.

They share their inputs (a site, its journal and a background recording), and `thresholds` ends by
comparing the bundle that it produced with the original.
"""

import json
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from calibration.comparison.comparison import DEFAULT_SPOT_COUNT, compare_models
from calibration.comparison.threshold_report import (
    build_increase_records,
    build_threshold_records,
    format_record,
)
from calibration.comparison.trials import TrialEnvironment
from calibration.data.background import Background, open_background
from calibration.data.labels import LabelledFile
from calibration.data.layouts import open_data_set
from calibration.data.operator_labels import list_journal_clips, read_true_alarm_spans
from calibration.scoring.channel_thresholds import ThresholdFit, fit_thresholds
from calibration.scoring.survey import (
    Survey,
    UnixTimeRange,
    build_background_survey,
    build_history_survey,
)
from edge import Model, load_model
from edge.commands import common, site_options
from edge.commands.common import FILE_PATH, PATH
from edge.core.clock import parse_time
from edge.core.errors import DataError
from edge.core.files import ensure_writable
from edge.core.text import escape_unprintable
from edge.front_ends.feature_extractor import validate_stream_for_front_end
from edge.model.bundle import write_bundle
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import FileOptions
from edge.scan.site_scan import load_past_permits, load_past_suppressions
from edge.site.site_file import read_site
from edge.storage.database import JOURNAL_FILE_NAME
from edge.storage.state_directory import get_state_directory

DEFAULT_MODEL = "perimeter"
BACKGROUND_HELP = (
    "A threat-free recording of the site, as a file or a directory of consecutive files."
)

site_option = click.option(
    "--site",
    "site_file",
    type=PATH,
    metavar="SITE.toml",
    help="The site file, which supplies the zones and locates the journal.",
)
spots_option = click.option(
    "--spots",
    type=click.IntRange(0, 10_000),
    default=DEFAULT_SPOT_COUNT,
    show_default=True,
    help="The number of positions at which threats are simulated, to compare the old and the new "
    "model.",
)


@dataclass(frozen=True)
class _SiteInputs:
    """The site data that the options of both commands select."""

    site_file: Path | None
    site_context: SiteContext
    state_directory: Path | None
    """The value of `--state`, or else the state directory of `--site` if it has a journal."""
    background: Background | None

    def read_true_alarm_spans(self) -> list[UnixTimeRange]:
        """Return the Unix time ranges around the journal's alarms whose verdict is true."""
        return read_true_alarm_spans(self.state_directory) if self.state_directory else []

    def list_labelled_clips(self) -> list[LabelledFile]:
        """Return the evidence clips of the journal's alarms that have a verdict."""
        return list_journal_clips(self.state_directory) if self.state_directory else []


def _load_site_inputs(
    site_file: Path | None,
    state: Path | None,
    background_path: Path | None,
    rate_hz: float | None,
    spacing_m: float | None,
    dataset: str | None,
) -> _SiteInputs:
    """Read the site file and open the background. The parameters are the commands' options."""
    site = read_site(site_file, feed={"rate_hz": rate_hz, "spacing_m": spacing_m})
    if site_file:
        file_options = FileOptions.from_feed(site.feed, dataset)
    else:
        file_options = FileOptions(rate_hz=rate_hz, spacing_m=spacing_m, dataset=dataset)

    state_directory = state
    if site_file and not state and (get_state_directory(site) / JOURNAL_FILE_NAME).exists():
        state_directory = get_state_directory(site)
    suppressions = load_past_suppressions(state_directory) if state_directory else ()
    permits = load_past_permits(state_directory) if state_directory else ()
    site_context = SiteContext(site, route=None, suppressions=suppressions, permits=permits)

    background = None
    if background_path:
        background = open_background(background_path, file_options)
        site_context.validate_channel_count(background.info)
    return _SiteInputs(site_file, site_context, state_directory, background)


@click.command("compare", cls=common.Command)
@click.argument("old_name", metavar="OLD")
@click.argument("new_name", metavar="NEW")
@click.option(
    "--background",
    "background_path",
    type=PATH,
    required=True,
    metavar="PATH",
    help=BACKGROUND_HELP,
)
@site_option
@site_options.state_option
@click.option(
    "--data",
    "data_directory",
    type=PATH,
    metavar="DIR",
    help="The directory of labelled clips to replay. Default: the journal's clips that have a "
    "verdict.",
)
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@spots_option
@common.json_option
def compare_bundles(
    old_name: str,
    new_name: str,
    data_directory: Path | None,
    spots: int,
    as_json: bool,
    **input_options: Any,
) -> None:
    """Compare two bundles on a site's background.

    OLD and NEW are names of shipped models, or paths of bundles. The command exits with status 1 if
    NEW is worse on simulated threats, nuisance alarms or labelled clips.
    """
    old_model = load_model(old_name)
    new_model = load_model(new_name)
    inputs = _load_site_inputs(**input_options)
    assert inputs.background is not None
    line_info = inputs.background.info

    for manifest in (old_model.manifest, new_model.manifest):
        validate_stream_for_front_end(
            manifest.front_end, line_info.rate_hz, line_info.channel_count
        )
        if mismatch := manifest.describe_channel_mismatch(line_info.channel_count):
            click.echo(escape_unprintable(f"Warning: {mismatch}"), err=True)

    if data_directory:
        labelled_files = open_data_set(data_directory, rate_hz=None, spacing_m=None).train
    else:
        labelled_files = inputs.list_labelled_clips()

    comparison = compare_models(
        old_model,
        new_model,
        environment=TrialEnvironment(line_info, inputs.site_context, inputs.background),
        labelled_files=labelled_files,
        spot_count=spots,
        true_alarm_spans=inputs.read_true_alarm_spans(),
        on_progress=common.ProgressPrinter("Compared"),
    )
    click.echo(json.dumps(comparison.to_record()) if as_json else comparison)
    sys.exit(1 if comparison.list_regressions() else 0)


@click.command("thresholds", cls=common.Command)
@click.option(
    "--background",
    "background_path",
    type=PATH,
    metavar="PATH",
    help=f"{BACKGROUND_HELP} Default: the score history of --site or --state.",
)
@site_option
@site_options.state_option
@click.option(
    "--since",
    "since_s",
    type=parse_time,
    metavar="TIME",
    help="Use the history from this time, which is in UTC unless it has an offset. Default: the "
    "start of the history.",
)
@click.option(
    "--until",
    "until_s",
    type=parse_time,
    metavar="TIME",
    help="Use the history until this time. Default: the end of the history.",
)
@common.make_model_option(
    None,
    "A shipped model's name, or the path of a bundle. Default: the site's first model, or else "
    f"{DEFAULT_MODEL}.",
)
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@click.option(
    "--per-day",
    "max_alarms_per_day",
    type=common.POSITIVE,
    default=0.1,
    show_default=True,
    help="The target for the 95% upper bound of each label's nuisance rate, in alarms per km (or "
    "per sensor) per day.",
)
@click.option(
    "--whole-line",
    "is_whole_line",
    is_flag=True,
    help="Raise a threshold on every channel, instead of only on those with nuisance alarms.",
)
@spots_option
@click.option(
    "--out",
    "output_path",
    type=FILE_PATH,
    help="Write the bundle with the new thresholds to this file. Default: only print the report.",
)
@common.json_option
def raise_thresholds(
    model: str | None,
    since_s: float | None,
    until_s: float | None,
    max_alarms_per_day: float,
    is_whole_line: bool,
    spots: int,
    output_path: Path | None,
    as_json: bool,
    **input_options: Any,
) -> None:
    """Raise a model's thresholds to reduce nuisance alarms.

    The command reports the nuisance rate of each label, and the loss of sensitivity that each
    increase causes. It never lowers a threshold.
    """
    if input_options["background_path"] and (since_s is not None or until_s is not None):
        raise DataError(
            "--since and --until select a period of the history, and cannot be combined with "
            "--background; omit them, or pass only the recordings of that period"
        )
    inputs = _load_site_inputs(**input_options)
    site_models = inputs.site_context.site.models
    default_model_name = site_models[0] if site_models else DEFAULT_MODEL
    old_model = common.warn_if_simulated(load_model(model or default_model_name))
    if output_path:
        ensure_writable(output_path)

    survey = _build_survey(old_model, inputs, history_span_s=(since_s or 0, until_s or math.inf))
    fit = fit_thresholds(survey, max_alarms_per_day, per_channel=not is_whole_line)
    if fit.ceiling_warnings and not fit.increases:
        raise DataError(fit.ceiling_warnings[0])
    new_model = _apply_fit(old_model, fit, output_path)

    environment = TrialEnvironment(survey.line_info, inputs.site_context, inputs.background)
    records = build_threshold_records(survey, new_model.manifest, max_alarms_per_day)
    records += build_increase_records(old_model, fit.increases, environment)
    for record in records:
        click.echo(json.dumps(record) if as_json else format_record(record))
    for warning in fit.ceiling_warnings:
        click.echo(escape_unprintable(f"Warning: {warning}"), err=True)

    if fit.increases and spots:
        on_progress = common.ProgressPrinter("Compared")
        comparison = compare_models(
            old_model,
            new_model,
            environment=environment,
            labelled_files=inputs.list_labelled_clips(),
            spot_count=spots,
            true_alarm_spans=inputs.read_true_alarm_spans(),
            on_progress=on_progress,
        )
        click.echo(json.dumps(comparison.to_record()) if as_json else f"\n{comparison}")

    if output_path and not as_json:
        message = (
            f"Wrote {output_path} ({new_model.model_id}). To use it, name it in the site file and "
            "reload that file"
        )
        click.echo(escape_unprintable(message))


def _build_survey(model: Model, inputs: _SiteInputs, history_span_s: UnixTimeRange) -> Survey:
    """Collect the hits of `model` on the background or, if there is none, in the history."""
    if inputs.background:
        return build_background_survey(
            model, inputs.background, inputs.site_context, inputs.read_true_alarm_spans()
        )
    if inputs.state_directory:
        return build_history_survey(
            model,
            inputs.state_directory,
            history_span_s,
            site_context=inputs.site_context,
            excluded_spans=inputs.read_true_alarm_spans(),
        )
    if inputs.site_file:
        raise DataError(
            f"{inputs.site_file}: the site has no history, because no daemon has run with it yet; "
            "pass --background"
        )
    raise DataError(
        "no input was given; pass --background, or a --site or --state that has a history"
    )


def _apply_fit(old_model: Model, fit: ThresholdFit, output_path: Path | None) -> Model:
    """Return `old_model` with the thresholds of `fit`, and write it to `output_path` if given."""
    new_model = old_model.with_manifest(fit.manifest)
    if not (output_path and new_model.bundle):
        return new_model

    manifest = fit.manifest.with_creation_date(time.time()) if fit.increases else fit.manifest
    new_model = new_model.with_manifest(manifest)
    assert new_model.bundle is not None
    return replace(new_model, bundle=write_bundle(new_model.bundle, output_path))
