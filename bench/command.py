"""The `edge-bench` entry point, which runs the selected benchmark parts and reports the results."""

import json
from collections.abc import Collection
from pathlib import Path

import click

from bench.harness.machine import describe_machine, measure_hardware_limits
from bench.harness.results import Results, format_comparison
from bench.harness.stages import report_model_size
from bench.harness.timed_models import PAPER_RECIPES, load_timed_model
from bench.papers.claims import load_papers
from bench.papers.measure import PaperData, evaluate_paper
from bench.suites import (
    DATA_SUBDIRECTORIES,
    BenchJob,
    BenchmarkParts,
    build_benchmark_parts,
    select_user_parts,
)
from edge import DasedgeError
from edge.commands import common
from edge.commands.common import PATH
from edge.core.files import ensure_writable
from edge.core.text import escape_unprintable
from edge.model.loading import list_shipped_models

SUMMARY_PARTS = ("claims",)
DEFAULT_PARTS = ("stages", "peers", *SUMMARY_PARTS)
FULL_PARTS = (
    *DEFAULT_PARTS,
    "work",
    "quality",
    "street",
    "scenes",
    "railway",
    "nuisances",
    "traffic",
    "vehicles",
    "quiet",
    "choice",
    "machines",
    "drills",
    "speed",
    "live",
    "soak",
)
ALL_PARTS = (*FULL_PARTS, "field", "history", "archive", "directory", "scan", "console")
TRAINING_PARTS = ("rotation", "learning", "ablations")
"""The parts that train models. They run only if `--only` names them."""
QUICK_SCALE = 0.1
"""The workload of `--quick`, as a fraction of the full workload."""


@click.command(cls=common.Command, context_settings={"max_content_width": 100})
@click.option(
    "--model",
    "selected_model",
    help="A shipped model's name, a paper's recipe, or the path of a bundle. Default: the three "
    "shipped models and the three papers' recipes. Your own bundle has no targets, and is "
    "compared only with its own network on other runtimes.",
)
@click.option(
    "--details",
    "is_detailed",
    is_flag=True,
    help="Print each paper's table of claims, and time each pipeline stage and the peer libraries.",
)
@click.option(
    "--full",
    "is_full",
    is_flag=True,
    help="Also run the long parts: detection quality, scaling and the live daemon.",
)
@click.option(
    "--quick", "is_quick", is_flag=True, help="Run the long parts with a tenth of their workload."
)
@click.option(
    "--all",
    "should_run_all",
    is_flag=True,
    help="Run the long parts, and also time the outputs, the history, file scans and the console.",
)
@click.option(
    "--only",
    "only_parts",
    type=click.Choice([*ALL_PARTS, *TRAINING_PARTS]),
    multiple=True,
    help="Run only this part. Repeat the option to run several parts.",
)
@click.option(
    "--data",
    "data_directory",
    type=PATH,
    metavar="DIR",
    help="Real recordings for the long parts, in the layout that docs/benchmarks.md describes. "
    "Implies --full.",
)
@click.option(
    "--paper-data",
    "paper_data_directories",
    type=(click.Choice(PAPER_RECIPES), PATH),
    multiple=True,
    metavar="RECIPE DIR",
    help="Train each variant of RECIPE on the paper's data in DIR, and evaluate the paper's "
    "claims. The bundles are saved in --out.",
)
@click.option(
    "--set",
    "recipe_overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a recipe setting, for --paper-data and the ablations part.",
)
@common.file_rate_option
@common.spacing_option
@click.option(
    "--soak-hours",
    type=common.POSITIVE,
    help="Also run a soak test on a stream of this many hours, played faster than real time.",
)
@click.option(
    "--out",
    "output_directory",
    type=PATH,
    metavar="DIR",
    help="Write results.json, figures.md and report.html to this directory.",
)
@click.option(
    "--compare",
    "comparison_paths",
    type=(PATH, PATH),
    help="Print a comparison of two results.json files, and run no benchmark.",
)
@common.json_option
def main(
    selected_model: str | None,
    is_detailed: bool,
    is_full: bool,
    is_quick: bool,
    should_run_all: bool,
    only_parts: tuple[str, ...],
    data_directory: Path | None,
    paper_data_directories: tuple[tuple[str, Path], ...],
    recipe_overrides: tuple[str, ...],
    rate_hz: float | None,
    spacing_m: float | None,
    soak_hours: float | None,
    output_directory: Path | None,
    comparison_paths: tuple[Path, Path] | None,
    as_json: bool,
) -> None:
    """Benchmark the models on this machine, against their targets and the papers' claims."""
    if comparison_paths:
        click.echo(format_comparison(*comparison_paths))
        return
    if paper_data_directories and not output_directory:
        raise DasedgeError("--paper-data needs --out, the directory for the bundles that it trains")
    if output_directory:
        ensure_writable(output_directory / "results.json")

    has_long_parts = any((is_full, is_quick, data_directory, soak_hours, should_run_all))
    is_detailed = any(
        (is_detailed, has_long_parts, only_parts, selected_model, paper_data_directories)
    )
    is_summary_only = not (is_detailed or output_directory or as_json)
    selected_parts = _select_parts(
        only_parts,
        should_run_all=should_run_all,
        has_long_parts=has_long_parts,
        is_summary_only=is_summary_only,
    )

    results = Results(describe_machine())
    if "stages" in selected_parts:
        results.rows["Limits"] = list(measure_hardware_limits())

    model_names = [] if is_summary_only else _list_model_names(selected_model)
    for model_name in model_names:
        model_data_directory = data_directory
        if data_directory and not selected_model:
            model_data_directory = data_directory / DATA_SUBDIRECTORIES.get(model_name, "")
        job = BenchJob(
            timed_model=load_timed_model(model_name),
            data_directory=model_data_directory,
            rate_hz=rate_hz,
            scale=QUICK_SCALE if is_quick else 1,
            soak_hours=soak_hours or 0,
            output_directory=output_directory,
            recipe_overrides=recipe_overrides,
        )
        required_parts = only_parts if selected_model else ()
        _measure_model(job, selected_parts, required_parts, results)

    export_options = _build_export_options(recipe_overrides, rate_hz, spacing_m)
    paper_data_by_recipe = {
        recipe: PaperData(paper_directory, output_directory, export_options)
        for recipe, paper_directory in paper_data_directories
        if output_directory
    }
    for recipe, paper in load_papers().items():
        paper_data = paper_data_by_recipe.get(recipe)
        is_paper_selected = selected_model in (None, recipe, paper.shipped)
        if paper_data or ("claims" in selected_parts and is_paper_selected):
            results.findings[recipe] = evaluate_paper(recipe, paper, paper_data)

    final_machine_state = describe_machine()
    for key in ("temperature", "throttling"):
        results.machine[f"{key}_after"] = final_machine_state[key]

    _print_results(results, is_detailed=is_detailed, as_json=as_json)
    if output_directory:
        results.write_reports(output_directory)
        message = f"Wrote results.json, figures.md and report.html in {output_directory}"
        click.echo(message, err=True)


