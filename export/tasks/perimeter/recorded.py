"""Extraction of training strips from labelled recordings, to supplement the simulated strips."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from calibration.data.excerpts import Excerpt, find_excerpts
from calibration.data.labels import BACKGROUND
from calibration.data.layouts import DataSet
from edge.front_ends.perimeter import MIN_HOPS
from edge.front_ends.perimeter_scorer import AGE_UNIT_S
from edge.front_ends.streaming import ABSENT_LEVEL_DB
from edge.simulate.line_signals import THREAT_LABELS
from export.tasks.perimeter.band_powers import STRIP_CELLS, STRIP_HOPS, compute_hop_levels
from export.tasks.perimeter.recipe import PerimeterRecipe
from export.tasks.perimeter.strips import Strip

# The maximum number of training strips, which are all held in memory.
MAX_STRIPS = 512
# An alarm is required this long after the start of a labelled span, or at the span's end if that is
# earlier.
ALARM_DUE_DELAY_S = 12.0
# An alarm is allowed to continue for this long after the end of its span.
ALARM_TAIL_S = 25.0

SplitFunction = Callable[[list[Excerpt], list[str]], tuple[list[Excerpt], list[Excerpt]]]
"""Splits excerpts into training and validation sets, given the labels that the split must cover."""


class RecordedStripSampler:
    """Extracts one strip for each excerpt of a data set, and draws from those strips at random.

    Args:
        rng: The generator of all random draws.
        recipe: The recipe, which supplies the front end and the labels.
        data_set: The labelled recordings. Only its `train` files are used.
        split_excerpts: Holds out excerpts for validation. If it is None, all excerpts are used for
            training, and `validation_strips` is empty.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        recipe: PerimeterRecipe,
        data_set: DataSet,
        split_excerpts: SplitFunction | None,
    ) -> None:
        self._rng = rng
        self._recipe = recipe
        self._data_set = data_set
        # The layout is not needed, but computing it rejects an unsuitable spacing.
        recipe.front_end.compute_layout(data_set.spacing_m)
        excerpts = find_excerpts(data_set.train, recipe.front_end, data_set)

        # The recordings may lack a label for which the simulator generates examples.
        recorded_labels = {excerpt.label for excerpt in excerpts}
        simulated_only_labels = set(THREAT_LABELS.values()) - recorded_labels
        required_labels = [label for label in recipe.targets if label not in simulated_only_labels]
        if split_excerpts:
            training_excerpts, validation_excerpts = split_excerpts(excerpts, required_labels)
        else:
            training_excerpts = excerpts
            validation_excerpts = []

        self._training_strips = self._extract_strips(training_excerpts, MAX_STRIPS)
        self.validation_strips = self._extract_strips(
            validation_excerpts, recipe.training.validation_examples
        )

    def draw_strip(self) -> Strip:
        """Return a copy of a training strip, randomly mirrored unless it is a labelled nuisance."""
        strip = self._training_strips[self._rng.integers(len(self._training_strips))]
        direction = self._rng.choice([-1, 1]) if strip.nuisance_mask is None else 1
        cell_indices = np.arange(STRIP_CELLS)[::direction]
        return Strip(
            levels_db=strip.levels_db[:, :, cell_indices],
            target_values=strip.target_values[:, cell_indices],
            floor_db=None,
            nuisance_mask=strip.nuisance_mask,
        )

    def _extract_strips(self, excerpts: Sequence[Excerpt], max_count: int) -> list[Strip]:
        """Extract strips for a random subset of at most `max_count` of the `excerpts`.

        Threats have priority for half of `max_count`, so a surplus of background is omitted first.
        """
        labels = self._recipe.targets
        shuffled_excerpts = [excerpts[index] for index in self._rng.permutation(len(excerpts))]
        threats = [excerpt for excerpt in shuffled_excerpts if excerpt.label in labels]
        non_threats = [excerpt for excerpt in shuffled_excerpts if excerpt.label not in labels]

        max_threat_count = max(max_count // 2, max_count - len(non_threats))
        selected_excerpts = (threats[:max_threat_count] + non_threats)[:max_count]
        return [self._extract_strip(excerpt) for excerpt in selected_excerpts]

    def _extract_strip(self, excerpt: Excerpt) -> Strip:
        """Extract a strip that is centred on the channel of `excerpt`, and ends shortly after it.

        Levels and targets are NaN wherever the recording does not fill the strip.
        """
        front_end = self._recipe.front_end
        spacing_m = self._data_set.spacing_m
        recording = excerpt.file.open_recording(self._data_set.rate_hz)
        rate_hz = recording.rate_hz
        cell_channels = front_end.count_cell_channels(spacing_m)

        hop_samples = front_end.hop_s * rate_hz
        excerpt_stop_index = int(excerpt.start_indices[-1] + 2 * MIN_HOPS * hop_samples)
        stop_index = min(recording.sample_count, excerpt_stop_index)
        start_index = max(0, stop_index - int((STRIP_HOPS - 2) * hop_samples))
        excerpt_cell = excerpt.channel // cell_channels
        start_cell = max(0, excerpt_cell - STRIP_CELLS // 2)
        stop_cell = start_cell + STRIP_CELLS
        all_channels = range(recording.channel_count)
        channels = all_channels[start_cell * cell_channels : stop_cell * cell_channels]
        samples = recording.read_samples(
            range(start_index, stop_index), slice(channels.start, channels.stop)
        )

        hop_levels_db = compute_hop_levels(front_end, samples, rate_hz, spacing_m)
        recorded_db = np.concatenate(hop_levels_db[:STRIP_HOPS, 0])
        frame_count, group_count, cell_count = recorded_db.shape
        level_shape = (STRIP_HOPS * front_end.hop_frames, group_count, STRIP_CELLS)
        levels_db = np.full(level_shape, np.nan, np.float32)
        levels_db[:frame_count, :, :cell_count] = recorded_db
        levels_db[:, recorded_db[0, :, 0] == ABSENT_LEVEL_DB] = ABSENT_LEVEL_DB

        hop_count = frame_count // front_end.hop_frames
        delay_s = front_end.delay_samples / front_end.rate_hz
        hop_times_s = start_index / rate_hz - delay_s + np.arange(hop_count) * front_end.hop_s
        output_count = front_end.count_network_outputs(self._recipe.targets)
        target_shape = (STRIP_HOPS, STRIP_CELLS, output_count)
        target_values = np.full(target_shape, np.nan, np.float32)
        self._fill_targets(
            target_values[:hop_count, :cell_count],
            hop_times_s=hop_times_s,
            excerpt=excerpt,
            cell_index=excerpt_cell - start_cell,
            window_starts_s=excerpt.start_indices[[0, -1]] / rate_hz,
        )

        is_nuisance = recording.is_evidence and excerpt.file.labels == {BACKGROUND}
        nuisance_mask = np.ones(target_values.shape[:2], bool) if is_nuisance else None
        return Strip(levels_db, target_values, floor_db=None, nuisance_mask=nuisance_mask)

    def _fill_targets(
        self,
        target_values: np.ndarray,
        hop_times_s: np.ndarray,
        excerpt: Excerpt,
        cell_index: int,
        window_starts_s: np.ndarray,
    ) -> None:
        """Set the targets of a strip from the labelled spans of its file.

        The spatial extent of an event is unknown. Only its highest-level cell is therefore a
        positive example, and the other cells have no target during the event.

        Args:
            target_values: The array to fill, with shape (hop, cell, output). It is initially NaN.
            hop_times_s: The start time of each hop within the recording.
            excerpt: The excerpt from which the strip was extracted.
            cell_index: The strip's cell that contains the channel of `excerpt`.
            window_starts_s: The start times of the first and last windows of `excerpt`.
        """
        front_end = self._recipe.front_end
        labels = self._recipe.targets
        target_values[..., : len(labels)] = 0
        for span in excerpt.file.spans:
            if span.label in labels:
                has_started = hop_times_s > span.start_s - front_end.hop_s
                is_alarm_allowed = has_started & (hop_times_s < span.end_s + ALARM_TAIL_S)
                target_values[is_alarm_allowed, :, labels.index(span.label)] = np.nan
        if excerpt.label not in labels:
            return

        # Find the span of the excerpt's label that is nearest in time to its first window.
        first_start_s = window_starts_s[0]
        first_end_s, last_end_s = window_starts_s + front_end.min_duration_s
        nearest_span = min(
            (span for span in excerpt.file.spans if span.label == excerpt.label),
            key=lambda span: max(0, span.start_s - first_end_s, first_start_s - span.end_s),
        )

        label_index = labels.index(excerpt.label)
        due_s = min(nearest_span.start_s + ALARM_DUE_DELAY_S, nearest_span.end_s, hop_times_s[-3])
        required_until_s = max(due_s + 2 * front_end.hop_s, last_end_s)
        is_alarm_required = (hop_times_s >= due_s) & (hop_times_s <= required_until_s)
        target_values[is_alarm_required, cell_index, label_index] = 1

        # A span without a finite end labels the whole file, so the event's start is unknown.
        if math.isfinite(nearest_span.end_s):
            ages_s = hop_times_s - nearest_span.start_s
            has_age = is_alarm_required & (ages_s < 2 * ALARM_DUE_DELAY_S)
            age_column = len(labels) + label_index
            target_values[has_age, cell_index, age_column] = ages_s[has_age] / AGE_UNIT_S
