"""The `edge-calibrate` entry point, and its `evaluate` and `bands` commands.

The other commands are defined in `calibration.commissioning` and `calibration.comparison`.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click
import msgspec

from calibration.commissioning.commands import run_acceptance_test, run_tap_test
from calibration.commissioning.report_command import write_period_report
from calibration.comparison.commands import compare_bundles, raise_thresholds
from calibration.data.inventory import build_inventory
from calibration.data.labels import BACKGROUND, LABELS_FILE, LabelledFile
from calibration.data.layouts import open_data_set
from calibration.scoring.evaluate import evaluate, file_cases
from calibration.scoring.predictions import evaluate_with_predictions, write_predictions
from calibration.scoring.score import Score, format_class_name
from calibration.wpd.bands import Band, rank_bands
from calibration.wpd.tiles import (
    TILE_CHANNELS,
    TILE_SAMPLES,
    iter_recorded_tiles,
    iter_simulated_tiles,
)
from edge import Model, load_model
from edge.commands import common
from edge.commands.common import FILE_PATH, PATH
from edge.core.errors import BundleError, DataError, require_extra
from edge.core.files import ensure_writable
from edge.core.records import Record
from edge.core.text import escape_unprintable, format_table
from edge.front_ends.wavelet_base import WaveletFrontEnd
from edge.model.bundle import read_bundle
from edge.model.loading import find_bundle, load_float_model
from edge.model.manifest import Manifest

SIMULATED_TILE_COUNT = 200
MAX_PRINTED_ERRORS = 20


@click.group(
    commands=[
        run_acceptance_test,
        compare_bundles,
        run_tap_test,
        raise_thresholds,
        write_period_report,
    ],
    context_settings={"max_content_width": 100},
)
def main() -> None:
    """Evaluate a model, calibrate it for a site and commission the line, without PyTorch."""


@main.command("evaluate", cls=common.Command)
@click.option(
    "--data",
    "data_directory",
    type=PATH,
    required=True,
    metavar="DIR",
    help="The directory of labelled recordings. If it has a test split, only that is scored.",
)
@common.make_model_option("events")
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@click.option(
    "--predictions",
    "predictions_path",
    type=FILE_PATH,
    metavar="FILE.csv",
    help="Write each example's label, and its float and int8 predictions and scores, to this file.",
)
@common.json_option
def evaluate_bundle(
    data_directory: Path,
    model: str,
    rate_hz: float | None,
    spacing_m: float | None,
    dataset: str | None,
    predictions_path: Path | None,
    as_json: bool,
) -> None:
    """Score a bundle on labelled recordings.

    The recordings are processed by the same detector that the daemon runs.
    """
    if predictions_path:
        _validate_predictions_path(predictions_path)
    loaded_model = common.warn_if_simulated(load_model(model))
    data_set = open_data_set(data_directory, rate_hz, spacing_m, dataset=dataset)
    inventory = build_inventory(replace(data_set, train=[], test=data_set.test or data_set.train))
    test_files = inventory.data_set.test

    notes = inventory.format_notes() + _list_data_set_warnings(loaded_model.manifest, test_files)
    click.echo("\n".join(notes), err=True)

    cases = file_cases(loaded_model, test_files, data_set)
    if predictions_path:
        float_model = _load_float_model_or_warn(loaded_model)
        score, prediction_rows = evaluate_with_predictions(loaded_model, float_model, cases)
        write_predictions(predictions_path, prediction_rows, loaded_model.manifest.labels)
    else:
        score = evaluate(loaded_model, cases)

    if as_json:
        record = _build_evaluation_record(loaded_model, score, inventory.skip_reasons)
        # Unlike the json module, msgspec encodes NaN as null.
        click.echo(msgspec.json.encode(record))
    else:
        _print_score(score)


def _validate_predictions_path(path: Path) -> None:
    """Raise a `DasedgeError` if `path` is not writable, or has the name of a table of labels."""
    if path.name.casefold() == LABELS_FILE:
        raise DataError(
            f"--predictions is {path}, but a data set's labels are read from {LABELS_FILE}; "
            "expected another file name"
        )
    ensure_writable(path)


def _load_float_model_or_warn(model: Model) -> Model | None:
    """Return the float32 model in the bundle of `model`, or print a warning if it has none."""
    assert model.bundle is not None
    try:
        float_model = load_float_model(model.bundle)
        if float_model:
            # A stateful graph is not parsed until it runs.
            float_model.compute_reference_logits(model.bundle.arrays["reference_features"])
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise BundleError(f"{model.model_id}: the float32 network is invalid: {reason}") from error

    if float_model is None:
        warning = (
            f"Warning: the float columns of --predictions are empty, because {model.model_id} has "
            "no float32 network. Export the model again to include one"
        )
        click.echo(escape_unprintable(warning), err=True)
    return float_model


def _list_data_set_warnings(manifest: Manifest, files: Sequence[LabelledFile]) -> list[str]:
    """Describe the groups of `files` that the model was trained on, and the labels it lacks."""
    warnings = []

    training_groups = {file.group for file in files} & set(manifest.trained_on.training_groups)
    if training_groups:
        warnings.append(
            f"Warning: the model was trained on {len(training_groups):,} of these groups"
        )

    file_labels = {label for file in files for label in file.labels}
    unknown_labels = file_labels - {*manifest.labels, BACKGROUND}
    if unknown_labels:
        label_list = escape_unprintable(", ".join(sorted(unknown_labels)))
        warnings.append(f"Labels that the model does not have are scored as harmless: {label_list}")
    return warnings


def _build_evaluation_record(model: Model, score: Score, skip_reasons: Sequence[str]) -> Record:
    class_names, confusion_counts = score.compute_confusion_matrix()
    rates = score.compute_rates()

    class_records = {}
    for class_name, (example_count, precision, recall, f1) in score.compute_class_metrics().items():
        class_records[class_name] = {
            "examples": example_count,
            "precision": precision.value,
            "recall": recall.value,
            "f1": f1.value,
        }

    return {
        "type": "evaluation",
        "model": model.manifest.name,
        "model_id": model.model_id,
        "examples": score.example_count,
        "simulated_model": model.manifest.trained_on.simulated,
        "skipped": skip_reasons,
        **{name: rate.value for name, rate in rates.items()},
        "intervals": {name: (rate.low, rate.high) for name, rate in rates.items()},
        "classes": class_records,
        "confusion": {"classes": class_names, "counts": confusion_counts.tolist()},
        "curve": score.curve.to_records() if score.curve else None,
    }


def _print_score(score: Score) -> None:
    click.echo(format_table(*score.build_class_table()))
    for name, rate in score.compute_rates().items():
        if not math.isnan(rate.value):
            click.echo(f"{name.replace('_', ' ').capitalize()}: {rate}")
    if score.curve:
        click.echo(format_table(*score.curve.build_table()))
    _print_errors(score)


def _print_errors(score: Score) -> None:
    """Print the first `MAX_PRINTED_ERRORS` errors of `score`, and the number of the others."""
    errors = score.list_errors()
    if not errors:
        return
    rows = [
        (error.name, format_class_name(error.expected), format_class_name(error.predicted))
        for error in errors[:MAX_PRINTED_ERRORS]
    ]
    click.echo(f"Errors: {len(errors):,}")
    click.echo(format_table(("Example", "Expected", "Predicted"), rows))
    if omitted_count := len(errors) - len(rows):
        click.echo(f"{omitted_count:,} more error(s) are not shown; --predictions lists them all")


@main.command("bands", cls=common.Command)
@click.option(
    "--data",
    "data_directory",
    type=PATH,
    metavar="DIR",
    help="The directory of labelled recordings. Default: simulated tiles.",
)
@click.option(
    "--target",
    "target_label",
    default="digging",
    show_default=True,
    help="The label to distinguish from all other labels.",
)
@common.make_model_option(
    "perimeter",
    "The shipped model or bundle whose wavelet, decomposition level and sample rate are used.",
)
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@click.option(
    "--plot", "plot_path", type=FILE_PATH, help="Write a plot of the ranking to this PNG file."
)
@common.json_option
def print_band_ranking(
    data_directory: Path | None,
    target_label: str,
    model: str,
    rate_hz: float | None,
    spacing_m: float | None,
    dataset: str | None,
    plot_path: Path | None,
    as_json: bool,
) -> None:
    """Rank wavelet-packet bands by the PSNR of the target class.

    Each band's row also shows the Jensen-Shannon divergence between the distributions of its
    standard deviation in the target's tiles and in all other tiles.
    """
    front_end = read_bundle(find_bundle(model)).manifest.front_end
    if not isinstance(front_end, WaveletFrontEnd):
        raise DataError(
            f"--model {model} has no wavelet front end; expected a model such as perimeter"
        )
    if plot_path:
        with require_extra("files", "--plot"):
            from calibration.wpd.plots import plot_bands

    tile_shape = (TILE_SAMPLES, TILE_CHANNELS)
    if data_directory is None:
        data_set_name = "simulated tiles"
        tiles = iter_simulated_tiles(
            seed=0, tile_count=SIMULATED_TILE_COUNT, rate_hz=front_end.rate_hz, shape=tile_shape
        )
    else:
        data_set = open_data_set(data_directory, rate_hz, spacing_m, dataset=dataset)
        data_set_name = data_set.name
        tiles = iter_recorded_tiles(data_set.train, front_end, tile_shape, data_set)

    click.echo(escape_unprintable(f"Ranking bands on {data_set_name}"), err=True)
    bands = rank_bands(tiles, target_label.casefold(), front_end)
    if plot_path:
        plot_bands(bands, target_label, data_set_name, plot_path)

    # Excluded bands have no rank, and are listed last in frequency order.
    ranked_bands = sorted(bands, key=lambda band: band.rank or len(bands) + band.band)
    if as_json:
        click.echo("\n".join(json.dumps({"type": "band", **asdict(band)}) for band in ranked_bands))
    else:
        click.echo(_format_band_table(ranked_bands, target_label))


def _format_band_table(bands: Sequence[Band], target_label: str) -> str:
    header = (
        "Rank",
        "Band",
        "Path",
        "Hz",
        f"PSNR {escape_unprintable(target_label)}",
        "PSNR others",
        "Divergence",
    )
    rows = [
        (
            str(band.rank or band.exclusion),
            str(band.band),
            band.path,
            f"{band.centre_hz:.1f}",
            f"{band.target_psnr_db:.1f} dB",
            f"{band.other_psnr_db:.1f} dB",
            f"{band.divergence:.3f}",
        )
        for band in bands
    ]
    return format_table(header, rows)
