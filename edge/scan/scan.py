"""Runs one model over recorded files, and yields alarm, fault and summary records.

A scan groups the files into streams, and divides the streams into jobs: whole files, or chunks
(`plan.py`). Workers run the jobs in batches called tasks (`tasks.py`). Each task's results are
saved (`checkpoint.py`) and then converted to records (`stream_reporter.py`).
"""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from edge.core.errors import RecordingError
from edge.core.faults import Fault
from edge.core.records import Record
from edge.core.text import escape_unprintable
from edge.model.loading import Model
from edge.pipeline.site_context import SiteContext
from edge.recordings.channel_files import merge_channel_files
from edge.recordings.clip import is_part_sequence
from edge.recordings.concatenation import RecordingPart, split_into_parts
from edge.recordings.discovery import resolve_recording_paths
from edge.recordings.file_faults import make_failure_record
from edge.recordings.grouping import group_into_streams
from edge.recordings.raw_recording import format_names
from edge.recordings.recording import FileOptions, RecordingInfo
from edge.scan.checkpoint import STATE_TASK_ID_KEY, ScanCheckpoint
from edge.scan.details import DetailRequest
from edge.scan.joining import can_have_start_time, find_consecutive_files, is_feed_recording
from edge.scan.ordered_stage import OrderedStage
from edge.scan.plan import ScanChunk, plan_chunks
from edge.scan.pool import WorkerPool
from edge.scan.stream_reporter import ScanStream, StreamReporter
from edge.scan.tasks import (
    MAX_FILES_PER_TASK,
    ScanJob,
    compute_digest,
    compute_task_id,
    get_continuation_chunk,
    group_into_tasks,
    should_split_file,
    split_into_batches,
)
from edge.scan.worker import ChunkResult, ScanWorker
from edge.scores import MAX_VALUES, ScoreLog

log = logging.getLogger(__name__)


