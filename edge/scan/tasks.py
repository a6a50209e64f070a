"""Groups a scan's jobs into tasks, and computes the ids under which their results are saved.

A task is the unit that is sent to a worker and saved in the checkpoint. It contains several jobs
if they are small, to reduce the overhead for each file.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edge.recordings.merged_path import list_member_files
from edge.recordings.registry import find_format_by_suffix
from edge.scan.plan import ScanChunk

# A standalone file up to this size is one job. A larger file is divided into chunks.
SPLIT_THRESHOLD_BYTES = 32 << 20
# A task is closed when it reaches either limit. The size of a chunk counts one byte per sample.
TASK_BYTES = 4 << 20
MAX_FILES_PER_TASK = 32

ScanJob = Path | ScanChunk
"""A standalone file that is scanned from start to end, or one chunk of a stream."""


def _read_size_and_mtime(path: Path) -> tuple[int, int]:
    """Return the size in bytes and the modification time in nanoseconds, or zeros on an error."""
    with suppress(OSError):
        stats = [member.stat() for member in list_member_files(path)]
        return sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)
    return 0, 0


def should_split_file(path: Path) -> bool:
    """Return whether the file is large enough to divide into chunks, and can be read in parts.

    If a format is loaded whole, every chunk would read the entire file.
    """
    is_loaded_whole = find_format_by_suffix(path).is_loaded_whole
    size_bytes, _ = _read_size_and_mtime(path)
    return size_bytes > SPLIT_THRESHOLD_BYTES and not is_loaded_whole


def split_into_batches(paths: list[Path], batch_size: int) -> Iterator[list[Path]]:
    """Return consecutive slices of `paths`, each with at most `batch_size` entries."""
    return (paths[offset : offset + batch_size] for offset in range(0, len(paths), batch_size))


def group_into_tasks(jobs: list[ScanJob]) -> Iterator[list[ScanJob]]:
    """Yield consecutive groups of `jobs`, limited by `TASK_BYTES` and `MAX_FILES_PER_TASK`."""
    task: list[ScanJob] = []
    task_bytes = 0
    for job in jobs:
        task.append(job)
        task_bytes += _estimate_job_bytes(job)
        if task_bytes >= TASK_BYTES or len(task) == MAX_FILES_PER_TASK:
            yield task
            task = []
            task_bytes = 0
    if task:
        yield task


def _estimate_job_bytes(job: ScanJob) -> int:
    if isinstance(job, Path):
        size_bytes, _ = _read_size_and_mtime(job)
        return size_bytes
    return len(job.sample_range) * job.stream_info.channel_count


def get_continuation_chunk(task: list[ScanJob]) -> ScanChunk | None:
    """Return the first job of `task` if it continues a stream from the previous task, or None."""
    first_job = task[0]
    if isinstance(first_job, ScanChunk) and not first_job.is_stream_start:
        return first_job
    return None


def compute_task_id(task: list[ScanJob]) -> str:
    """Return a digest of the jobs in `task`, and of their files' sizes and modification times."""
    file_stats = []
    for job in task:
        paths = [job] if isinstance(job, Path) else [part.info.path for part in job.parts]
        file_stats.append([_read_size_and_mtime(path) for path in paths])
    return compute_digest((task, file_stats))


def compute_digest(content: object) -> str:
    """Return the first 20 hexadecimal digits of the SHA-1 hash of `ascii(content)`."""
    return hashlib.sha1(f"{content!a}".encode()).hexdigest()[:20]
