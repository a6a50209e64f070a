"""The wavelet-packet paper's front end and prefilter.

Each tile of samples by channels is decomposed independently. As in the paper, the input is not
normalised, so a model is valid only at the gain that it was trained at.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations_with_replacement, pairwise

import numpy as np

from edge.core.settings import Count, Settings
from edge.dsp.packet_tree import decompose_bands
from edge.dsp.sliding_window import SlidingWindow
from edge.dsp.wavelet import count_coefficients
from edge.front_ends.base import Layout, Windows
from edge.front_ends.wavelet_base import WaveletFrontEnd
from edge.front_ends.windowed import WindowedFrontEnd

# Features are clipped to this multiple of the coefficients' typical standard deviation. Without a
# limit, the tile with the highest level would determine the scale of the int8 input.
INPUT_LIMIT = 16


class Prefilter(Settings, frozen=True, kw_only=True):
    """The paper's gate: logistic regression on polynomial terms of principal components.

    Its input is the standard deviation of each band. The standardisation of the input and of the
    terms is folded into the fields.
    """

    mean: tuple[float, ...]
    """The offset that is subtracted from each band's standard deviation."""
    components: tuple[tuple[float, ...], ...]
    """The PCA projection, with shape (component, band)."""
    degree: Count
    """The highest degree of the polynomial terms."""
    weights: tuple[float, ...]
    """One weight per term, in the order of scikit-learn's PolynomialFeatures: constant first."""

    def compute_logits(self, band_stds: np.ndarray) -> np.ndarray:
        """Return one logit per tile for `band_stds`, which has shape (tile, band)."""
        projections = (band_stds - np.array(self.mean)) @ np.array(self.components).T
        factors = np.column_stack([projections, np.ones(len(projections))])
        factor_indices = _build_term_factor_indices(len(self.components), self.degree)
        terms = factors[:, factor_indices].prod(axis=2)
        return terms @ np.array(self.weights)


@lru_cache(maxsize=4)
def _build_term_factor_indices(component_count: int, degree: int) -> np.ndarray:
    """Return the indices of the components that each term multiplies, with shape (term, degree).

    Terms of lower degree are padded with the index -1, which selects a constant factor of 1.
    """
    rows = []
    for term_degree in range(degree + 1):
        padding = (-1,) * (degree - term_degree)
        for component_indices in combinations_with_replacement(range(component_count), term_degree):
            rows.append(component_indices + padding)
    return np.array(rows)


def convert_increments_to_signal(increments: np.ndarray) -> np.ndarray:
    """Integrate `increments`, (time, channel), and subtract each channel's mean.

    A missing increment counts as zero. `increments` is not modified.
    """
    signal = np.nan_to_num(increments)
    # Adding row by row is several times faster than np.cumsum along the first axis.
    for row, next_row in pairwise(signal):
        next_row += row
    signal -= signal.mean(axis=0)
    return signal


