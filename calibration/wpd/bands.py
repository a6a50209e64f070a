"""Ranks wavelet-packet bands by how well they distinguish a target class from other tiles.

The network receives only a few bands. They are selected with the wavelet paper's two measures: the
single-image PSNR, and the divergence between the classes' distributions of the standard deviation.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from calibration.wpd.tiles import Tile
from edge.core.errors import DataError
from edge.dsp.packet_tree import decompose_bands
from edge.dsp.wavelet import compute_band_path
from edge.front_ends.wavelet_base import WaveletFrontEnd
from edge.front_ends.wpd import convert_increments_to_signal

HISTOGRAM_BINS = 16
# This fraction of the highest bands (60 to 63 of 64) is not ranked, because filter leakage makes
# them mirror the lowest bands.
LEAKAGE_FRACTION = 1 / 16
# The values of `Band.exclusion`.
LEAKAGE = "leakage"
ABOVE_NYQUIST = "above Nyquist"


@dataclass(frozen=True)
class Band:
    """The statistics of one band over a set of tiles. The field names are also JSON keys."""

    band: int
    """The band's index, in frequency order."""
    path: str
    """The band's path in the wavelet-packet tree."""
    centre_hz: float
    target_psnr_db: float
    """The mean PSNR of the tiles that contain the target."""
    target_psnr_spread_db: float
    """The standard deviation of the PSNR of those tiles."""
    other_psnr_db: float
    """The mean PSNR of all other tiles."""
    other_psnr_spread_db: float
    divergence: float
    """The Jensen-Shannon divergence, from 0 to 1, between the target's tiles and the others.

    It compares their distributions of the standard deviation of the band's coefficients.
    """
    rank: int | None
    """The rank by `target_psnr_db`, where 1 is the highest. It is None for an excluded band."""
    exclusion: str | None = None
    """The reason that the band has no rank, which is `LEAKAGE` or `ABOVE_NYQUIST`."""


def compute_psnr_db(images: np.ndarray) -> np.ndarray:
    """Return each image's single-image PSNR: its range divided by its standard deviation, in dB.

    `images` has shape (band, ...), and the result has shape (band,). A constant image gives NaN.
    """
    pixels = images.reshape(len(images), -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return 20 * np.log10(np.ptp(pixels, axis=1) / pixels.std(axis=1, ddof=1))


def compute_jensen_shannon_divergence(values_a: np.ndarray, values_b: np.ndarray) -> float:
    """Return the Jensen-Shannon divergence of two one-dimensional samples, in bits from 0 to 1.

    The distributions are histograms whose bins hold equal fractions of the pooled values.
    """
    quantiles = np.arange(1, HISTOGRAM_BINS) / HISTOGRAM_BINS
    bin_edges = np.quantile(np.concatenate([values_a, values_b]), quantiles)
    p = _compute_histogram(values_a, bin_edges)
    q = _compute_histogram(values_b, bin_edges)
    return float((_compute_mixture_divergence(p, q) + _compute_mixture_divergence(q, p)) / 2)


def _compute_histogram(values: np.ndarray, bin_edges: np.ndarray) -> np.ndarray:
    """Return the fraction of `values` in each bin. `bin_edges` holds only the interior edges."""
    return np.bincount(np.searchsorted(bin_edges, values), minlength=HISTOGRAM_BINS) / len(values)


def _compute_mixture_divergence(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Return the Kullback-Leibler divergence of `p` from the mean of `p` and `q`, in bits."""
    is_nonzero = p > 0
    return p[is_nonzero] @ np.log2(2 * p[is_nonzero] / (p + q)[is_nonzero])


def rank_bands(tiles: Iterable[Tile], target: str, front_end: WaveletFrontEnd) -> list[Band]:
    """Compute the statistics and the rank of every band, and return them in frequency order.

    A band has no rank if its centre is above the Nyquist frequency of any tile's recording, because
    in an upsampled tile it contains only resampling artefacts.

    Args:
        tiles: The labelled tiles. Those whose coefficients are all zero are ignored.
        target: The label to distinguish from all others.
        front_end: Supplies the wavelet, the decomposition level and the sample rate.

    Raises:
        DataError: Every tile has the label `target`, or none has.
    """
    band_count = 2**front_end.level
    tile_statistics = []
    target_flags = []
    labels = set()
    nyquist_hz = math.inf
    for tile in tiles:
        images = decompose_bands(
            convert_increments_to_signal(tile.increments),
            front_end.taps,
            front_end.level,
            range(band_count),
        )
        labels |= tile.labels
        if images.any():
            tile_statistics.append((compute_psnr_db(images), images.std(axis=(1, 2))))
            target_flags.append(target in tile.labels)
            nyquist_hz = min(nyquist_hz, tile.source_rate_hz / 2)

    is_target = np.array(target_flags)
    if is_target.all() or not is_target.any():
        raise DataError(
            f"expected tiles both with and without the target label {target}, but the labels are "
            f"{', '.join(sorted(labels))}"
        )

    # Both arrays have shape (band, tile).
    psnr_db, stds = np.array(tile_statistics).transpose(1, 2, 0)
    centres_hz = (np.arange(band_count) + 0.5) * front_end.rate_hz / 2 / band_count
    recorded_band_count = int((centres_hz <= nyquist_hz).sum())
    ranked_band_count = min(recorded_band_count, band_count - int(band_count * LEAKAGE_FRACTION))
    ranking = np.argsort(-psnr_db[:ranked_band_count, is_target].mean(axis=1)).tolist()

    bands = []
    for band_index in range(band_count):
        target_psnr_db = psnr_db[band_index, is_target]
        other_psnr_db = psnr_db[band_index, ~is_target]
        divergence = compute_jensen_shannon_divergence(
            stds[band_index, is_target], stds[band_index, ~is_target]
        )
        exclusion = None
        if band_index >= ranked_band_count:
            exclusion = LEAKAGE if band_index < recorded_band_count else ABOVE_NYQUIST
        band = Band(
            band=band_index,
            path=compute_band_path(band_index, front_end.level),
            centre_hz=float(centres_hz[band_index]),
            target_psnr_db=float(target_psnr_db.mean()),
            target_psnr_spread_db=float(target_psnr_db.std()),
            other_psnr_db=float(other_psnr_db.mean()),
            other_psnr_spread_db=float(other_psnr_db.std()),
            divergence=divergence,
            rank=None if exclusion else ranking.index(band_index) + 1,
            exclusion=exclusion,
        )
        bands.append(band)
    return bands
