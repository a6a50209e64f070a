"""Time this project's wavelet-packet decomposition against PyWavelets.

The comparisons cover the `wpd-paper` front end, and the public function `wavelet_bands`.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bench.harness.rows import Row
from bench.harness.runtimes import RunnersByName
from bench.harness.selective_pywt import compute_pywt_bands
from bench.harness.timing_comparison import TimingCase, compare_throughput
from edge.dsp import wavelet_bands
from edge.dsp.packet_tree import decompose_bands
from export.tasks.registry import load_recipe
from export.tasks.wpd import WpdRecipe

LIBRARY_CASES = (
    ("db12", 6, (2, 4), (6400, 128), "float32"),
    ("sym8", 4, tuple(range(16)), (20_000, 64), "float64"),
    ("coif3", 5, (1, 2, 3), (1_000_000, 1), "float64"),
    ("db4", 3, (0, 5), (4000, 2000), "float32"),
    ("haar", 5, (1, 2, 3), (8192, 256), "float32"),
    ("db2", 3, (1, 2), (50_000, 4), "float64"),
)
"""Each case has a wavelet, a level, the bands, the input's shape (time, channel), and its dtype."""


class WpdPeers:
    """The decomposition of the `wpd-paper` recipe, in this project and in PyWavelets."""

    def build_front_end_runners(self, signals: np.ndarray) -> RunnersByName:
        """Return both decompositions of one tile of `signals`, which has shape (channel, time).

        Neither runner includes the rest of the front end, so they do the same work.
        """
        recipe = load_recipe("wpd-paper")
        assert isinstance(recipe, WpdRecipe)
        front_end = recipe.front_end
        level = front_end.level
        bands = front_end.bands
        samples = np.ascontiguousarray(signals.T)
        return {
            "ours": partial(decompose_bands, samples, front_end.taps, level, bands),
            "PyWavelets": partial(compute_pywt_bands, signals, front_end.wavelet, level, bands),
        }


def compare_with_pywavelets() -> Iterator[Row]:
    """Yield the speed-up of `wavelet_bands` over PyWavelets for each of `LIBRARY_CASES`.

    Each implementation receives the samples in the memory order in which it is fastest.
    """
    for wavelet, level, bands, shape, dtype in LIBRARY_CASES:
        samples = np.random.default_rng(0).standard_normal(shape).astype(dtype)
        signals = np.ascontiguousarray(samples.T)
        cases = {
            "ours": TimingCase(partial(wavelet_bands, samples, wavelet, level, bands), 1),
            "peer": TimingCase(partial(compute_pywt_bands, signals, wavelet, level, bands), 1),
        }
        throughputs = compare_throughput(cases)
        speed_up = throughputs["ours"] / throughputs["peer"]

        label = (
            f"`wavelet_bands` speed-up over PyWavelets: {wavelet}, {len(bands)} bands of level "
            f"{level}, {shape[0]:,} by {shape[1]} {dtype}"
        )
        yield Row(label, speed_up, "x", "simulated noise", at_least=4)
