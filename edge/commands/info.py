"""`edge-daemon info`: prints the metadata of recordings and bundles, as dasedge interprets it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict

from edge.commands import common
from edge.core.clock import format_utc_time
from edge.core.errors import MissingRateError
from edge.core.records import Record
from edge.core.table_cells import TableLocale
from edge.core.text import escape_unprintable
from edge.model.loading import BUNDLE_SUFFIX, list_shipped_models, load_model
from edge.recordings.channel_files import merge_channel_files
from edge.recordings.discovery import resolve_recording_paths
from edge.recordings.grouping import group_into_streams
from edge.recordings.readers import open_recording
from edge.recordings.recording import FileOptions, RecordingInfo
from edge.site.site_file import read_site

# A file without a sample rate is opened at this rate to obtain its shape. The rate is not printed.
PLACEHOLDER_RATE_HZ = 1000


@click.command(cls=common.Command)
@click.argument("paths", nargs=-1, required=True, type=common.PATH, metavar="FILE|DIR|MODEL...")
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@common.add_locale_options
@click.option(
    "--site",
    "site_file",
    type=common.PATH,
    metavar="SITE.toml",
    help="A site file whose [feed] table describes raw binary files.",
)
@common.json_option
def info(
    paths: tuple[Path, ...],
    dataset: str | None,
    locale: TableLocale,
    site_file: Path | None,
    as_json: bool,
    **feed_overrides: Any,
) -> None:
    """Describe a recording, a directory of recordings, or a bundle."""
    if site_file:
        options = FileOptions.from_feed(read_site(site_file, feed=feed_overrides).feed, dataset)
    else:
        options = FileOptions(**feed_overrides, dataset=dataset)
    options = options._replace(locale=locale)

    for path in paths:
        if _is_bundle(path):
            descriptions = [_describe_bundle(path)]
        else:
            descriptions = _describe_recordings(path, options)
        for fields in descriptions:
            click.echo(
                json.dumps({"type": "info", **fields}) if as_json else _format_fields(fields)
            )


def _is_bundle(path: Path) -> bool:
    """Return whether `path` is a bundle file, or a shipped model's name and not an actual path."""
    if path.suffix == BUNDLE_SUFFIX:
        return True
    return str(path) in list_shipped_models() and not path.exists()


def _format_fields(fields: Record) -> str:
    lines = (f"{name}: {_format_value(value)}" for name, value in fields.items())
    return "\n".join(map(escape_unprintable, lines))


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        return "; ".join(map(_format_value, value)) or "none"
    if isinstance(value, float):
        return str(round(value, 4))
    return "unknown" if value is None else str(value)


def _describe_bundle(path: Path) -> Record:
    model = load_model(str(path))
    manifest = model.manifest
    return {
        "file": str(path),
        "model": manifest.name,
        "model_id": model.model_id,
        "made": manifest.creation_date or None,
        "trained_on": manifest.trained_on.data,
        "simulated_model": manifest.trained_on.simulated,
        "min_rate_hz": manifest.front_end.min_rate_hz,
        "thresholds": manifest.thresholds,
        "taught_places": [
            f"{first_channel} to {last_channel}"
            for first_channel, last_channel in manifest.site_head_ranges
        ],
        "place_thresholds": [asdict(threshold) for threshold in manifest.channel_thresholds],
    }


def _describe_recordings(path: Path, options: FileOptions) -> list[Record]:
    """Describe a directory as one recording if its files form one stream, or else each file."""
    file_infos: list[RecordingInfo] = []
    paths_without_rate: set[Path] = set()
    file_paths = resolve_recording_paths(path, should_include_raw=bool(options.layout))
    for file_path in merge_channel_files(file_paths):
        try:
            file_infos.append(open_recording(file_path, options).info)
        except MissingRateError:
            placeholder_options = options._replace(rate_hz=PLACEHOLDER_RATE_HZ)
            file_infos.append(open_recording(file_path, placeholder_options).info)
            paths_without_rate.add(file_path)

    if path.is_dir() and not any(file_info.is_evidence for file_info in file_infos):
        (parts, *other_streams), join_faults = group_into_streams(file_infos, options)
        if not other_streams and all(fault["kind"] == "gap" for fault in join_faults):
            merged_info = _merge_file_infos(path, parts[0].info, file_infos)
            gap_count = len(join_faults) + sum(kind == "gap" for kind, _ in merged_info.faults)
            fields = _describe_recording(merged_info, is_rate_known=not paths_without_rate)
            return [fields | {"files": len(file_infos), "gaps": gap_count}]

    return [
        _describe_recording(file_info, is_rate_known=file_info.path not in paths_without_rate)
        for file_info in file_infos
    ]


def _merge_file_infos(
    directory: Path, first_info: RecordingInfo, file_infos: list[RecordingInfo]
) -> RecordingInfo:
    """Return `first_info` with the total counts, faults and distinct notes of `file_infos`."""
    notes = (note for file_info in file_infos for note in file_info.notes)
    return replace(
        first_info,
        path=directory,
        sample_count=sum(file_info.sample_count for file_info in file_infos),
        missing_sample_count=sum(file_info.missing_sample_count for file_info in file_infos),
        faults=tuple(fault for file_info in file_infos for fault in file_info.faults),
        notes=tuple(dict.fromkeys(notes)),
    )


def _describe_recording(recording: RecordingInfo, is_rate_known: bool) -> Record:
    start_ns = recording.start_ns
    return {
        "file": str(recording.path),
        "format": recording.format,
        "channels": recording.channel_count,
        "samples": recording.sample_count - recording.missing_sample_count,
        "samples_lost": recording.missing_sample_count,
        "rate_hz": recording.rate_hz if is_rate_known else None,
        "duration_s": recording.sample_count / recording.rate_hz if is_rate_known else None,
        "spacing_m": recording.spacing_m,
        "first_position_m": recording.compute_position_m(0),
        "last_position_m": recording.compute_position_m(recording.channel_count - 1),
        "marks": [
            {"channel": channel, "position_m": position_m}
            for channel, position_m in recording.marks
        ],
        "start_time": None if start_ns is None else format_utc_time(start_ns / 1e9),
        "carries": recording.carries,
        "dataset": recording.dataset,
        "notes": [*recording.notes, *(message for _, message in recording.faults)],
    }
