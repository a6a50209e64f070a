"""Select the benchmark parts that apply to each kind of model.

A part is a function that returns rows of results, and its name is a value of `edge-bench --only`.
A part does no work, and imports no optional dependency, until it is called.
"""

import importlib.util
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from bench import user_model
from bench.events import speed as events_speed
from bench.events.quality import measure_event_classification
from bench.harness.rows import Row
from bench.harness.stages import measure_stages
from bench.harness.timed_models import TimedModel
from bench.health.silent_failures import run_fault_scenarios
from bench.health.soak import run_line_soak_test, run_sensor_soak_test
from bench.papers.wpd_cascade import measure_cascade
from bench.perimeter import live as line_live
from bench.perimeter import quality as line_quality
from bench.perimeter import speed as line_speed
from bench.perimeter.channel_pooling import measure_channel_pooling
from bench.perimeter.operation_counts import count_operations_per_sample
from bench.perimeter.vehicles import measure_vehicles
from bench.tunnel import speed as point_speed
from bench.tunnel.live import measure_live_daemon, measure_outage_latency
from bench.tunnel.machines import measure_machinery_detection
from bench.tunnel.quality import measure_clip_accuracy
from bench.tunnel.workload import Workload
from calibration.data.clips import load_clips, simulate_site_clips
from calibration.data.layouts import read_split
from edge import Model
from edge.core.errors import DataError, StreamError, require_extra
from edge.model.loading import StreamingModel

# The seed is far from those that training uses, so the simulated sites are held out.
SIMULATED_SEED = 1_000_003
SIMULATED_SITE_COUNT = 25
DATA_SUBDIRECTORIES = {"tunnel": "taps", "teresnet-paper": "taps", "events": "bjtu/das_data"}
"""The subdirectory of `--data` that each model reads, if `--model` is not given."""
EXTRA_BY_MODULE = {
    "perimeter.field": "field",
    "perimeter.archive": "files",
    "perimeter.directory": "files",
    "perimeter.history": "files",
    "perimeter.scan": "dev",
    "tunnel.console": "dev",
}
"""The package extra that each lazily imported module needs. The others need `export`."""

BenchmarkParts = dict[str, Callable[[], Iterable[Row]]]
"""Maps each part's name to the function that runs it, in the order in which the parts run."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchJob:
    """One model to benchmark, with the command-line options that its parts need."""

    timed_model: TimedModel
    data_directory: Path | None
    """The directory of real recordings, or None to simulate all signals."""
    rate_hz: float | None
    """The sample rate of recordings whose files do not contain it."""
    scale: float
    """The workload as a fraction of the full workload."""
    soak_hours: float
    """The duration of the soak test's stream, or 0 for no soak test."""
    output_directory: Path | None
    recipe_overrides: tuple[str, ...] = ()
    """Recipe settings in the form KEY=VALUE, for the `ablations` part."""

    @property
    def model(self) -> Model:
        """The loaded model."""
        return self.timed_model.model

    def require_directories(self) -> tuple[Path, Path]:
        """Return `data_directory` and `output_directory`, or raise DataError if either is None."""
        if self.data_directory is None or self.output_directory is None:
            raise DataError(
                "this part trains bundles, so it needs --data for the recordings and --out for "
                "the bundles"
            )
        return self.data_directory, self.output_directory


def build_benchmark_parts(job: BenchJob) -> BenchmarkParts:
    """Return every part that applies to `job`. All models have `stages` and `peers`."""
    model_parts = _build_model_parts(job)
    compare_model_with_peers = model_parts.pop("peers", None)

    def compare_with_peers() -> Iterator[Row]:
        if job.timed_model.is_user_model:
            yield from user_model.compare_runtimes(job.timed_model)
            return
        if not _has_peer_libraries():
            return
        yield from _import_and_run("papers.peers:compare_network_runtimes", job.timed_model)
        if compare_model_with_peers:
            yield from compare_model_with_peers()

    return {
        "stages": partial(measure_stages, job.timed_model),
        "peers": compare_with_peers,
        **model_parts,
    }


