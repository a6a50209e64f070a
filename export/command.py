"""The `edge-export` command, which opens the data, runs the export and writes its files.

Modules that need PyTorch are imported inside `main`. `--help` therefore works without the `export`
extra, and a missing extra is reported as a one-line error.
"""

import logging
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from calibration.comparison.commands import spots_option
from calibration.data.background import open_background
from calibration.data.inventory import Inventory, build_inventory
from calibration.data.layouts import DataSet, merge_data_sets, open_data_set
from calibration.data.time_partitions import split_long_files
from edge.commands import common
from edge.commands.common import FILE_PATH, PATH
from edge.core.errors import DataError, require_extra
from edge.core.files import ensure_writable, open_atomic, write_text
from edge.front_ends.base import FrontEnd
from edge.model.bundle import write_bundle
from edge.recordings.recording import FileOptions
from edge.recordings.registry import find_format_by_suffix

# The recipes that an error message lists for each recipe-specific option. `Task.supported_options`
# determines which options are accepted.
RECIPES_BY_OPTION = {
    "background": "tunnel, perimeter and events",
    "from": "tunnel, perimeter and events",
    "sounds": "perimeter and events",
    "try-band": "wpd-paper",
}


@click.command(cls=common.Command, context_settings={"max_content_width": 100})
@click.argument("recipe_name_or_path", metavar="RECIPE")
@click.option(
    "--data",
    "data_directories",
    type=PATH,
    metavar="DIR",
    multiple=True,
    help="A directory of labelled recordings. Repeat the option to train on several data sets.",
)
@click.option(
    "--sounds",
    "sounds_directory",
    type=PATH,
    metavar="DIR",
    help="For perimeter and events: a directory of public recordings to mix into the simulated "
    "examples.",
)
@click.option(
    "--background",
    "background_path",
    type=PATH,
    metavar="PATH",
    help="A threat-free recording of the site, as a file or a directory. Training adds simulated "
    "threats to it.",
)
@click.option(
    "--from",
    "base_bundle_name_or_path",
    metavar="BUNDLE",
    help="The bundle to fine-tune: a shipped model's name, or the path of a bundle.",
)
@click.option(
    "--weights",
    "weights_path",
    type=FILE_PATH,
    help="Trained weights for the recipe's network, which replace the training: a PyTorch "
    "state_dict, a safetensors or .npz file, or a bundle.",
)
@click.option(
    "--onnx",
    "onnx_path",
    type=FILE_PATH,
    help="A trained ONNX graph, which replaces the recipe's network and the training.",
)
@spots_option
@click.option(
    "--out",
    "output_path",
    type=FILE_PATH,
    required=True,
    help="The path of the bundle to write. The .onnx and .tflite graphs and the .html report are "
    "written beside it.",
)
@common.file_rate_option
@common.spacing_option
@common.dataset_option
@click.option(
    "--seed",
    type=click.IntRange(0),
    help="The random seed, which overrides the recipe's training.seed.",
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a recipe key, in TOML syntax: --set 'network.dilations=[1,1,1]'. Repeat the "
    "option to override several keys.",
)
@click.option(
    "--try-band",
    "trial_bands",
    type=click.IntRange(0),
    multiple=True,
    metavar="N",
    help="For wpd-paper: also train a network on wavelet band N alone, and report its accuracy. "
    "Repeat the option to try several bands.",
)
def main(
    recipe_name_or_path: str,
    data_directories: tuple[Path, ...],
    sounds_directory: Path | None,
    background_path: Path | None,
    base_bundle_name_or_path: str | None,
    weights_path: Path | None,
    onnx_path: Path | None,
    spots: int,
    output_path: Path,
    rate_hz: float | None,
    spacing_m: float | None,
    dataset: str | None,
    seed: int | None,
    overrides: tuple[str, ...],
    trial_bands: tuple[int, ...],
) -> None:
    """Train RECIPE, and write an int8 bundle and its report.

    RECIPE is tunnel, perimeter, events, teresnet-paper, wpd-paper, aecnn-paper or the path of a
    TOML file. If no recordings are given, training uses the simulator. With --weights or --onnx,
    the data is used only to quantise the network, to set its thresholds and to score it.
    """
    logging.basicConfig(format="%(message)s")
    logging.getLogger("export").setLevel(logging.INFO)
    with require_extra("export", "edge-export"):
        from export.base_bundle import apply_base_bundle
        from export.build import build_export
        from export.importing import NetworkFile
        from export.report.page import render_report
        from export.site_training import compare_with_base_model, write_bundle_if_sensitive
        from export.tasks.base import Job
        from export.tasks.registry import get_task_type, load_recipe

    if seed is not None:
        overrides = (*overrides, f"training.seed={seed}")
    recipe = load_recipe(recipe_name_or_path, overrides)
    if data_directories and sounds_directory:
        raise DataError("give --data or --sounds, not both")

    network_path = weights_path or onnx_path
    if network_path and (base_bundle_name_or_path or trial_bands or (weights_path and onnx_path)):
        raise DataError("--weights and --onnx exclude each other, --from and --try-band")
    if network_path and not network_path.is_file():
        raise DataError(f"{network_path}: no such file")

    supported_options = get_task_type(recipe).supported_options
    option_values = {
        "background": background_path,
        "from": base_bundle_name_or_path,
        "sounds": sounds_directory,
        "try-band": trial_bands,
    }
    for option_name, value in option_values.items():
        if value and option_name not in supported_options:
            raise DataError(
                f"--{option_name} is for {RECIPES_BY_OPTION[option_name]}, and not for "
                f"{recipe_name_or_path}"
            )
    ensure_writable(output_path)

    background = None
    if background_path:
        file_options = FileOptions(rate_hz, spacing_m, dataset=dataset)
        background = open_background(background_path, file_options)
    # With --background, the file options may describe only the background. Clips store their own
    # rate and spacing, which are allowed to differ from the options.
    allows_other_metadata = background is not None
    data_sets = [
        open_data_set(directory, rate_hz, spacing_m, allows_other_metadata, dataset)
        for directory in data_directories
    ]
    inventory = None
    if data_sets:
        inventory = _build_and_print_inventory(merge_data_sets(data_sets), recipe.front_end)

    job = Job(
        output_path=output_path,
        inventory=inventory,
        background=background,
        sounds_directory=sounds_directory,
        trial_bands=trial_bands,
        network_file=NetworkFile(network_path, is_onnx=bool(onnx_path)) if network_path else None,
    )
    if onnx_path and onnx_path.resolve() == job.get_sibling_path(".onnx").resolve():
        raise DataError(f"--out {output_path} would overwrite {onnx_path}; give another name")
    if "from" in supported_options and not network_path:
        recipe, job = apply_base_bundle(recipe, job, base_bundle_name_or_path)
    if job.inventory and not job.base_bundle:
        if background and not network_path:
            raise DataError(
                "--data together with --background needs a bundle to fine-tune; give --from, or "
                "use a shipped recipe without changing its front end, network or targets"
            )
        partitioned_data_set = split_long_files(job.inventory)
        job = replace(job, inventory=replace(job.inventory, data_set=partitioned_data_set))

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch_directory = Path(scratch_name)
        result = build_export(recipe, job, scratch_directory)
        # A bundle's ID is derived from its file, and the comparison and the report show that ID.
        bundle = write_bundle(result.bundle, scratch_directory / "new.dasedge")
        result = result._replace(bundle=bundle)

        comparison = compare_with_base_model(result.task.job, bundle, spots)
        if comparison:
            click.echo(f"{comparison}\n")

        write_bundle_if_sensitive(job, bundle, comparison)
        for suffix, graph in ((".onnx", result.onnx), (".tflite", bundle.tflite)):
            with open_atomic(job.get_sibling_path(suffix)) as file:
                file.write(graph)
        report_path = job.get_sibling_path(".html")
        write_text(report_path, render_report(result, comparison))

    shutil.rmtree(job.checkpoint_directory, ignore_errors=True)
    click.echo(f"Wrote {output_path} ({bundle.model_id}), its .onnx and .tflite, and {report_path}")
    if comparison and comparison.list_regressions():
        click.echo(
            "Warning: the new model performed worse than the base model; see the comparison above",
            err=True,
        )


def _build_and_print_inventory(data_set: DataSet, front_end: FrontEnd) -> Inventory:
    """Inspect the files of `data_set`, and print their summary on standard error."""
    if not data_set.train:
        raise DataError(
            f"{data_set.name}: has a test directory but no training files; expected at least one"
        )

    is_rate_unknown = data_set.rate_hz is None and any(
        find_format_by_suffix(file.path).may_lack_rate for file in data_set.train
    )
    if is_rate_unknown:
        data_set = replace(data_set, rate_hz=front_end.assumed_input_rate_hz)

    inventory = replace(build_inventory(data_set), has_sample_rate=not is_rate_unknown)
    click.echo(inventory, err=True)
    return inventory


if __name__ == "__main__":
    main()