def _select_parts(
    only_parts: tuple[str, ...],
    *,
    should_run_all: bool,
    has_long_parts: bool,
    is_summary_only: bool,
) -> set[str]:
    """Return the names of the parts to run. A non-empty `only_parts` overrides the flags."""
    if only_parts:
        selected_parts = set(only_parts)
    elif should_run_all:
        selected_parts = set(ALL_PARTS)
    elif has_long_parts:
        selected_parts = set(FULL_PARTS)
    elif is_summary_only:
        selected_parts = set(SUMMARY_PARTS)
    else:
        selected_parts = set(DEFAULT_PARTS)

    if "speed" in selected_parts:
        selected_parts.add("peers")
    return selected_parts


def _list_model_names(selected_model: str | None) -> list[str]:
    if selected_model:
        return [selected_model]
    return [*list_shipped_models(), *PAPER_RECIPES]


def _measure_model(
    job: BenchJob,
    selected_parts: Collection[str],
    required_parts: Collection[str],
    results: Results,
) -> None:
    """Run those of `selected_parts` that apply to `job`, and add their rows to `results`.

    Raises:
        DasedgeError: One of `required_parts` lacks an option, or does not apply to a model of this
            project. For a user's model, a part that does not apply is skipped instead.
    """
    model_name = job.timed_model.name
    if job.timed_model.is_trained:
        common.warn_if_simulated(job.model)
        if job.model.manifest.trained_on.simulated:
            results.simulated_models.add(model_name)

    if job.timed_model.is_user_model:
        parts = select_user_parts(job, selected_parts, required_parts)
        results.has_targets = False
    else:
        parts = build_benchmark_parts(job)
        _validate_parts(required_parts, parts)

    results.rows[model_name] = list(report_model_size(job.timed_model))
    for part_name, run_part in parts.items():
        if part_name not in selected_parts:
            continue
        click.echo(escape_unprintable(f"Measuring {model_name}: {part_name}"), err=True)
        results.rows[model_name] += run_part()
        # A complete run takes hours and a later part may fail, so save the partial results.
        if job.output_directory:
            results.write_reports(job.output_directory)


def _validate_parts(required_parts: Collection[str], available_parts: BenchmarkParts) -> None:
    unavailable_parts = set(required_parts) - {"claims", *available_parts}
    if unavailable_parts:
        raise DasedgeError(
            f"--only {min(unavailable_parts)} is not available with this model and these options; "
            f"expected one of {', '.join(available_parts)}"
        )


def _build_export_options(
    recipe_overrides: tuple[str, ...], rate_hz: float | None, spacing_m: float | None
) -> tuple[str, ...]:
    """Return the options to pass to `edge-export` when it trains on a paper's data."""
    options = [f"--set={override}" for override in recipe_overrides]
    if rate_hz:
        options.append(f"--rate={rate_hz}")
    if spacing_m:
        options.append(f"--spacing={spacing_m}")
    return tuple(options)


def _print_results(results: Results, *, is_detailed: bool, as_json: bool) -> None:
    if as_json:
        click.echo("\n".join(json.dumps(record) for record in results.iter_records()))
        return

    click.echo(results.format_markdown(is_detailed))
    if not is_detailed:
        click.echo("\nAdd --details or --out DIR for the other claims, the stages and the peers.")
