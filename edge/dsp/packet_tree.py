"""Wavelet packet decomposition of a whole array, equivalent to PyWavelets' symmetric mode.

Only the nodes that lead to the requested bands are computed. Each split multiplies a banded matrix
by overlapping blocks of the parent node, which BLAS reads in place. Only the blocks at the two ends
are copied, to apply the symmetric extension. `wavelet` defines paths and branches.
"""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from edge.dsp.wavelet import (
    BLOCK_COEFFICIENTS,
    Taps,
    build_banded_matrix,
    compute_band_path,
    count_coefficients,
    find_branches,
)

# Channels are decomposed in lanes (ranges of adjacent channels) of about this size, so that each
# level's input is still in the CPU cache.
LANE_BYTES = 1 << 22
# This is the minimum width of a lane whose products are vectorised across channels.
MIN_LANE_CHANNELS = 64
# With fewer channels than this, products are vectorised along time instead of across channels.
MIN_CROSS_CHANNEL_COUNT = 12
# A filter of at most this many taps uses smaller blocks, whose matrices have fewer zeros.
MAX_SHORT_FILTER_TAPS = 16
# This limits the scratch buffer that is retained for depth 0. The limit halves at each depth.
MAX_SCRATCH_BYTES = 16 << 20

BranchPaths = tuple[str, ...]


