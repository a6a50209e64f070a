"""The settings that the TEResNet and STFT-AECNN front ends share.

Both papers compute a separate STFT of each window, instead of one STFT of the whole stream.
"""

from edge.core.settings import Count
from edge.front_ends.windowed import WindowedFrontEnd


class WindowedStftFrontEnd(WindowedFrontEnd, frozen=True, kw_only=True):
    """The base class of front ends that transform each window independently."""

    frame_samples: Count
    """The length of one STFT frame."""
    frame_hop_samples: Count
    """The offset between consecutive STFT frames."""
    length_samples: Count
    """The length of one window."""
    stride_samples: Count
    """The offset between consecutive windows."""

    def __post_init__(self) -> None:
        if self.length_samples < max(self.frame_samples, self.stride_samples):
            raise ValueError(
                f"length_samples must be at least frame_samples ({self.frame_samples}) and "
                f"stride_samples ({self.stride_samples}), got {self.length_samples}"
            )
        if self.frame_samples > 4096:
            raise ValueError(f"frame_samples must be at most 4096, got {self.frame_samples}")

    @property
    def window_samples(self) -> int:
        """Equal to `length_samples`."""
        return self.length_samples

    @property
    def hop_samples(self) -> int:
        """Equal to `stride_samples`."""
        return self.stride_samples
