"""Infer the physical quantity of a file's samples from their description and unit.

The quantity selects the conversion to strain rate. Data that is not a waveform, such as a spectrum
or a temperature, is rejected, because scanning it would give meaningless results.
"""

import math
import re
from collections.abc import Callable

import numpy as np

from edge.core.errors import RecordingError
from edge.dsp.quantity import Quantity
from edge.recordings.distances import METRES_PER_UNIT
from edge.recordings.timestamps import split_words

NON_WAVEFORM_WORDS = {
    "temperature",
    "brillouin",
    "fourier",
    "spectrum",
    "spectra",
    "spectral",
    "spectrogram",
    "fft",
    "psd",
    "fbe",
    "energy",
}
_SPECTRAL_UNIT_PATTERN = re.compile(r"\bdb\b|[/|]\s*(sqrt\W*|√)?hz")
_PER_SECOND_PATTERN = re.compile(r"([/|].*|per )\bs(ec(ond)?)?\b|\bs\W*-1|\bhz\b")
_PHASE_UNIT_PATTERN = re.compile(r"\brad(ian)?s?\b|strain|ε")
_DISPLACEMENT_WORDS = {"deformation", "displacement"}
_RATE_WORDS = {"rate", "strainrate", "sr", "difference", "dphi"}


def infer_quantity(
    description: str, unit: str, is_fibre: bool, read_first_rows: Callable[[], np.ndarray]
) -> Quantity | None:
    """Infer the quantity that a file's samples measure.

    Args:
        description: The file's name for its samples. It may include a unit in square brackets.
        unit: The file's unit for its samples, or an empty string.
        is_fibre: Whether the samples are from a fibre interrogator. See `RawRecording.is_fibre`.
        read_first_rows: Returns the first samples. It is called only to test for wrapped phase.

    Returns:
        The quantity, or None if the metadata does not identify one. Strain is reported as "phase".

    Raises:
        RecordingError: The metadata shows that the samples are not an acoustic waveform.
    """
    words = set(split_words(description))
    label = f"{unit} {description}".casefold()
    if words & NON_WAVEFORM_WORDS or _SPECTRAL_UNIT_PATTERN.search(unit.casefold()):
        content = description or "data"
        if unit:
            content += f" in {unit}"
        raise RecordingError(f"contains {content}, not sound waveforms; expected a time series")

    if "velocity" in words:
        return "velocity" if is_fibre else None
    if is_fibre and words & _DISPLACEMENT_WORDS:
        # Terra15's "deformation" is a velocity, unless its unit is a length.
        is_length = unit.casefold() in METRES_PER_UNIT and not words & _RATE_WORDS
        return "displacement" if is_length else "velocity"
    if not ("phase" in words or "sr" in words or _PHASE_UNIT_PATTERN.search(label)):
        return None

    unit_text = unit.casefold() or label.partition("[")[2]
    if words & _RATE_WORDS or _PER_SECOND_PATTERN.search(unit_text):
        return "strain_rate"

    is_angle = "phase" in words or "rad" in label
    return "wrapped_phase" if is_angle and _is_wrapped(read_first_rows()) else "phase"


def _is_wrapped(phase: np.ndarray) -> bool:
    """Return whether `phase` has an integer type, or spans no more than one cycle.

    Integer phase is unwrapped at the range of its type, which has no effect if it never wraps.
    """
    finite_phase = phase[np.isfinite(phase)]
    if phase.dtype.kind != "f" or not finite_phase.size:
        return True
    return bool(np.ptp(finite_phase) <= 2.001 * math.pi)
