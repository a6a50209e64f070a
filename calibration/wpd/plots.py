"""Plots the band ranking and the prefilter's drop-rate curve.

The plots are in their own module because they need Matplotlib, which the base install lacks.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from calibration.wpd.bands import Band
from edge.core.files import write_figure

if TYPE_CHECKING:
    from calibration.wpd.prefilter import FittedPrefilter

# This many of the highest-ranked bands are labelled with their index.
ANNOTATED_BAND_COUNT = 4


def plot_bands(bands: Sequence[Band], target: str, data_set_name: str, path: Path) -> None:
    """Plot each band's PSNR in both classes above its divergence, and save the figure.

    Args:
        bands: Every band, in frequency order.
        target: The target label, for the legend.
        data_set_name: The source of the tiles, for the title.
        path: The image file to write.
    """
    figure = Figure((10, 6), layout="constrained")
    psnr_axes, divergence_axes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    band_indices = [band.band for band in bands]

    target_statistics = [(band.target_psnr_db, band.target_psnr_spread_db) for band in bands]
    other_statistics = [(band.other_psnr_db, band.other_psnr_spread_db) for band in bands]
    series = ((target, "o", target_statistics), ("all other tiles", "s", other_statistics))
    for class_name, marker, statistics in series:
        mean_db, std_db = np.array(statistics).T
        psnr_axes.plot(
            band_indices, mean_db, marker=marker, markersize=3, label=escape_mathtext(class_name)
        )
        psnr_axes.fill_between(band_indices, mean_db - std_db, mean_db + std_db, alpha=0.15)

    for band in bands:
        if band.rank is not None and band.rank <= ANNOTATED_BAND_COUNT:
            psnr_axes.annotate(
                str(band.band),
                xy=(band.band, band.target_psnr_db),
                xytext=(0, 6),
                textcoords="offset points",
                ha="center",
            )

    excluded_indices = [band.band for band in bands if band.rank is None]
    if excluded_indices:
        exclusions = dict.fromkeys(band.exclusion for band in bands if band.exclusion)
        for axes in (psnr_axes, divergence_axes):
            axes.axvspan(
                excluded_indices[0] - 0.5,
                excluded_indices[-1] + 0.5,
                color="0.85",
                zorder=0,
                label=f"not ranked: {', '.join(exclusions)}",
            )

    psnr_axes.set(
        title=escape_mathtext(f"Wavelet-packet bands: {data_set_name}"),
        ylabel="PSNR (dB), mean and standard deviation",
    )
    psnr_axes.legend()

    divergence_axes.bar(band_indices, [band.divergence for band in bands])
    divergence_axes.set(
        xlabel=f"Band, in frequency order ({2 * bands[0].centre_hz:.1f} Hz each)",
        ylabel="Jensen-Shannon\ndivergence of the\nstandard deviation",
    )
    write_figure(figure, path, dpi=120)


def plot_prefilters(fits: dict[str, "FittedPrefilter"], data_set_name: str, path: Path) -> None:
    """Plot each prefilter's drop rate against its recall, and save the figure.

    Args:
        fits: The fitted prefilter of each label.
        data_set_name: The source of the tiles, for the title.
        path: The image file to write.
    """
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, fit in fits.items():
        legend_text = escape_mathtext(
            f"{label}: {fit.component_count} component(s), degree {fit.degree}, "
            f"class weight {fit.class_weight}, AUC {fit.auc:.3f}"
        )
        (curve,) = axes.step(fit.recalls, fit.drop_rates, where="post", label=legend_text)
        axes.plot(fit.recall, fit.drop_rate, "o", color=curve.get_color(), clip_on=False)

    axes.set(
        title=escape_mathtext(f"Prefilter on validation tiles: {data_set_name}"),
        xlabel="Recall (the dot marks the chosen threshold)",
        ylabel="Drop rate",
        xlim=(0.8, 1),
        ylim=(0, 1),
    )
    axes.grid(alpha=0.3)
    axes.legend()
    write_figure(figure, path, dpi=120)


def escape_mathtext(text: str) -> str:
    """Escape the dollar signs in `text`, so that Matplotlib does not parse a name as mathtext."""
    return text.replace("$", r"\$")
