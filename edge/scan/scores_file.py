"""Writes the scores of every window to a `.npz` file, for `edge-daemon scan --scores`.

docs/python-api.md describes the arrays in the file.
"""

from pathlib import Path

import numpy as np

from edge.core.errors import DasedgeError
from edge.core.files import open_atomic
from edge.model.loading import Model
from edge.pipeline.site_context import SiteContext
from edge.scan.scan import Scan
from edge.scores import MAX_VALUES, ScoreCollector, WindowScores


def write_scores(model: Model, scan: Scan, site_context: SiteContext | None, path: Path) -> None:
    """Write the scores that `scan` kept, for `model` and `site_context`, to `path`.

    The streams are concatenated along the time axis of `scores`, whose shape is
    (time, cell, label). Each stream's `time_s` is counted from the start of that stream.

    Raises:
        DasedgeError: There is no stream, the streams have different channels, or there are more
            than `MAX_VALUES` scores.
    """
    if scan.score_count > MAX_VALUES:
        raise DasedgeError(
            f"--scores can write at most {MAX_VALUES:,} scores, but the files have "
            f"{scan.score_count:,}; scan fewer files"
        )

    paths = []
    results: list[WindowScores] = []
    for parts, details in zip(scan.streams, scan.stream_details, strict=True):
        if not details.score_log.logit_batches:
            continue  # None of the stream's samples could be read.
        info = parts[0].info
        paths.append(str(info.path))
        result = ScoreCollector(model, info, site_context).build_result(details.score_log)
        results.append(result)
        if not (
            np.array_equal(result.channel, results[0].channel)
            and np.array_equal(result.thresholds, results[0].thresholds)
        ):
            raise DasedgeError(
                f"{info.path}: its channels differ from those of {paths[0]}; "
                "scan it separately to use --scores"
            )
    if not results:
        raise DasedgeError(f"nothing was analysed, so {path} is not written")

    window_counts = [len(result.time_s) for result in results]
    with open_atomic(path) as file:
        np.savez(
            file,
            scores=np.concatenate([result.scores for result in results]),
            is_valid=np.concatenate([result.is_valid for result in results]),
            time_s=np.concatenate([result.time_s for result in results]),
            channel=results[0].channel,
            labels=results[0].labels,
            thresholds=results[0].thresholds,
            recording=np.repeat(np.arange(len(results)), window_counts),
            files=paths,
        )
