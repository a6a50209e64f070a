"""The result of one measurement with its optional target, and its format in a report's table."""

from dataclasses import dataclass, replace

import numpy as np

TARGET_COLUMN = "Target"
ROW_HEADER = ("Measurement", "Result", TARGET_COLUMN, "Data")


@dataclass(frozen=True)
class Row:
    """One measurement. The field names are the keys of a `row` record in `results.json`."""

    what: str
    """The label. An indented label refers to the nearest preceding row that is not indented."""
    value: float | np.floating
    unit: str
    data: str
    """A description of the input data, which states whether it is real or simulated."""
    at_least: float | None = None
    """The target, as an inclusive lower bound on `value`."""
    under: float | None = None
    """The target, as an exclusive upper bound on `value`. It is ignored if `at_least` is set."""

    @property
    def is_target_met(self) -> bool | None:
        """Whether `value` meets the target, or None if there is no target."""
        if self.at_least is not None:
            return bool(self.value >= self.at_least)
        if self.under is not None:
            return bool(self.value < self.under)
        return None

    def without_target(self) -> "Row":
        """Return a copy that has no target."""
        return replace(self, at_least=None, under=None)

    def format_cells(self) -> tuple[str, ...]:
        """Return the table cells, in the order of `ROW_HEADER`."""
        target = ""
        if self.is_target_met is not None:
            bound = f"under {self.under:,g}" if self.at_least is None else f"{self.at_least:,g}+"
            outcome = "met" if self.is_target_met else "MISSED"
            target = f"{bound}: {outcome}"
        return self.what, format_quantity(float(self.value), self.unit), target, self.data


def format_quantity(value: float, unit: str) -> str:
    """Format `value` and `unit`, with more decimal digits for a smaller magnitude."""
    if abs(value) >= 1000 or value == int(value):
        decimal_count = 0
    elif abs(value) >= 1:
        decimal_count = 2
    else:
        decimal_count = 3
    return f"{value:,.{decimal_count}f} {unit}".strip()
