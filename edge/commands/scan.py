"""`edge-daemon scan`: runs the daemon's detector on recorded files, and prints the records."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from edge.commands import common, site_options
from edge.core.cpu import count_usable_cores
from edge.core.errors import DasedgeError, require_extra
from edge.core.files import ensure_writable
from edge.core.records import Record
from edge.core.table_cells import TableLocale
from edge.model.loading import DEFAULT_MODEL, MODEL_REQUIRED_MESSAGE, Model, load_model
from edge.outputs.terminal import format_warning, print_record
from edge.pipeline.site_context import SiteContext
from edge.recordings.recording import FileOptions
from edge.scan.scan import Scan
from edge.scan.scores_file import write_scores
from edge.scan.site_scan import load_past_permits, load_past_suppressions, merge_scan_reports
from edge.site.loading import load_site
from edge.storage.baseline_store import read_baseline
from edge.storage.state_directory import get_state_directory, get_user_directory

# The text output names at most this many of the files that fail for the same reason.
MAX_SIMILAR_FAILURES_SHOWN = 3
# A plot shows the first few of this many streams that can be analysed.
PLOT_CANDIDATE_STREAMS = 32


@click.command(cls=common.Command)
@click.argument("paths", nargs=-1, required=True, metavar="FILE|DIR...")
@click.option(
    "--site",
    "site_file",
    type=common.PATH,
    metavar="SITE.toml",
    help="Use this site's models, distances, zones and schedules. Schedules apply according to "
    "the files' timestamps.",
)
@site_options.state_option
@common.make_model_option(None, common.MODEL_HELP)
@common.file_rate_option
@common.spacing_option
@common.carries_option
@common.dataset_option
@common.add_locale_options
@click.option(
    "--continuous/--separate",
    "is_continuous",
    default=None,
    help="Concatenate all files, by start time or else in the given order; or scan each on its "
    "own. Default: join the files whose timestamps are consecutive.",
)
@click.option(
    "--workers",
    "worker_count",
    type=click.IntRange(1, 1024),
    help="The number of worker processes. Default: one for each core.",
)
@click.option(
    "--scheduler",
    "scheduler_address",
    metavar="ADDRESS",
    help="Run the scan on the Dask cluster whose scheduler has this address.",
)
@click.option(
    "--plot",
    "plot_path",
    type=common.FILE_PATH,
    help="Write a plot of the levels, alarms and scores to this file.",
)
@click.option(
    "--scores",
    "scores_path",
    type=common.FILE_PATH,
    metavar="FILE.npz",
    help="Write the scores of every window to this file.",
)
@click.option(
    "--updates",
    "should_print_updates",
    is_flag=True,
    help="Print each alarm's start, updates and end, instead of one line. JSON always has them.",
)
@common.json_option
def scan(
    paths: tuple[str, ...],
    site_file: Path | None,
    state: Path | None,
    model: str | None,
    is_continuous: bool | None,
    worker_count: int | None,
    scheduler_address: str | None,
    plot_path: Path | None,
    scores_path: Path | None,
    dataset: str | None,
    locale: TableLocale,
    should_print_updates: bool,
    as_json: bool,
    **feed_overrides: Any,
) -> None:
    """Find alarms in recordings. The exit status is 1 if any file could not be analysed."""
    # The output paths are checked first, because the scan can take a long time.
    if plot_path:
        with require_extra("files", "--plot"):
            from edge.plots.scan import plot_scan
        ensure_writable(plot_path)
    if scores_path:
        _validate_scores_path(scores_path, paths)

    if site_file:
        models, options, site_context = _load_site_inputs(
            site_file,
            state_directory=state,
            model=model,
            dataset=dataset,
            feed_overrides=feed_overrides,
        )
    elif model is None and feed_overrides["spacing_m"]:
        raise DasedgeError(MODEL_REQUIRED_MESSAGE)
    else:
        models = [load_model(model or DEFAULT_MODEL)]
        options = FileOptions(**feed_overrides, dataset=dataset)
        site_context = None
    if scores_path and len(models) > 1:
        raise DasedgeError(
            f"--scores requires one model, but the site has {len(models)}; choose one with --model"
        )
    for loaded_model in models:
        common.warn_if_simulated(loaded_model)
        if loaded_model.manifest.warning:
            click.echo(format_warning(loaded_model.manifest.warning), err=True)

    alarm_ids = itertools.count(1)
    scans = [
        Scan(
            loaded_model,
            paths,
            options._replace(locale=locale),
            is_continuous=is_continuous,
            worker_count=worker_count or count_usable_cores(),
            scheduler_address=scheduler_address,
            cache_directory=get_user_directory("XDG_CACHE_HOME", ".cache"),
            on_progress=common.ProgressPrinter("Scanned"),
            is_default_model=not (model or site_file),
            site_context=site_context,
            alarm_ids=alarm_ids,
            should_keep_scores=bool(scores_path),
            plotted_stream_count=PLOT_CANDIDATE_STREAMS if plot_path else 0,
        )
        for loaded_model in models
    ]
    common.install_stop_handlers(*(model_scan.stop for model_scan in scans))
    has_failures, ended_alarms = _print_records(
        merge_scan_reports(scans),
        as_json=as_json,
        should_print_updates=as_json or should_print_updates,
        should_collect_alarms=bool(plot_path),
    )

    resumed_task_count = sum(model_scan.resumed_task_count for model_scan in scans)
    if resumed_task_count:
        click.echo(f"Resumed after {resumed_task_count:,} task(s) of an unfinished scan", err=True)
    streams = scans[0].streams
    if site_context and any(parts[0].info.start_ns is None for parts in streams):
        click.echo("Note: in files without timestamps, every zone is armed", err=True)

    if plot_path:
        plot_scan(scans, ended_alarms, models, site_context, plot_path)
    if scores_path and not scans[0].is_interrupted:
        write_scores(models[0], scans[0], site_context, scores_path)
    sys.exit(1 if has_failures else 0)


def _validate_scores_path(scores_path: Path, input_paths: Iterable[str]) -> None:
    is_input = scores_path.exists() and any(
        Path(path).exists() and scores_path.samefile(path) for path in input_paths
    )
    if is_input:
        raise DasedgeError(f"--scores would overwrite {scores_path}, which is being scanned")
    ensure_writable(scores_path)


def _load_site_inputs(
    site_file: Path,
    state_directory: Path | None,
    model: str | None,
    dataset: str | None,
    feed_overrides: dict[str, Any],
) -> tuple[list[Model], FileOptions, SiteContext]:
    """Return the site's models, file options and context, after applying the command's options."""
    settings = site_options.resolve_site_settings(
        site_file, state=state_directory, models=(model,) if model else (), **feed_overrides
    )
    site = load_site(settings)
    state_directory = get_state_directory(site.settings)
    site_context = SiteContext(
        site=site.settings,
        route=site.route,
        suppressions=load_past_suppressions(state_directory),
        permits=load_past_permits(state_directory),
        baseline=read_baseline(state_directory),
    )
    options = FileOptions.from_feed(site.settings.feed, dataset)
    return list(site.models.values()), options, site_context


def _print_records(
    records: Iterable[Record],
    as_json: bool,
    should_print_updates: bool,
    should_collect_alarms: bool,
) -> tuple[bool, list[Record]]:
    """Print `records`. The text output replaces repeated failures with their count.

    Returns:
        Whether any file was not analysed, and the `end` record of each alarm. The list is empty
        unless `should_collect_alarms` is true.
    """
    failure_counts_by_reason = Counter[str]()
    omitted_count = 0
    ended_alarms = []
    for record in records:
        if record.get("kind") == "not_analysed":
            # A message includes the file's name and measured values, which vary between files.
            reason = re.sub(r"\d[\d,.]*", "", record["message"].replace(record["file"], ""))
            failure_counts_by_reason[reason] += 1
            if failure_counts_by_reason[reason] > MAX_SIMILAR_FAILURES_SHOWN and not as_json:
                omitted_count += 1
                continue
        elif record["type"] == "summary" and omitted_count:
            click.echo(f"{omitted_count:,} more file(s) failed in the same way; --json names each")

        if should_collect_alarms and record["type"] == "alarm" and record["state"] == "end":
            ended_alarms.append(record)
        if record["type"] != "alarm" or should_print_updates:
            print_record(record, as_json)
        elif record["state"] == "end":
            # The final report has the whole extent, and `notify` gives it the heading of an alarm.
            print_record(record | {"notify": True}, as_json)
    return bool(failure_counts_by_reason), ended_alarms
