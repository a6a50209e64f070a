"""Measures the speed of scanning a 60 km line from HDF5 files, and compares it with xdas.

xdas only resamples the same signal and computes its power in four bands.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import scipy.signal
import xdas
import xdas.signal

from bench.harness.rows import Row
from bench.harness.timing_comparison import TimingCase, compare_throughput
from bench.perimeter.line_files import FILE_COUNT, FILE_SAMPLES, write_line_files
from bench.perimeter.live import LINE_CHANNEL_COUNT
from edge import Model
from edge.scan.scan import Scan
from edge.testing.line_workload import RATE_HZ, SPACING_M

DATA_DESCRIPTION = "simulated"
PEER_CHANNEL_COUNT = 500
"""xdas has its highest throughput on arrays of about this many channels."""
DECIMATION = 4
FRAME_SAMPLES = 32
"""The number of decimated samples over which the peer averages each band's power."""
BANDS_HZ = ((8, 23), (23, 39), (39, 62), (62, 94))


def measure_file_scan(model: Model, scale: float, *, has_peer: bool) -> Iterator[Row]:
    """Measure the CPU load of a scan relative to real time, and its speed-up over xdas.

    `scale` multiplies the channel count of the files that `model` scans. xdas does different work,
    and is timed only if `has_peer` is true.
    """
    channel_count = round(LINE_CHANNEL_COUNT * scale)
    duration_s = FILE_COUNT * (FILE_SAMPLES / RATE_HZ)
    with tempfile.TemporaryDirectory() as data_directory:
        paths = write_line_files(Path(data_directory), channel_count)
        cases = {
            "ours": TimingCase(
                lambda: list(Scan(model, paths, is_continuous=True).iter_reports()),
                duration_s * channel_count,
            ),
        }
        if has_peer:
            peer_paths = write_line_files(Path(data_directory, "peer"), PEER_CHANNEL_COUNT)
            cases["xdas"] = TimingCase(
                lambda: [_compute_xdas_band_powers(path) for path in peer_paths],
                duration_s * PEER_CHANNEL_COUNT,
            )
        throughputs = compare_throughput(cases, round_count=3)

    load_percent = 100 * channel_count / throughputs["ours"]
    row_label = f"Scan of {channel_count:,} channels from HDF5 files"
    yield Row(row_label, load_percent, "% of a core", DATA_DESCRIPTION)
    if has_peer:
        speed_up = throughputs["ours"] / throughputs["xdas"]
        row_label = "  speed-up over xdas resampling and computing four band powers"
        yield Row(row_label, speed_up, "x", DATA_DESCRIPTION, at_least=12)


def _compute_xdas_band_powers(path: Path) -> list[np.ndarray]:
    """Return the power of the file at `path` in each of `BANDS_HZ`, with shape (frame, channel).

    Unlike a scan, this keeps no filter state between files, and has no noise floor or network.
    """
    with h5py.File(path) as file:
        samples = file["data"].astype(np.float32)[:]
    coordinates = {
        "time": {
            "tie_indices": [0, FILE_SAMPLES - 1],
            "tie_values": [0, (FILE_SAMPLES - 1) / RATE_HZ],
            "sampling_interval": 1 / RATE_HZ,
        },
        "distance": SPACING_M * np.arange(samples.shape[1]),
    }
    decimated = xdas.signal.resample_poly(
        xdas.DataArray(samples, coordinates), 1, DECIMATION, dim="time", parallel=False
    )

    band_powers = []
    for band_hz in BANDS_HZ:
        sos = scipy.signal.butter(4, band_hz, "bandpass", fs=RATE_HZ / DECIMATION, output="sos")
        filtered = xdas.signal.sosfilt(
            sos.astype(np.float32), decimated, dim="time", parallel=False
        ).values
        band_powers.append(
            np.square(filtered).reshape(-1, FRAME_SAMPLES, filtered.shape[1]).mean(axis=1)
        )
    return band_powers
