"""Converts the wavelet coefficients of every channel to the power of each cell.

Powers are pooled, and not amplitudes, because a sum of amplitudes would cancel short wavelengths
and channels of opposite polarity. Every channel contributes, so a cell's response to a source does
not depend on which of its channels the source is nearest to.
"""

from collections.abc import Sequence

import numpy as np

from edge.dsp.common_mode import MIN_EXPLAINED_FRACTION, estimate_common_mode

# The rounding error of float32 limits the removal of the common mode to this fraction of the power.
MIN_RESIDUAL_FRACTION = 1e-5
# The common mode is estimated from an evenly spaced subset of at least this many channels.
MIN_CANDIDATE_CHANNELS = 128
# A channel is attenuated if its noise exceeds this multiple of that of its cell's quietest channel.
MAX_NOISE_RATIO = 2.5
# Every channel still contributes this multiple of the quietest channel's noise, because that
# channel may be quiet only because it is dead.
MIN_CONTRIBUTION = 0.5


def compute_group_power(
    coefficients: np.ndarray, groups: Sequence[slice], reference_fraction: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the power of `coefficients` by frame and group, without and with the common mode.

    Args:
        coefficients: A float32 array with shape (hop, frame, value, channel). NaN marks a missing
            value, which is replaced with the mean power of the other values in its group.
        groups: The values that belong to each group.
        reference_fraction: See `remove_common_mode`. If it is None, both results are the same.

    Returns:
        The residual power and the total power, each with shape (hop, frame, group, channel). They
        are NaN where over half of a group's values are missing.
    """
    total_power = _sum_squares(coefficients, groups)
    missing_gains = None
    if np.isnan(total_power.min(initial=0)):
        is_valid = ~np.isnan(coefficients)
        coefficients = np.where(is_valid, coefficients, np.float32(0))
        total_power = _sum_squares(coefficients, groups)
        valid_fractions = np.stack(
            [is_valid[:, :, group].mean(axis=2, dtype=np.float32) for group in groups], axis=2
        )
        missing_gains = 1 / np.where(valid_fractions < 0.5, np.nan, valid_fractions)

    residual_power = total_power
    if reference_fraction is not None and len(coefficients):
        residual_power = _subtract_common_mode_power(
            total_power, coefficients, groups, reference_fraction
        )
    if missing_gains is None:
        return residual_power, total_power
    return residual_power * missing_gains, total_power * missing_gains


def _sum_squares(coefficients: np.ndarray, groups: Sequence[slice]) -> np.ndarray:
    """Reduce `coefficients`, (hop, frame, value, channel), to (hop, frame, group, channel)."""
    hop_count, frame_count, _, channel_count = coefficients.shape
    power = np.empty((hop_count, frame_count, len(groups), channel_count), np.float32)
    for group_index, group in enumerate(groups):
        values = coefficients[:, :, group]
        np.einsum("hfvc,hfvc->hfc", values, values, out=power[:, :, group_index])
    return power


def _subtract_common_mode_power(
    total_power: np.ndarray,
    coefficients: np.ndarray,
    groups: Sequence[slice],
    reference_fraction: float,
) -> np.ndarray:
    """Return the power that `coefficients` would have after `remove_common_mode`.

    The square of (signal - gain * reference) is expanded, so that the coefficients are only read.
    """
    hop_count, frame_count, value_count, channel_count = coefficients.shape
    energy = total_power.reshape(hop_count, -1, channel_count).sum(axis=1)
    blocks = coefficients.reshape(hop_count, -1, channel_count)
    candidates = np.s_[..., :: max(1, channel_count // MIN_CANDIDATE_CHANNELS)]
    reference = estimate_common_mode(blocks[candidates], energy[candidates], reference_fraction)
    reference = reference.reshape(hop_count, frame_count, 1, value_count)

    cross_power = np.empty_like(total_power)
    for group_index, group in enumerate(groups):
        group_reference = np.ascontiguousarray(reference[..., group])
        output = cross_power[:, :, group_index : group_index + 1]
        np.matmul(group_reference, coefficients[:, :, group], out=output)
    gains = cross_power.reshape(hop_count, -1, channel_count).sum(axis=1)
    gains[np.square(gains) < MIN_EXPLAINED_FRACTION * energy] = 0
    gains = gains[:, None, None]

    residual_power = _sum_squares(reference.swapaxes(2, 3), groups) * (gains / 2)
    residual_power -= cross_power
    residual_power *= 2 * gains
    residual_power += total_power
    min_power = np.multiply(total_power, np.float32(MIN_RESIDUAL_FRACTION), out=cross_power)
    return np.maximum(residual_power, min_power, out=residual_power)


def compute_channel_weights(power: np.ndarray, cell_channels: int) -> np.ndarray:
    """Return weights, (hop, channel), that stop a fading channel from masking the rest of its cell.

    A channel's noise is the power of its quieter half of the hop, so a brief source does not affect
    the weights. Fading raises that noise in every group.

    Args:
        power: The power of each channel, with shape (hop, frame, group, channel), in the groups
            that a source is least likely to dominate.
        cell_channels: The number of channels in a cell. The last cell may have fewer.
    """
    hop_count, frame_count, group_count, channel_count = power.shape
    halves = power.reshape(hop_count, 2, frame_count // 2, group_count, channel_count)
    noise_power = np.fmin.reduce(halves.sum(axis=2), axis=1)

    # An incomplete last cell is filled by repeating its last channel. The shape of `members` is
    # (hop, group, member, cell).
    first_channels = np.arange(0, channel_count, cell_channels)
    members = noise_power.take(first_channels + np.arange(cell_channels)[:, None], 2, mode="clip")
    members[members == 0] = np.nan

    # The ratio of a constant or missing channel is NaN, which gives a weight of 1. Squaring the
    # ratio is maximal-ratio combining: a deeper fade contributes less.
    quietest_power = np.fmin.reduce(members, axis=2, keepdims=True)
    ratios = np.fmax.reduce(quietest_power / members, axis=1)
    weights = np.fmin(np.maximum(np.square(MAX_NOISE_RATIO * ratios), MIN_CONTRIBUTION * ratios), 1)
    padded_count = len(first_channels) * cell_channels
    return weights.swapaxes(1, 2).reshape(hop_count, padded_count)[:, :channel_count]


def pool_channels(power: np.ndarray, weights: np.ndarray, cell_channels: int) -> np.ndarray:
    """Return the mean of the weighted `power` over the valid channels of each cell.

    Args:
        power: The power of each channel, with shape (hop, frame, group, channel).
        weights: The result of `compute_channel_weights`.
        cell_channels: The number of channels in a cell. The last cell may have fewer.

    Returns:
        The power with shape (hop, frame, group, cell). It is NaN where no channel is valid.
    """
    weighted_power = power * weights[:, None, None]
    is_valid = np.ones(power.shape[3], np.float32)
    if np.isnan(weighted_power.min(initial=0)):
        is_valid = (~np.isnan(weighted_power)).astype(np.float32)
        weighted_power = np.nan_to_num(weighted_power, copy=False)
    with np.errstate(invalid="ignore"):
        return _sum_cells(weighted_power, cell_channels) / _sum_cells(is_valid, cell_channels)


def _sum_cells(values: np.ndarray, cell_channels: int) -> np.ndarray:
    """Sum each `cell_channels` consecutive elements along the last axis of `values`."""
    sums = values[..., ::cell_channels].copy()
    for member_index in range(1, cell_channels):
        member_values = values[..., member_index::cell_channels]
        sums[..., : member_values.shape[-1]] += member_values
    return sums
