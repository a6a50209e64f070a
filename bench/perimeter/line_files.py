"""Writes a simulated line as consecutive HDF5 files, as an interrogator does."""

from pathlib import Path

import h5py

from edge.testing.line_workload import RATE_HZ, SPACING_M, LineWorkload

FILE_COUNT = 6
FILE_SAMPLES = 10_240
FILE_DURATION_S = FILE_SAMPLES / RATE_HZ
START_S = 1_750_000_000


def write_line_files(output_directory: Path, channel_count: int) -> list[Path]:
    """Write `FILE_COUNT` consecutive files from `START_S`, and return their paths in time order."""
    output_directory.mkdir(exist_ok=True)
    workload = LineWorkload(channel_count)
    paths = [output_directory / f"{file_index}.h5" for file_index in range(FILE_COUNT)]
    for file_index, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            file["data"] = workload.get_samples(file_index * FILE_SAMPLES, FILE_SAMPLES)
            start_s = START_S + file_index * FILE_DURATION_S
            file.attrs.update(fs=RATE_HZ, dx=SPACING_M, start_time=start_s)
    return paths
