"""The `speed` part for a trained `wpd-paper` bundle: the speed-up that its prefilter gives.

The cascade runs the network only on the tiles that the prefilter passes. It is compared with the
network alone, both without the front end, as in the paper, and with it.
"""

from collections.abc import Iterator

import numpy as np

from bench.harness.rows import Row
from bench.harness.timing_comparison import TimingCase, compare_throughput
from calibration.wpd.tiles import iter_simulated_tiles
from edge import Model
from edge.front_ends.wpd import WpdFrontEnd
from edge.model.loading import WindowedModel

DATA_DESCRIPTION = "simulated"
TILE_COUNT = 100
SEED = 7_000_000


def measure_cascade(model: Model, scale: float) -> Iterator[Row]:
    """Yield the drop rate, throughputs and speed-ups on `TILE_COUNT * scale` simulated tiles."""
    front_end = model.manifest.front_end
    assert isinstance(front_end, WpdFrontEnd)
    assert isinstance(model, WindowedModel)
    tile_shape = (front_end.length_samples, front_end.tile_channels)
    tile_count = round(TILE_COUNT * scale)
    tiles = [
        tile.increments
        for tile in iter_simulated_tiles(SEED, tile_count, front_end.rate_hz, tile_shape)
    ]

    def run_front_end(std_bands: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the tiles' features, and the standard deviations of `std_bands`, (tile, band)."""
        decompositions = [
            front_end.decompose_tile(tile, front_end.bands, std_bands) for tile in tiles
        ]
        images, band_stds = zip(*decompositions, strict=True)
        return front_end.as_features(np.array(images)), np.array(band_stds)

    def run_cascade(features: np.ndarray, band_stds: np.ndarray) -> None:
        model.compute_logits(features[front_end.compute_gate_logits(band_stds) > 0])

    features, band_stds = run_front_end(front_end.prefilter_bands)
    features = np.ascontiguousarray(features)
    runners = {
        "network": lambda: model.compute_logits(features),
        "cascade": lambda: run_cascade(features, band_stds),
        "front end and network": lambda: model.compute_logits(run_front_end(std_bands=())[0]),
        "front end and cascade": lambda: run_cascade(*run_front_end(front_end.prefilter_bands)),
    }
    cases = {name: TimingCase(run, len(tiles)) for name, run in runners.items()}
    tiles_per_s = compare_throughput(cases)

    dropped_percent = 100 * np.mean(front_end.compute_gate_logits(band_stds) <= 0)
    yield Row("Tiles that the prefilter drops", dropped_percent, "%", DATA_DESCRIPTION)

    yield Row("Tiles per second, network alone", tiles_per_s["network"], "", DATA_DESCRIPTION)
    speed_up = tiles_per_s["cascade"] / tiles_per_s["network"]
    label = "Cascade's speed-up over the network alone"
    yield Row(label, speed_up, "x", DATA_DESCRIPTION)

    label = "Tiles per second, front end and network"
    yield Row(label, tiles_per_s["front end and network"], "", DATA_DESCRIPTION)
    speed_up = tiles_per_s["front end and cascade"] / tiles_per_s["front end and network"]
    label = "Cascade's speed-up, with the front end included in both times"
    yield Row(label, speed_up, "x", DATA_DESCRIPTION)