class Scan:
    """One run of a model over files.

    Args:
        model: A model from `load_model`.
        paths: Files, and directories to search recursively.
        options: The metadata that the files do not contain, such as the sample rate.
        is_continuous: True to concatenate all files, and False to scan each separately. By
            default, consecutive files are joined, as are those that `edge-daemon record` writes.
        worker_count: The number of local worker processes.
        scheduler_address: The address of a Dask scheduler to use instead of local processes.
        cache_directory: Where to store the checkpoint. Without it, the scan cannot be resumed.
        on_progress: Called after each task with the fraction of tasks that are complete.
        is_default_model: Whether the user did not choose `model`. If so, files that have a
            channel spacing are rejected.
        site_context: The site whose distances, zones and schedules apply. With a site, the files
            are also concatenated if all have timestamps and none is an evidence clip.
        alarm_ids: The source of alarm ids, which several scans may share. The default counts
            from 1.
        should_keep_scores: Whether `stream_details` holds the scores of every window.
        plotted_stream_count: The number of leading streams whose details include `PlotData`.

    Attributes:
        streams: The parts of each stream that has been analysed.
        stream_details: The details of each of `streams`.
        score_count: The number of scores. If it exceeds `MAX_VALUES`, not all of them are kept.
        is_interrupted: Whether `stop` ended the scan before its last task.
        resumed_task_count: The number of tasks whose results were read from the checkpoint.
    """

    def __init__(
        self,
        model: Model,
        paths: Sequence[str | Path],
        options: FileOptions | None = None,
        is_continuous: bool | None = None,
        *,
        worker_count: int = 1,
        scheduler_address: str | None = None,
        cache_directory: Path | None = None,
        on_progress: Callable[[float], object] = lambda _: None,
        is_default_model: bool = False,
        site_context: SiteContext | None = None,
        alarm_ids: Iterator[int] | None = None,
        should_keep_scores: bool = False,
        plotted_stream_count: int = 0,
    ) -> None:
        assert model.bundle is not None, "model.bundle is None; expected a model from load_model"
        self._front_end = model.manifest.front_end
        if options and options.spacing_m:
            # This rejects an unsupported spacing once, instead of once for each file.
            self._front_end.compute_layout(options.spacing_m)

        self._input_paths = [Path(path) for path in paths]
        self._options = options or FileOptions()
        self._is_continuous = is_continuous
        self._site_context = site_context
        self._worker_count = worker_count
        self._scheduler_address = scheduler_address
        self._on_progress = on_progress

        model_key = hashlib.sha1(msgspec.json.encode(model.manifest) + model.bundle.tflite).digest()
        self._worker = ScanWorker(
            bundle=model.bundle,
            model_key=model_key,
            options=self._options,
            is_default_model=is_default_model,
            site_context=site_context,
            detail_request=DetailRequest(has_scores=should_keep_scores),
        )
        self._worker.cache_model(model)
        self._plotted_stream_count = plotted_stream_count
        self._ordered_stage: OrderedStage | None = None
        self._reporter = StreamReporter(
            model, self._options, site_context, alarm_ids or itertools.count(1)
        )

        checkpoint_key = (
            model_key,
            options,
            is_continuous,
            is_default_model,
            should_keep_scores,
            plotted_stream_count,
            site_context.site if site_context else None,
            [str(path.absolute()) for path in self._input_paths],
        )
        checkpoint_path = None
        if cache_directory:
            checkpoint_path = cache_directory / f"scan-{compute_digest(checkpoint_key)}.jsonl"
        self._checkpoint = ScanCheckpoint(checkpoint_path)

        self._is_stop_requested = False
        self.streams: list[list[RecordingPart]] = self._reporter.analysed_streams
        self.stream_details = self._reporter.stream_details
        self.score_count = 0
        self.is_interrupted = False
        self.resumed_task_count = 0

    def stop(self) -> None:
        """End `iter_reports` after the current task. It is safe to call from a signal handler."""
        self._is_stop_requested = True

    def iter_reports(self) -> Iterator[Record]:
        """Run the scan, and yield its alarm and fault records, followed by one summary record.

        A file that cannot be analysed produces a `not_analysed` fault, and the scan continues.
        """
        paths: list[Path] = []
        for input_path in self._input_paths:
            try:
                paths += resolve_recording_paths(
                    input_path, should_include_raw=bool(self._options.layout)
                )
            except RecordingError as error:
                yield make_failure_record(input_path, error)
        if self._is_continuous is None and len(paths) > 1 and is_part_sequence(paths):
            self._is_continuous = True
        if self._scheduler_address:
            # Dask workers have different working directories.
            paths = [path.absolute() for path in paths]
        if self._is_continuous is not False:
            paths = merge_channel_files(paths)

        with WorkerPool(self._worker_count, self._scheduler_address) as pool:
            info_or_failure_by_path = self._read_planning_info(paths, pool)
            for info_or_failure in info_or_failure_by_path.values():
                if isinstance(info_or_failure, dict):
                    yield info_or_failure
            files_and_failures = [info_or_failure_by_path.get(path, path) for path in paths]
            usable_files = [file for file in files_and_failures if not isinstance(file, dict)]
            yield from self._scan_files(usable_files, pool)

        if self.is_interrupted:
            message = "the scan was stopped before its end; run the same command to resume it"
            yield Fault("interrupted", "open", message).to_record()
        else:
            self._checkpoint.delete_files()
        yield self._reporter.summary.to_record()

    def _read_planning_info(
        self, paths: list[Path], pool: WorkerPool
    ) -> dict[Path, RecordingInfo | Record]:
        """Read the metadata of each file that may be concatenated or divided into chunks.

        An unusable file maps to its failure record. Other files are omitted, because they need
        no plan: a worker opens each of them once, and scans all of it.
        """
        if not (self._is_continuous or self._site_context):
            may_join = self._is_continuous is None and len(paths) > 1
            paths = [
                path
                for path in paths
                if should_split_file(path) or (may_join and can_have_start_time(path))
            ]
        batches = list(split_into_batches(paths, MAX_FILES_PER_TASK))
        batch_results = pool.map(self._worker.read_info, batches)

        info_or_failure_by_path: dict[Path, RecordingInfo | Record] = {}
        for batch, batch_result in zip(batches, batch_results, strict=True):
            info_or_failure_by_path.update(zip(batch, batch_result, strict=True))
        return info_or_failure_by_path

    def _scan_files(self, files: list[RecordingInfo | Path], pool: WorkerPool) -> Iterator[Record]:
        """Group `files` into streams, scan them, and yield the records of each stream in turn."""
        streams: list[ScanStream]
        if self._should_concatenate(files):
            infos = [file for file in files if isinstance(file, RecordingInfo)]
            concatenated_streams, faults = group_into_streams(infos, self._options)
            streams = list(concatenated_streams)
            if len(concatenated_streams) > 1:
                names = format_names(str(parts[0].info.path) for parts in concatenated_streams)
                log.warning(
                    escape_unprintable(f"Note: each of these files starts a new stream: {names}")
                )
            yield from faults
        else:
            streams = []
            groups = [[file] for file in files]
            if self._is_continuous is None:
                groups = find_consecutive_files(files)
            for group in groups:
                group_streams, faults = self._plan_streams(group)
                streams += group_streams
                yield from faults

        plotted_paths = frozenset(
            stream if isinstance(stream, Path) else stream[0].info.path
            for stream in streams[: self._plotted_stream_count]
        )
        request = replace(self._worker.detail_request, plotted_paths=plotted_paths)
        self._worker = replace(self._worker, detail_request=request)

        jobs_by_stream = [self._plan_jobs(stream, pool.worker_count) for stream in streams]
        results = self._run_jobs(list(itertools.chain.from_iterable(jobs_by_stream)), pool)
        for stream, stream_jobs in zip(streams, jobs_by_stream, strict=True):
            stream_results = itertools.islice(results, len(stream_jobs))
            yield from self._reporter.iter_stream_records(stream, stream_results)

    def _plan_streams(
        self, files: list[RecordingInfo | Path]
    ) -> tuple[Sequence[ScanStream], list[Record]]:
        """Return the streams of one file or of consecutive `files`, and the faults at the joins."""
        infos = [file for file in files if isinstance(file, RecordingInfo)]
        if len(infos) > 1:
            return group_into_streams(infos, self._options)
        if infos and (self._site_context or should_split_file(infos[0].path)):
            return [split_into_parts(infos[0])], []
        return [file if isinstance(file, Path) else file.path for file in files], []

    def _should_concatenate(self, files: list[RecordingInfo | Path]) -> bool:
        if not files:
            return False
        if self._is_continuous is not None:
            return self._is_continuous
        return self._site_context is not None and all(map(is_feed_recording, files))

    def _plan_jobs(self, stream: ScanStream, worker_count: int) -> list[ScanJob]:
        if isinstance(stream, Path):
            return [stream]
        return list(plan_chunks(self._front_end, stream, worker_count))

    def _run_jobs(self, jobs: list[ScanJob], pool: WorkerPool) -> Iterator[ChunkResult]:
        """Yield the result of each job in order, from the checkpoint and then from the workers."""
        tasks = list(group_into_tasks(jobs))
        self.resumed_task_count = self._restore_checkpoint(tasks)
        for task_index, (_, saved_results) in enumerate(self._checkpoint.iter_saved_tasks()):
            if task_index == self.resumed_task_count:
                break
            self._limit_scores(saved_results)
            yield from saved_results

        completed_count = self.resumed_task_count
        remaining_tasks = tasks[completed_count:]
        task_results = pool.map(self._worker.scan_jobs, remaining_tasks)
        for task, results in zip(remaining_tasks, task_results, strict=True):
            for job, result in zip(task, results, strict=True):
                if isinstance(job, ScanChunk):
                    if job.is_stream_start or self._ordered_stage is None:
                        self._ordered_stage = OrderedStage(self._worker, job)
                    self._ordered_stage.complete_result(result)
            self._limit_scores(results)

            completed_count += 1
            has_next_task = completed_count < len(tasks)
            if has_next_task:
                self._save_checkpoint(task, results, next_task=tasks[completed_count])
            self._on_progress(completed_count / len(tasks))
            self.is_interrupted = self._is_stop_requested and has_next_task

            yield from results
            if self.is_interrupted:
                return

    def _limit_scores(self, results: list[ChunkResult]) -> None:
        """Count the scores in `results`, and discard them once there are too many to write."""
        for result in results:
            value_count = result.details.score_log.value_count
            self.score_count += value_count
            if self.score_count > MAX_VALUES:
                result.details.score_log = ScoreLog(value_count=value_count)

    def _save_checkpoint(
        self, task: list[ScanJob], results: list[ChunkResult], next_task: list[ScanJob]
    ) -> None:
        """Save the `results` of `task`, and the streaming state if `next_task` depends on it."""
        task_id = compute_task_id(task)
        self._checkpoint.append_task(task_id, results)
        if self._ordered_stage and get_continuation_chunk(next_task):
            self._checkpoint.save_state(task_id, self._ordered_stage.get_state())

    def _restore_checkpoint(self, tasks: list[list[ScanJob]]) -> int:
        """Return the number of leading `tasks` whose saved results can be reused.

        The streaming state is restored if the next task depends on it.
        """
        matching_task_ids: list[str] = []
        saved_tasks = self._checkpoint.iter_saved_tasks()
        for (saved_task_id, _), task in zip(saved_tasks, tasks[:-1], strict=False):
            if saved_task_id != compute_task_id(task):
                break
            matching_task_ids.append(saved_task_id)

        # A scan can resume only at the start of a stream, or directly after the task for which the
        # state was saved.
        state = self._checkpoint.load_state()
        for completed_count in range(len(matching_task_ids), 0, -1):
            next_chunk = get_continuation_chunk(tasks[completed_count])
            if next_chunk is None:
                return completed_count
            if matching_task_ids[completed_count - 1] == str(state.get(STATE_TASK_ID_KEY)):
                self._ordered_stage = OrderedStage(self._worker, next_chunk)
                self._ordered_stage.restore_state(state)
                return completed_count
        return 0
