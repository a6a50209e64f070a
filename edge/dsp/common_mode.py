"""Removes common-mode laser noise, which appears on every channel with a different gain.

Subtracting the median across channels would add noise to each channel whose gain differs from the
median gain, so a least-squares multiple of the estimate is subtracted instead. Each block is fitted
independently, so there is no state and no warm-up.
"""

import numpy as np

# With fewer channels than this, blocks are returned unchanged.
MIN_CHANNELS = 8
# A channel is left unchanged if the fit explains less than this fraction of its energy. Such a fit
# arises by chance, and subtracting it would spread a high-level local event over the whole block.
MIN_EXPLAINED_FRACTION = 0.08


def remove_common_mode(blocks: np.ndarray, reference_fraction: float = 1.0) -> np.ndarray:
    """Subtract the common-mode signal from `blocks` in place, and return `blocks`.

    Args:
        blocks: A float32 array with shape (block, value, channel). NaN values remain NaN.
        reference_fraction: The fraction of the channels, lowest energy first, from which the noise
            is estimated. A value below 1 excludes a high-level source, which can affect a large
            part of a short line.
    """
    channel_count = blocks.shape[2]
    if channel_count < MIN_CHANNELS or not len(blocks):
        return blocks

    filled_blocks = blocks
    if np.isnan(blocks.min()):
        filled_blocks = np.where(np.isnan(blocks), np.float32(0), blocks)
    energy = np.einsum("bvc,bvc->bc", filled_blocks, filled_blocks)
    reference = estimate_common_mode(filled_blocks, energy, reference_fraction)

    gains = reference[:, None, :] @ filled_blocks
    gains[np.square(gains) < MIN_EXPLAINED_FRACTION * energy[:, None]] = 0
    for block_index in np.flatnonzero(gains.any(axis=(1, 2))):
        blocks[block_index] -= reference[block_index, :, None] * gains[block_index]
    return blocks


def estimate_common_mode(
    blocks: np.ndarray, energy: np.ndarray, reference_fraction: float
) -> np.ndarray:
    """Return the common-mode signal of each block, with shape (block, value) and unit energy.

    Args:
        blocks: A float32 array without NaN, with shape (block, value, channel).
        energy: The sum of the squares of `blocks`, with shape (block, channel).
        reference_fraction: See `remove_common_mode`.
    """
    channel_count = blocks.shape[2]

    # For each block, take 16 evenly spaced channels from those with the lowest non-zero energy.
    candidate_count = max(min(channel_count, 16), round(reference_fraction * channel_count))
    channels_by_energy = np.argsort(np.where(energy > 0, energy, np.inf), axis=1, kind="stable")
    candidate_channels = channels_by_energy[:, :candidate_count]
    candidate_indices = np.arange(16) * candidate_count // 16
    reference_channels = np.sort(candidate_channels, axis=1)[:, candidate_indices]
    reference_signals = blocks[np.arange(len(blocks)), :, reference_channels.T]

    # A median of four medians of four is far cheaper than a sort, and is robust to a local event.
    signal_groups = reference_signals.reshape(4, 4, *reference_signals.shape[1:])
    reference = _compute_median_of_four(_compute_median_of_four(signal_groups))
    reference = np.ascontiguousarray(reference)
    norm = np.sqrt(np.einsum("bv,bv->b", reference, reference))[:, None]
    return np.divide(reference, norm, out=np.zeros_like(reference), where=norm > 0)


def _compute_median_of_four(rows: np.ndarray) -> np.ndarray:
    """Return the median over the first axis of `rows`, which must have length 4."""
    # These are the two middle values, in either order.
    larger_minimum = np.maximum(np.minimum(rows[0], rows[1]), np.minimum(rows[2], rows[3]))
    smaller_maximum = np.minimum(np.maximum(rows[0], rows[1]), np.maximum(rows[2], rows[3]))
    return (larger_minimum + smaller_maximum) / 2