def select_user_parts(
    job: BenchJob, selected_parts: Collection[str], required_parts: Collection[str]
) -> BenchmarkParts:
    """Return those of `selected_parts` that apply to a user's model, and log why the others do not.

    The returned parts yield rows without targets. A part that lacks only an option, such as
    `--data`, is omitted without a message, as it is for a shipped model.

    Raises:
        DataError: One of `required_parts` lacks an option.
    """
    manifest = job.model.manifest
    # These are the parts that the model has if every option is given.
    model_part_names = set(build_benchmark_parts(replace(job, data_directory=Path(), soak_hours=1)))
    parts = build_benchmark_parts(job)
    names_by_reason: dict[str, list[str]] = {}
    for name in sorted(selected_parts):
        reason = user_model.REASON_BY_PROJECT_PART.get(name)
        if reason is None and name not in model_part_names:
            front_end_kind = manifest.front_end.__struct_config__.tag
            reason = f"not defined for a model with the {front_end_kind} front end"
        if reason is None and name in parts:
            has_data = job.data_directory is not None
            reason = user_model.find_skip_reason(name, manifest, has_data=has_data)
        elif reason is None and name in required_parts:
            raise DataError(f"--only {name} needs {'--soak-hours' if name == 'soak' else '--data'}")
        if reason:
            names_by_reason.setdefault(reason, []).append(name)
            parts.pop(name, None)

    for reason, names in names_by_reason.items():
        user_model.log_skip(", ".join(names), reason)
    return {name: partial(_run_user_part, name, run_part) for name, run_part in parts.items()}


def _run_user_part(part_name: str, run_part: Callable[[], Iterable[Row]]) -> list[Row]:
    """Return the rows of `run_part` without targets, or no rows if the model rejects its stream."""
    try:
        return [row.without_target() for row in run_part()]
    except StreamError as error:
        user_model.log_skip(part_name, user_model.describe_stream_error(error))
        return []


def _import_and_run(target: str, *arguments: object, **options: object) -> Iterable[Row]:
    """Call `target`, which has the form "module:function" relative to the `bench` package.

    The import is deferred until the call, because the module needs a package extra.
    """
    module_name, _, function_name = target.partition(":")
    extra = EXTRA_BY_MODULE.get(module_name, "export")
    part_name = module_name.rpartition(".")[2]
    with require_extra(extra, f"The {part_name} part"):
        module = import_module(f"bench.{module_name}")
        return getattr(module, function_name)(*arguments, **options)


@cache
def _has_peer_libraries() -> bool:
    """Return whether PyTorch is installed. The result is cached, so the warning appears once."""
    if importlib.util.find_spec("torch") is None:
        log.warning("Skipped the peers part, which needs the 'peers' or 'export' extra")
        return False
    return True


def _build_model_parts(job: BenchJob) -> BenchmarkParts:
    """Return the parts that are specific to the kind of `job.model`."""
    manifest = job.model.manifest
    if not job.timed_model.is_trained:
        return _build_paper_recipe_parts(job)
    if manifest.front_end.__struct_config__.tag == "wavelet-tiles":
        return {"speed": partial(measure_cascade, job.model, job.scale)}
    if manifest.tracking.exclusive:
        return _build_event_parts(job)
    if manifest.tracking.is_line:
        return _build_line_parts(job)
    return _build_point_sensor_parts(job)


def _build_paper_recipe_parts(job: BenchJob) -> BenchmarkParts:
    parts: BenchmarkParts = {
        "peers": partial(_import_and_run, "papers.peers:compare_front_ends", job.timed_model)
    }
    if job.timed_model.name == "teresnet-paper" and job.data_directory:
        parts["ablations"] = lambda: _import_and_run(
            "papers.ablations:run_ablations", job.data_directory, job.recipe_overrides
        )
    return parts