class WpdFrontEnd(
    WaveletFrontEnd, WindowedFrontEnd, tag="wavelet-tiles", frozen=True, kw_only=True
):
    """Computes images of wavelet coefficients for each tile. A tile is scored as one cell."""

    length_samples: Count
    """The length of one window."""
    stride_samples: Count
    """The offset between consecutive windows."""
    tile_channels: Count
    """The number of channels in a tile."""
    bands: tuple[int, ...]
    """The indices of the bands that the network reads."""
    prefilter_bands: tuple[int, ...]
    """The indices of the bands whose standard deviations the prefilters read."""
    input_scale: float = 1.0
    """A factor, fitted in training, that scales the training data's coefficients to about 1."""
    prefilters: tuple[Prefilter, ...] = ()
    """One fitted prefilter per label. A tile reaches the network if it passes any of them."""

    def __post_init__(self) -> None:
        band_count = 2**self.level
        for key, bands in (("bands", self.bands), ("prefilter_bands", self.prefilter_bands)):
            if not bands or not all(0 <= band < band_count for band in bands):
                raise ValueError(
                    f"{key} must be one or more band indices from 0 to {band_count - 1}, "
                    f"got {list(bands)!s:.200}"
                )
        if self.stride_samples > self.length_samples:
            raise ValueError(
                f"stride_samples must be at most length_samples ({self.length_samples}), "
                f"got {self.stride_samples}"
            )

    @property
    def window_samples(self) -> int:
        """Equal to `length_samples`."""
        return self.length_samples

    @property
    def hop_samples(self) -> int:
        """Equal to `stride_samples`."""
        return self.stride_samples

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The axes are (coefficient, channel, band)."""
        coefficient_count = count_coefficients(self.length_samples, len(self.taps[0]), self.level)
        return coefficient_count, self.tile_channels, len(self.bands)

    def compute_layout(self, spacing_m: float | None) -> Layout:
        """Return one cell per tile. `spacing_m` is required, but does not affect the layout."""
        self.validate_spacing_m(spacing_m, min_spacing_m=0, max_spacing_m=np.inf)
        return Layout(cell_channels=self.tile_channels, tile_cells=1)

    def decompose_tile(
        self, increments: np.ndarray, image_bands: tuple[int, ...], std_bands: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Decompose one tile into coefficient images and standard deviations.

        Args:
            increments: The tile, with shape (time, channel) and at most `tile_channels` channels.
            image_bands: The bands whose coefficients are returned.
            std_bands: The bands whose standard deviations are returned.

        Returns:
            The images, (band, coefficient, channel), padded by reflection to `tile_channels`; and
            the standard deviations over the unpadded tile, with shape (band,).
        """
        coefficients = decompose_bands(
            convert_increments_to_signal(increments), self.taps, self.level, image_bands + std_bands
        )
        images = coefficients[: len(image_bands)]
        band_stds = coefficients[len(image_bands) :].std(axis=(1, 2))
        padding_channels = self.tile_channels - increments.shape[1]
        return np.pad(images, ((0, 0), (0, 0), (0, padding_channels)), "symmetric"), band_stds

    def as_features(self, images: np.ndarray) -> np.ndarray:
        """Scale and clip `images`, (..., band, coefficient, channel), and move the bands last."""
        scaled_images = np.moveaxis(images, -3, -1) * np.float32(self.input_scale)
        return np.clip(scaled_images, -INPUT_LIMIT, INPUT_LIMIT)

    def compute_gate_logits(self, band_stds: np.ndarray) -> np.ndarray:
        """Return each tile's highest prefilter logit, for `band_stds` with shape (tile, band)."""
        logits = [prefilter.compute_logits(band_stds) for prefilter in self.prefilters]
        return np.max(logits, axis=0)

    def create_windower(self, layout: Layout) -> Callable[[np.ndarray], Windows]:
        """Create a windower whose novelty is the gate logit, or +inf if there is no prefilter."""
        increment_buffer = SlidingWindow(self.length_samples, self.stride_samples)
        std_bands = self.prefilter_bands if self.prefilters else ()

        def build_windows(increments: np.ndarray) -> Windows:
            windows = increment_buffer.push(increments)
            first_channels = range(0, increments.shape[1], self.tile_channels)
            novelty = np.full((len(windows), len(first_channels)), np.inf)
            features = np.empty((*novelty.shape, *self.feature_shape), np.float32)

            for window_index, tile_index in np.ndindex(novelty.shape):
                first_channel = first_channels[tile_index]
                tile = windows[window_index, :, first_channel : first_channel + self.tile_channels]
                images, band_stds = self.decompose_tile(tile, self.bands, std_bands)
                features[window_index, tile_index] = self.as_features(images)
                if std_bands:
                    (gate_logit,) = self.compute_gate_logits(band_stds[None])
                    novelty[window_index, tile_index] = gate_logit

            def select_features(window_indices: np.ndarray, tile_indices: np.ndarray) -> np.ndarray:
                return features[window_indices, tile_indices]

            return Windows(novelty, select_features)

        return build_windows
