"""The dasedge runtime: load a model, push blocks of samples into a detector, and receive alarms.

This module exports the public Python API, which docs/python-api.md describes. `edge/loop.py` shows
the path from samples to alarms.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edge.core import blas  # noqa: F401 (sets the BLAS thread count before numpy is imported)
from edge.core.errors import DasedgeError
from edge.core.records import Alarm
from edge.loop import Detector
from edge.model.loading import Model, load_model
from edge.scores import WindowScores, score_windows

if TYPE_CHECKING:
    from edge.recording_scan import RecordingAlarm, scan_recording

__all__ = [
    "Alarm",
    "DasedgeError",
    "Detector",
    "Model",
    "RecordingAlarm",
    "WindowScores",
    "load_model",
    "scan_recording",
    "score_windows",
]


def __getattr__(name: str) -> Any:
    """Import the scan's names on first use, so that the daemon does not load the file readers."""
    if name not in __all__:
        raise AttributeError(f"module 'edge' has no attribute {name!r}")
    return getattr(import_module("edge.recording_scan"), name)
