"""Decimates a stream in time and across channels, to reduce the size of stored samples."""

import numpy as np


class Decimator:
    """Averages each group of `time_factor` time steps, on every `channel_step`-th channel.

    The output has the dtype of the input, so integer means are rounded down.
    """

    def __init__(self, time_factor: int, channel_step: int = 1) -> None:
        self.time_factor = time_factor
        self.channel_step = channel_step
        self._partial_group: np.ndarray | None = None

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Decimate the next `samples`, with shape (time, channel). The result may be a view of it.

        Time steps that do not complete a group are retained for the next call.
        """
        samples = samples[:, :: self.channel_step]
        if self.time_factor == 1:
            return samples
        if self.channel_step > 1:
            samples = np.ascontiguousarray(samples)  # numpy vectorises only contiguous rows.

        leading_mean = None
        if self._partial_group is not None and len(self._partial_group):
            missing_count = self.time_factor - len(self._partial_group)
            self._partial_group = np.concatenate([self._partial_group, samples[:missing_count]])
            samples = samples[missing_count:]
            if len(self._partial_group) < self.time_factor:
                return samples  # This is now empty, and has the output's dtype and width.
            leading_mean = self._average_groups(self._partial_group)

        stop_index = len(samples) // self.time_factor * self.time_factor
        self._partial_group = samples[stop_index:].copy()
        means = self._average_groups(samples[:stop_index])
        return means if leading_mean is None else np.concatenate([leading_mean, means])

    def _average_groups(self, samples: np.ndarray) -> np.ndarray:
        """Return the mean of each group of `samples`, whose length is a whole number of groups."""
        time_factor = self.time_factor
        if samples.dtype.kind == "f":
            with np.errstate(invalid="ignore", over="ignore"):
                return samples.reshape(-1, time_factor, samples.shape[1]).mean(axis=1)

        sum_dtype = np.int32 if samples.itemsize <= 2 else np.int64
        sums: np.ndarray = samples[::time_factor].astype(sum_dtype)
        for offset in range(1, time_factor):
            sums += samples[offset::time_factor]
        sums //= time_factor
        return sums.astype(samples.dtype)
