"""Represents the trade-off between a model's detection rate and its nuisance rate.

Each point of the curve shifts every threshold by the same number of logits.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calibration.scoring.nuisance import NuisanceRate
from calibration.scoring.proportion import Proportion

SHIFTS_LOGITS = (-2, -1, 0, 1, 2, 3, 4)


def _create_zero_counts() -> np.ndarray:
    return np.zeros(len(SHIFTS_LOGITS), int)


@dataclass
class DetectionCurve:
    """The counts of detected threats and nuisance alarms for each shift in `SHIFTS_LOGITS`."""

    unit: str = "sensor"
    """The unit of extent in which nuisance rates are expressed: "km" or "sensor"."""
    exposure_days: float = 0.0
    """The extent in `unit`, multiplied by the days of recording outside all threat spans."""
    threat_count: int = 0
    detection_counts: np.ndarray = field(default_factory=_create_zero_counts)
    """The number of threats that raised an alarm of any label, with shape (shift,)."""
    nuisance_counts: np.ndarray = field(default_factory=_create_zero_counts)
    """The number of nuisance alarms, with shape (shift,)."""
    correct_label_counts: np.ndarray = field(default_factory=_create_zero_counts)
    """The number of threats whose own label was predicted, with shape (shift,)."""

    def points(self) -> list[tuple[int, Proportion, NuisanceRate | None]]:
        """Return the shift in logits, the detection rate and the nuisance rate of each point.

        The detection rate counts an alarm of any label, unlike `compute_correct_label_rates`. The
        nuisance rate is None if the recordings have no threat-free time.
        """
        points = []
        for shift_logits, detection_count, nuisance_count in zip(
            SHIFTS_LOGITS,
            self.detection_counts.tolist(),
            self.nuisance_counts.tolist(),
            strict=True,
        ):
            detection_rate = Proportion.from_counts(detection_count, self.threat_count)
            nuisance_rate = None
            if self.exposure_days:
                nuisance_rate = NuisanceRate(nuisance_count, self.exposure_days, self.unit)
            points.append((shift_logits, detection_rate, nuisance_rate))
        return points

    def compute_correct_label_rates(self) -> dict[int, Proportion]:
        """Return the fraction of threats whose own label was predicted, by shift in logits."""
        counts = self.correct_label_counts.tolist()
        return {
            shift_logits: Proportion.from_counts(count, self.threat_count)
            for shift_logits, count in zip(SHIFTS_LOGITS, counts, strict=True)
        }

    def build_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and rows of a table that has one row for each point."""
        header = [
            "Thresholds",
            "Detected, any label",
            "Detected, correct label",
            "Nuisance alarms",
            f"Per {self.unit} per day",
        ]
        correct_label_rates = self.compute_correct_label_rates()
        rows = []
        for shift_logits, detection_rate, nuisance_rate in self.points():
            shift_cell = f"{shift_logits:+} logits" if shift_logits else "unchanged"
            detection_cells = [str(detection_rate), str(correct_label_rates[shift_logits])]
            rows.append([shift_cell, *detection_cells, *_format_rate_cells(nuisance_rate)])
        return header, rows

    def to_records(self) -> list[dict[str, Any]]:
        """Return the points as the `curve` records of `edge-calibrate evaluate --json`."""
        correct_label_rates = self.compute_correct_label_rates()
        return [
            {
                "shift_logits": shift_logits,
                "detection": detection_rate.value,
                "correct_label_detection": correct_label_rates[shift_logits].value,
                "unit": self.unit,
                "nuisance_alarms": nuisance_rate.alarm_count if nuisance_rate else None,
                "per_day": nuisance_rate.per_day if nuisance_rate else None,
                "upper_per_day": nuisance_rate.upper_per_day if nuisance_rate else None,
            }
            for shift_logits, detection_rate, nuisance_rate in self.points()
        ]


def _format_rate_cells(rate: NuisanceRate | None) -> list[str]:
    if rate is None:
        return ["", "no threat-free time"]
    return [f"{rate.alarm_count:,}", f"{rate.per_day:,.1f} (under {rate.upper_per_day:,.1f})"]
