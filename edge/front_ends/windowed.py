"""The interface of front ends whose windows are scored independently of each other.

The network of such a front end has no state, so a gate can skip windows, and any thread or process
can score any window.
"""

import numpy as np

from edge.front_ends.base import FrontEnd, Windows


class WindowedFrontEnd(FrontEnd, frozen=True, kw_only=True):
    """A front end whose windower returns each tile's novelty and complete network input."""

    def compute_cell_features(self, windows: Windows) -> np.ndarray:
        """Return shape (window, tile, *feature_shape), with NaN for each invalid window."""
        valid_features = windows.compute_all_features()
        is_valid = ~np.isnan(windows.novelty)
        features = np.full((*is_valid.shape, *valid_features.shape[1:]), np.nan, np.float32)
        features[is_valid] = valid_features
        return features

    def compute_example_duration_s(self, frame_count: int) -> float:
        """Return `window_s`, because a training example is one window."""
        return self.window_s
