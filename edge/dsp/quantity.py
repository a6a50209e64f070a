"""Converts the quantity that a sensor measures to strain rate, on which the models were trained.

The result is proportional to strain rate, and is not scaled to physical units, because detection
does not depend on gain.
"""

import math
from typing import Literal

import numpy as np

Quantity = Literal["strain_rate", "intensity", "phase", "wrapped_phase", "velocity", "displacement"]
# Velocity is differenced over about this length, which is that of a `perimeter` cell. The signal of
# the difference grows with the length, whereas the noise of its two channels does not.
GAUGE_LENGTH_M = 5.0


class StrainRateConverter:
    """Converts a stream of `quantity` to strain rate.

    Phase is differenced in time, and velocity is differenced along the fibre. Displacement is
    differenced along both axes. Strain rate and intensity are passed through unchanged.

    Args:
        quantity: The quantity that the samples measure.
        phase_period: For wrapped phase, the sample value that corresponds to one full cycle. The
            default is 2 pi for floating-point samples, and the range of the dtype for integers.
        spacing_m: The channel spacing. If it is None, adjacent channels are differenced.
    """

    def __init__(
        self, quantity: Quantity, phase_period: float | None = None, spacing_m: float | None = None
    ) -> None:
        self._gauge_channels = max(1, round(GAUGE_LENGTH_M / spacing_m)) if spacing_m else 1
        self._quantity = quantity
        self._phase_period = phase_period
        self._previous_row: np.ndarray | None = None

    def reset(self) -> None:
        """Discard the previous time step, so that no difference is taken across a gap."""
        self._previous_row = None

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Convert the next `samples`, with shape (time, channel), to an array of the same shape.

        For phase, the first time step of the stream and the first after `reset` are zero.
        """
        if self._quantity in ("strain_rate", "intensity") or not len(samples):
            return samples

        exact_dtype = np.result_type(samples.dtype, np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            if self._quantity in ("velocity", "displacement"):
                samples = self._subtract_gauge_ends(samples.astype(exact_dtype, copy=False))
            if self._quantity == "velocity":
                return samples
            return self._compute_phase_rates(samples, exact_dtype)

    def _subtract_gauge_ends(self, samples: np.ndarray) -> np.ndarray:
        """Return the difference between the ends of a gauge that is centred on each channel.

        The fibre's motion at a channel is the sum of the strain up to it. A channel near an end of
        the line gets the result of the nearest complete gauge.
        """
        gauge_channels = min(self._gauge_channels, samples.shape[1] - 1)
        if not gauge_channels:
            return samples
        differences = samples[:, gauge_channels:] - samples[:, :-gauge_channels]
        padding = ((gauge_channels + 1) // 2, gauge_channels // 2)
        return np.pad(differences, ((0, 0), padding), "edge")

    def _compute_phase_rates(self, samples: np.ndarray, exact_dtype: np.dtype) -> np.ndarray:
        """Return the unwrapped time differences as float32, after subtracting in `exact_dtype`."""
        rates = np.empty(samples.shape, np.float32)
        differences = rates if exact_dtype == np.float32 else np.empty(samples.shape, exact_dtype)
        np.subtract(samples[1:], samples[:-1], out=differences[1:], dtype=exact_dtype)
        previous_row = samples[0] if self._previous_row is None else self._previous_row
        differences[0] = samples[0].astype(exact_dtype) - previous_row
        self._previous_row = samples[-1].astype(np.float64)

        if self._quantity == "wrapped_phase":
            period = self._infer_phase_period(samples)
            differences -= period * np.rint(differences * (1 / period))
        rates[:] = differences
        return rates

    def _infer_phase_period(self, samples: np.ndarray) -> float:
        """Return the phase period, or NaN if neither `samples` nor an earlier block determines it.

        A block with missing values is floating-point even if the sender's samples are integers, so
        only the dtype of a complete block determines the period permanently.
        """
        if self._phase_period is None and np.isfinite(samples).all():
            is_integer = samples.dtype.kind != "f"
            self._phase_period = 2.0 ** (8 * samples.itemsize) if is_integer else 2 * math.pi
        if self._phase_period:
            return self._phase_period

        has_fractional_values = (samples % 1 > 0).any()
        return 2 * math.pi if has_fractional_values else math.nan
