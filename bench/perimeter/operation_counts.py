"""Calculates the arithmetic and the memory traffic for each input sample of a line.

The counts follow from the array shapes of each stage. Unlike timings, they also apply to other
hardware, such as a board.
"""

from collections.abc import Iterator

from bench.harness.rows import Row
from edge import Model
from edge.dsp import screen
from edge.dsp.packet_stream import LEVELS_PER_STAGE
from edge.dsp.wavelet import build_split_matrix, compute_band_path, find_branches
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.testing.line_workload import SPACING_M

DATA_DESCRIPTION = "counted"
SAMPLE_BYTES = 2
FLOAT_BYTES = 4
# The kernel copies each sample from the socket directly to its position in shared memory.
INTAKE_COPIES = 1
# Each sample is read for the evidence buffer, copied to a buffer until its hop is complete, and
# read from that buffer.
DETECTOR_SAMPLE_ACCESSES = 4
# Each sample is cast to float, read, differenced, and read by the first stage.
FLOAT_SAMPLE_ACCESSES = 4
# Each coefficient is read once for its power, and once for its product with the common mode.
COEFFICIENT_ACCESSES = 2
# With one channel per cell, channel selection and the evidence buffer each read every channel. Each
# selected sample is written, copied to a buffer and read. Laser noise is estimated and subtracted,
# and then the coefficients are squared and pooled.
FULL_WIDTH_READS = 2
SELECTED_SAMPLE_ACCESSES = 4
SELECTED_COEFFICIENT_ACCESSES = 10


def count_operations_per_sample(model: Model) -> Iterator[Row]:
    """Count the FLOPs and the bytes accessed for each int16 sample at the rate of `model`.

    The counts exclude the periodic snapshots that check the line's health and detect fading.
    """
    front_end = model.manifest.front_end
    assert isinstance(front_end, PerimeterFrontEnd)
    count_work = _count_screening_work if front_end.screens_all_channels else _count_selective_work
    transform_flops, detector_bytes = count_work(front_end)

    cell_samples = front_end.hop_samples * front_end.count_cell_channels(SPACING_M)
    network_flops = model.manifest.window_flops / cell_samples
    yield Row("FLOPs per sample, transform", transform_flops, "", DATA_DESCRIPTION)
    yield Row("FLOPs per sample, network", network_flops, "", DATA_DESCRIPTION)
    row_label = "Bytes read and written per sample"
    yield Row(f"{row_label}, intake", 2 * INTAKE_COPIES * SAMPLE_BYTES, "", DATA_DESCRIPTION)
    yield Row(f"{row_label}, detector", detector_bytes, "", DATA_DESCRIPTION)


def _count_selective_work(front_end: PerimeterFrontEnd) -> tuple[float, float]:
    """Return the FLOPs and the bytes per sample, if one channel of each cell is transformed."""
    band_paths = [compute_band_path(band, front_end.level) for band in front_end.bands]
    cell_channels = front_end.count_cell_channels(SPACING_M)

    # These totals are for one sample of a cell's selected channel.
    transform_flops = 0.0
    float_accesses = 3.0  # Each selected sample is cast to float, read and differenced.
    for depth in range(0, front_end.level, LEVELS_PER_STAGE):
        for branch_paths in find_branches(band_paths, depth, LEVELS_PER_STAGE).values():
            matrix, hop = build_split_matrix(front_end.taps, branch_paths)
            transform_flops += 2 * matrix.size / hop / 2**depth
            # Each split after the first copies its input to follow the rows that it has retained.
            copy_accesses = 2 if depth else 0
            float_accesses += (1 + copy_accesses + len(matrix) / hop) / 2**depth
    float_accesses += SELECTED_COEFFICIENT_ACCESSES * len(band_paths) / 2**front_end.level

    cell_bytes = SELECTED_SAMPLE_ACCESSES * SAMPLE_BYTES + float_accesses * FLOAT_BYTES
    detector_bytes = FULL_WIDTH_READS * SAMPLE_BYTES + cell_bytes / cell_channels
    return transform_flops / cell_channels, detector_bytes


def _count_screening_work(front_end: PerimeterFrontEnd) -> tuple[float, float]:
    """Return the FLOPs and the bytes per sample, if every channel is transformed."""
    first_matrix = screen.build_first_stage_matrix(front_end.taps)
    second_matrix = screen.build_second_stage_matrix(
        front_end.taps, front_end.level, front_end.bands, front_end.frame_coefficients
    )
    frame_samples = front_end.hop_samples / front_end.hop_frames

    transform_flops = 2 * (
        first_matrix.size / screen.BLOCK_SAMPLES + second_matrix.size / frame_samples
    )

    # Each output is written once. The second stage reads the decimated signal, and every other
    # output is a coefficient.
    output_count = len(first_matrix) / screen.BLOCK_SAMPLES + len(second_matrix) / frame_samples
    decimated_count = 1 / screen.DECIMATION
    float_accesses = (
        FLOAT_SAMPLE_ACCESSES
        + output_count
        + decimated_count
        + COEFFICIENT_ACCESSES * (output_count - decimated_count)
    )
    detector_bytes = DETECTOR_SAMPLE_ACCESSES * SAMPLE_BYTES + float_accesses * FLOAT_BYTES
    return transform_flops, detector_bytes
