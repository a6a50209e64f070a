"""Simulates the data sets of the classification recipes.

Simulated clips are written to disk as an ordinary data set, so that training and evaluation read
them with the same code as real recordings.
"""

import dataclasses
from pathlib import Path

import numpy as np

from calibration.data.background import Background
from calibration.data.labels import BACKGROUND, LabelledFile
from calibration.data.layouts import DataSet, open_data_set, read_split
from calibration.data.simulated_events import (
    KINDS,
    EventWaveformGenerator,
    iter_simulated_noises,
    write_clips,
)
from edge.simulate.baseline_steps import BASELINE_STEP
from edge.simulate.events import NUISANCE_GENERATORS, synthesise_event_waveforms
from edge.simulate.ground_events import synthesise_varied_waveforms
from export.tasks.classification.recipe import ClassificationRecipe
from export.tasks.classification.recorded_waveforms import RecordedWaveforms

# With augmentation, windows are cut from a clip at random offsets. The clip is therefore about
# CLIP_WINDOWS windows long, and MARGIN_CHANNELS wider than a stack.
CLIP_WINDOWS = 2.1
MARGIN_CHANNELS = 4
# With augmentation, these kinds have several waveform models, so each site gets additional clips.
VARIED_KINDS = 4 * ("digging",) + 3 * ("walking",)
# With augmentation, each site also gets these clips, which are background.
STEP_KINDS = 3 * (BASELINE_STEP,)
# The number of noise clips that are simulated for a data set that has no background.
BACKGROUND_SITE_COUNT = 40
# A site's background is divided by time into this many groups.
SITE_GROUP_COUNT = 10


def select_waveform_generator(
    recipe: ClassificationRecipe, sounds_directory: Path | None
) -> EventWaveformGenerator:
    """Return the generator of event waveforms, which mixes in `sounds_directory` if it is given."""
    if sounds_directory is not None:
        return RecordedWaveforms(sounds_directory).generate_waveforms
    return synthesise_varied_waveforms if recipe.training.augment else synthesise_event_waveforms


def simulate_data_set(
    output_directory: Path, recipe: ClassificationRecipe, generate_waveforms: EventWaveformGenerator
) -> DataSet:
    """Write clips of events on simulated noise, and open them as a data set.

    Args:
        output_directory: The directory for the clips and their `labels.csv`.
        recipe: Defines the seed, the clips' shape and sample rate, and the number of sites. Each
            site is one group.
        generate_waveforms: Generates the signal of each event.
    """
    settings = recipe.training
    rate_hz = recipe.front_end.rate_hz
    sample_count, channel_count = _compute_clip_shape(recipe)
    noises = iter_simulated_noises(
        settings.seed, settings.simulated_sites, (sample_count, channel_count), rate_hz
    )

    kinds: tuple[str, ...] = KINDS
    if settings.augment:
        kinds = (*KINDS, *NUISANCE_GENERATORS, *NUISANCE_GENERATORS, *VARIED_KINDS, *STEP_KINDS)
    write_clips(
        output_directory,
        seed=settings.seed,
        noises=noises,
        sample_count=sample_count,
        rate_hz=rate_hz,
        kinds=kinds,
        randomise_onsets=settings.augment,
        generate_waveform=generate_waveforms,
    )
    return open_data_set(output_directory, rate_hz, spacing_m=None)


def simulate_data_set_on_background(
    output_directory: Path,
    recipe: ClassificationRecipe,
    background: Background,
    generate_waveforms: EventWaveformGenerator,
) -> DataSet:
    """Write clips of events on segments of a site's background, and open them as a data set.

    Args:
        output_directory: The directory for the clips and their `labels.csv`.
        recipe: Defines the seed, the clips' duration and width, and the number of segments.
        background: The site's noise, whose sample rate the clips keep. Its duration is divided into
            `SITE_GROUP_COUNT` groups.
        generate_waveforms: Generates the signal of each event.
    """
    settings = recipe.training
    rng = np.random.default_rng(settings.seed)
    rate_hz = background.info.rate_hz
    model_sample_count, channel_count = _compute_clip_shape(recipe)
    sample_count = round(model_sample_count * recipe.front_end.compute_input_ratio(rate_hz))
    segment_count = settings.simulated_sites
    segment_samples = 2 * sample_count

    def read_noise_segment(segment_index: int) -> tuple[str, np.ndarray]:
        """Return a segment's group, and its samples on a random range of channels."""
        max_start_index = len(background.sample_range) - segment_samples
        start_index = segment_index * max_start_index // segment_count
        segment = background.slice_samples(start_index, start_index + segment_samples)

        first_channel = rng.integers(max(1, background.info.channel_count - channel_count + 1))
        channel_slice = slice(first_channel, first_channel + channel_count)
        noise = np.concatenate([block[:, channel_slice] for block in segment.iter_blocks()])

        group = f"{background.name}-{segment_index * SITE_GROUP_COUNT // segment_count}"
        return group, np.nan_to_num(noise - noise[:1].astype(np.float64))

    write_clips(
        output_directory,
        seed=settings.seed,
        noises=map(read_noise_segment, range(segment_count)),
        sample_count=sample_count,
        rate_hz=rate_hz,
        # A site's background may contain no step, and fine-tuning must not unlearn them.
        kinds=(*KINDS, BASELINE_STEP) if settings.augment else KINDS,
        randomise_onsets=True,
        generate_waveform=generate_waveforms,
    )
    return open_data_set(output_directory, rate_hz, spacing_m=None)


def simulate_background_files(
    output_directory: Path, recipe: ClassificationRecipe, data_set: DataSet
) -> list[LabelledFile]:
    """Write clips of simulated noise to `output_directory`, and return them labelled as background.

    Each clip is two windows of `recipe` long and one stack wide, at the sample rate of `data_set`.
    """
    seed = recipe.training.seed
    rate_hz = data_set.rate_hz or recipe.front_end.rate_hz
    sample_count = round(2 * recipe.front_end.window_s * rate_hz)
    shape = (sample_count, recipe.front_end.stack_channels)
    write_clips(
        output_directory,
        seed=seed,
        noises=iter_simulated_noises(seed, BACKGROUND_SITE_COUNT, shape, rate_hz),
        sample_count=sample_count,
        rate_hz=rate_hz,
        kinds=(BACKGROUND,),
    )
    files = read_split(output_directory, "train")
    return [dataclasses.replace(file, rate_hz=rate_hz) for file in files]


def _compute_clip_shape(recipe: ClassificationRecipe) -> tuple[int, int]:
    """Return the sample count, at the model's rate, and the channel count of a simulated clip."""
    window_samples = recipe.front_end.window_samples
    stack_channels = recipe.front_end.stack_channels
    if recipe.training.augment:
        return 256 * round(CLIP_WINDOWS * window_samples / 256), stack_channels + MARGIN_CHANNELS
    return window_samples, stack_channels