def _build_line_parts(job: BenchJob) -> BenchmarkParts:
    model = job.model
    model_name = job.timed_model.name
    scale = job.scale
    has_peer = not job.timed_model.is_user_model

    parts: BenchmarkParts = {}
    if isinstance(model, StreamingModel):
        parts |= {
            "peers": partial(line_speed.compare_with_peers, model),
            "scan": partial(
                _import_and_run, "perimeter.scan:measure_file_scan", model, scale, has_peer=has_peer
            ),
            "work": partial(count_operations_per_sample, model),
            "choice": partial(measure_channel_pooling, model, scale),
            "drills": partial(run_fault_scenarios, model_name, is_line=True, scale=scale),
            "rotation": lambda: _import_and_run(
                "perimeter.rotation:run_cross_validation", *job.require_directories(), scale
            ),
            "history": lambda: _import_and_run(
                "perimeter.history:measure_history_cost", model_name, job.data_directory, scale
            ),
            "learning": lambda: _import_and_run(
                "perimeter.learning:measure_verdict_learning", *job.require_directories(), scale
            ),
        }
    if job.data_directory:
        parts["street"] = lambda: _import_and_run(
            "perimeter.street:measure_street_detection", model, job.data_directory, scale
        )
        parts["scenes"] = lambda: _import_and_run(
            "perimeter.scenes:measure_scene_detection", model, job.data_directory, scale
        )
        parts["railway"] = lambda: _import_and_run(
            "perimeter.railway:measure_railway", model, job.data_directory, scale
        )
        parts["traffic"] = lambda: _import_and_run(
            "perimeter.real_traffic:measure_real_traffic", model, job.data_directory
        )
        parts["nuisances"] = lambda: _import_and_run(
            "perimeter.nuisances:measure_nuisance_alarms", model, job.data_directory, scale
        )

    parts["quality"] = partial(line_quality.measure_simulated_detection, model, scale)
    if model.manifest.front_end.can_track_vehicles:
        parts["vehicles"] = partial(measure_vehicles, model, scale)
    parts["quiet"] = partial(line_quality.measure_quiet_line_alarms, model, scale)
    parts["speed"] = partial(line_speed.measure_scaling, model, scale)
    parts["live"] = partial(line_live.measure_live_daemon, model_name, scale, has_peer=has_peer)
    if job.soak_hours:
        parts["soak"] = partial(run_line_soak_test, model_name, job.soak_hours)
    parts["field"] = partial(
        _import_and_run, "perimeter.field:measure_deployment_overhead", model_name, scale
    )
    parts["directory"] = partial(
        _import_and_run, "perimeter.directory:measure_directory_feed", model_name, model, scale
    )
    parts["archive"] = partial(
        _import_and_run, "perimeter.archive:measure_archive_scan", model_name, scale
    )
    return parts


def _build_event_parts(job: BenchJob) -> BenchmarkParts:
    return {
        "rotation": lambda: _import_and_run(
            "events.rotation:run_cross_validation", job.model, *job.require_directories()
        ),
        "peers": partial(events_speed.compare_with_peers, job.model, job.scale),
        "quality": partial(
            measure_event_classification, job.model, job.data_directory, job.rate_hz, job.scale
        ),
        "speed": partial(events_speed.measure_scaling, job.model, job.scale),
    }


def _build_point_sensor_parts(job: BenchJob) -> BenchmarkParts:
    model = job.model
    model_name = job.timed_model.name
    scale = job.scale

    @cache
    def get_workload() -> Workload:
        return _load_point_sensor_workload(job)

    parts: BenchmarkParts = {}
    if isinstance(model, StreamingModel):
        parts |= {
            "machines": lambda: measure_machinery_detection(model, get_workload(), scale),
            "drills": partial(run_fault_scenarios, model_name, is_line=False, scale=scale),
            "rotation": lambda: _import_and_run(
                "tunnel.rotation:run_cross_validation", model, *job.require_directories()
            ),
        }
    parts |= {
        "console": partial(_import_and_run, "tunnel.console:measure_console_latency", model_name),
        "peers": lambda: point_speed.compare_with_peers(model, get_workload(), scale),
        "quality": lambda: measure_clip_accuracy(model, get_workload()),
        "speed": lambda: point_speed.measure_scaling(model, get_workload(), scale),
        "live": lambda: measure_live_daemon(model_name, model, get_workload(), scale),
        "field": lambda: measure_outage_latency(model_name, model, get_workload(), scale),
    }
    if job.soak_hours:
        parts["soak"] = lambda: run_sensor_soak_test(
            model_name, model, get_workload(), job.soak_hours
        )
    return parts


def _load_point_sensor_workload(job: BenchJob) -> Workload:
    """Load the test split of `job.data_directory`, or simulate clips if there is no directory."""
    front_end = job.model.manifest.front_end
    labels = job.model.manifest.labels
    if job.data_directory is None:
        clips = simulate_site_clips(SIMULATED_SEED, front_end, SIMULATED_SITE_COUNT)
        data_description = "simulated"
    else:
        clips = load_clips(read_split(job.data_directory, "test"), front_end, job.rate_hz)
        data_description = "real"

    threat_clip_count = sum(not clip.labels.isdisjoint(labels) for clip in clips)
    if not 0 < threat_clip_count < len(clips):
        raise DataError(
            f"--data: {threat_clip_count} of the {len(clips)} clips in test/ are labelled "
            f"{' or '.join(labels)}; expected clips both with and without such a label"
        )
    return Workload(clips, front_end.rate_hz, data_description)