def decompose_bands(tile: np.ndarray, taps: Taps, level: int, bands: Sequence[int]) -> np.ndarray:
    """Compute the wavelet packet coefficients of selected bands.

    Args:
        tile: float32 or float64 samples, with shape (time, channel) and any memory layout.
        taps: The wavelet's decomposition filters.
        level: The depth of the decomposition.
        bands: The bands to compute, numbered in frequency order. A band may be repeated.

    Returns:
        The coefficients, with shape (band, coefficient, channel) and the dtype of `tile`.
    """
    sample_count, channel_count = tile.shape
    branches_by_node, band_indices_by_leaf = _build_tree(level, tuple(bands))
    coefficient_count = count_coefficients(sample_count, len(taps[0]), level)
    coefficients = np.empty((len(bands), coefficient_count, channel_count), tile.dtype)

    is_along_time = channel_count < MIN_CROSS_CHANNEL_COUNT or tile.strides[0] == tile.itemsize
    if is_along_time:
        split_node = _split_along_time
        contiguous_axis = 0
        min_lane_channels = 1
    else:
        split_node = _split_across_channels
        contiguous_axis = 1
        min_lane_channels = MIN_LANE_CHANNELS
    lane_channels = max(min_lane_channels, LANE_BYTES // (sample_count * tile.itemsize))
    lane_count = max(1, channel_count // lane_channels)

    for lane_index in range(lane_count):
        first_channel = lane_index * channel_count // lane_count
        stop_channel = (lane_index + 1) * channel_count // lane_count
        root = tile[:, first_channel:stop_channel]
        if root.strides[contiguous_axis] != root.itemsize or min(root.strides) < 0:
            root = np.asfortranarray(root) if is_along_time else np.ascontiguousarray(root)

        # The traversal is depth first, so one scratch buffer for each depth is sufficient.
        pending_nodes = [("", root)]
        while pending_nodes:
            node_path, node = pending_nodes.pop()
            if branch_paths := branches_by_node.get(node_path):
                children = split_node(node, taps, branch_paths, len(node_path))
                child_paths = [node_path + branch_path for branch_path in branch_paths]
                pending_nodes += zip(child_paths, children, strict=True)
            else:
                for band_index in band_indices_by_leaf[node_path]:
                    coefficients[band_index, :, first_channel:stop_channel] = node
    return coefficients


@lru_cache(maxsize=64)
def _build_tree(
    level: int, bands: tuple[int, ...]
) -> tuple[dict[str, BranchPaths], dict[str, list[int]]]:
    """Return the branches of each inner node, and the indices in `bands` of each leaf, by path."""
    band_indices_by_leaf: dict[str, list[int]] = {}
    for band_index, band in enumerate(bands):
        band_indices_by_leaf.setdefault(compute_band_path(band, level), []).append(band_index)

    leaf_paths = list(band_indices_by_leaf)
    branches_by_node: dict[str, BranchPaths] = {}
    for depth in range(level):
        branches_by_node |= find_branches(leaf_paths, depth, level_count=1)
    return branches_by_node, band_indices_by_leaf


class _ScratchBuffers(threading.local):
    """One reusable output buffer for each tree depth and thread.

    The buffers persist between calls, because the page faults of a new allocation cost more than
    the products that fill it.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}

    def get_array(self, depth: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialised array that is valid until the next call with the same `depth`."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > MAX_SCRATCH_BYTES >> depth:
            return np.empty(shape, dtype)
        if len(self._buffers.get(depth, ())) < size_bytes:
            self._buffers[depth] = np.empty(size_bytes, np.uint8)
        return np.ndarray(shape, dtype, self._buffers[depth].data)


_scratch_buffers = _ScratchBuffers()


class _BlockPlan(NamedTuple):
    """The division of one split into blocks, each of which is one matrix product."""

    coefficient_count: int
    """The number of coefficients in each child. The last block may produce more."""
    inner_blocks: range
    """The blocks whose inputs are all within the parent."""
    boundary_blocks: np.ndarray
    """The indices of the blocks whose inputs extend beyond either end of the parent."""
    boundary_rows: np.ndarray
    """The parent rows that those blocks read, after mirroring, with shape (block, input)."""


@lru_cache(maxsize=256)
def _plan_blocks(sample_count: int, tap_count: int, block_coefficients: int) -> _BlockPlan:
    """Divide the split of a parent of `sample_count` rows into blocks of `block_coefficients`."""
    coefficient_count = count_coefficients(sample_count, tap_count, level=1)
    hop = 2 * block_coefficients
    lookback_rows = tap_count - 2
    block_count = -(-coefficient_count // block_coefficients)

    first_inner_block = min(block_count, -(-lookback_rows // hop))
    # An empty range is normalised, so that every block is then listed once as a boundary block.
    inner_blocks = range(first_inner_block, sample_count // hop) or range(0)
    boundary_blocks = np.r_[: inner_blocks.start, inner_blocks.stop : block_count]

    # The symmetric extension has a period of 2 * sample_count, whose second half is reversed.
    period = 2 * sample_count
    start_rows = boundary_blocks[:, None] * hop - lookback_rows
    extended_rows = (start_rows + np.arange(lookback_rows + hop)) % period
    boundary_rows = np.minimum(extended_rows, period - 1 - extended_rows)
    return _BlockPlan(coefficient_count, inner_blocks, boundary_blocks, boundary_rows)


def _split_across_channels(
    parent: np.ndarray, taps: Taps, branch_paths: BranchPaths, depth: int
) -> list[np.ndarray]:
    """Split `parent`, with shape (time, channel), in which each row is contiguous.

    Returns:
        One child for each of `branch_paths`, with shape (coefficient, channel). The children are
        views of the scratch buffer for `depth`.
    """
    sample_count, channel_count = parent.shape
    tap_count = len(taps[0])
    block_coefficients = BLOCK_COEFFICIENTS // (2 if tap_count <= MAX_SHORT_FILTER_TAPS else 1)
    matrix = build_banded_matrix(taps, branch_paths, block_coefficients, parent.dtype)
    coefficient_count, inner_blocks, boundary_blocks, boundary_rows = _plan_blocks(
        sample_count, tap_count, block_coefficients
    )
    output_shape = (len(inner_blocks) + len(boundary_blocks), len(matrix), channel_count)
    output = _scratch_buffers.get_array(depth, output_shape, parent.dtype)

    if inner_blocks:
        hop = 2 * block_coefficients
        row_bytes = parent.strides[0]
        inner_inputs = as_strided(
            parent[inner_blocks.start * hop - tap_count + 2 :],
            shape=(len(inner_blocks), matrix.shape[1], channel_count),
            strides=(hop * row_bytes, row_bytes, parent.itemsize),
        )
        np.matmul(matrix, inner_inputs, out=output[inner_blocks.start : inner_blocks.stop])
    output[boundary_blocks] = matrix @ parent[boundary_rows]

    children = output.reshape(-1, len(branch_paths), channel_count)[:coefficient_count]
    return [children[:, branch_index] for branch_index in range(len(branch_paths))]


def _split_along_time(
    parent: np.ndarray, taps: Taps, branch_paths: BranchPaths, depth: int
) -> list[np.ndarray]:
    """Split `parent` as `_split_across_channels` does, where each column is contiguous instead.

    BLAS does not accept a matrix whose rows overlap in memory. The blocks are therefore multiplied
    in interleaved phases, within each of which no two blocks overlap.
    """
    sample_count, channel_count = parent.shape
    tap_count = len(taps[0])
    item_bytes = parent.itemsize
    block_coefficients = BLOCK_COEFFICIENTS * 8 // item_bytes
    coefficient_count, inner_blocks, boundary_blocks, boundary_rows = _plan_blocks(
        sample_count, tap_count, block_coefficients
    )
    hop = 2 * block_coefficients
    input_count = boundary_rows.shape[1]
    phase_count = -(-input_count // hop)

    boundary_inputs = parent.T[:, boundary_rows]
    inner_inputs = as_strided(
        parent[inner_blocks.start * hop - tap_count + 2 :],
        shape=(channel_count, len(inner_blocks), input_count),
        strides=(parent.strides[1], hop * item_bytes, item_bytes),
    )
    block_count = len(inner_blocks) + len(boundary_blocks)
    output_shape = (len(branch_paths), channel_count, block_count, block_coefficients)
    output = _scratch_buffers.get_array(depth, output_shape, parent.dtype)

    for branch_path, child in zip(branch_paths, output, strict=True):
        matrix = _build_transposed_matrix(taps, branch_path, block_coefficients, parent.dtype)
        for phase in range(min(phase_count, len(inner_blocks))):
            phase_output = child[:, inner_blocks.start + phase : inner_blocks.stop : phase_count]
            np.matmul(inner_inputs[:, phase::phase_count], matrix, out=phase_output)
        child[:, boundary_blocks] = boundary_inputs @ matrix
    return [child.reshape(channel_count, -1)[:, :coefficient_count].T for child in output]


@lru_cache(maxsize=64)
def _build_transposed_matrix(
    taps: Taps, branch_path: str, coefficient_count: int, dtype: np.dtype
) -> np.ndarray:
    """Return the banded matrix of one branch, contiguous and with shape (input, coefficient)."""
    matrix = build_banded_matrix(taps, (branch_path,), coefficient_count, dtype)
    return np.ascontiguousarray(matrix.T)
