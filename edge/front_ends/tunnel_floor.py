"""The noise floor of each point sensor, and a counter of how long a signal has exceeded it.

The `machinery` label is defined only by duration, so it comes from this counter and not from the
network. Any kind of machine is therefore detected, whether or not the training data contains a
similar one. The floor cannot rise while the counter is above zero.
"""

from dataclasses import dataclass

import numpy as np

from edge.front_ends.accumulator import (
    AccumulationRule,
    accumulate_evidence,
    compute_floor_correction_db,
    create_accumulator_state,
    limit_floor_rise,
)
from edge.front_ends.streaming import Floor

# The time constants of a rising floor, of a falling floor and of the short-term mean.
RISE_S = 64.0
FALL_S = 13.0
RECENT_S = 2.0
# For this duration, a new floor is the arithmetic mean of all its hops.
SETTLING_S = 1.5
# A level that is further than this below the floor is treated as being only this far below it.
MAX_FALL_DB = 10.0
# A sensor is active while any band is more than ACTIVE_THRESHOLD_DB above the floor. The counter
# increases after MIN_ACTIVE_S of continuous activity, which is longer than the decay of an impact.
ACTIVE_THRESHOLD_DB = 9.0
MIN_ACTIVE_S = 1.0
# The counter decreases at PAUSE_DECAY_RATE for the first PAUSE_S of inactivity, and then at
# SILENCE_DECAY_RATE. A short pause therefore has little effect, and a long pause soon clears the
# counter. The rates are in seconds per second.
PAUSE_S = 3.0
PAUSE_DECAY_RATE = 0.5
SILENCE_DECAY_RATE = 3.0
# The logit is zero when the counter equals MACHINERY_THRESHOLD_S, which lies between the 20 s of a
# passing train and the 30 s of a machine. The counter saturates at MAX_ACCUMULATED_S.
MACHINERY_THRESHOLD_S = 25.0
SECONDS_PER_LOGIT = 2.0
MAX_ACCUMULATED_S = 40.0
# After GAIN_CHECK_DELAY_S of continuous activity, a rise is treated as a change of gain if its
# standard deviation across the bands is below GAIN_SPREAD_DB, and that of the floor's difference
# from white noise is above COLOURED_SPREAD_DB.
GAIN_CHECK_DELAY_S = 12.0
GAIN_SPREAD_DB = 1.0
COLOURED_SPREAD_DB = 2.5
# A machine that pauses clears the counter, so its episodes are accumulated too. An episode lasts at
# least MIN_EPISODE_S. Six episodes of 5 s raise an alarm, as do three of 20 s, whereas the pause
# between trains discards their evidence.
MIN_EPISODE_S = 2.5
EPISODE_RULE = AccumulationRule(
    episode_gain=0.17, gain_per_s=1 / 75, min_pause_s=MIN_EPISODE_S, max_pause_s=30.0
)
# With accumulation, the floor rises by at most 0.5 dB per minute once it is UNLIMITED_S old.
MAX_RISE_DB_PER_S = 0.5 / 60
UNLIMITED_S = 120.0


@dataclass
class SensorFloor(Floor):
    """The noise floor and the duration counter of each point sensor.

    Levels have shape (band, sensor), and are NaN until the sensor's first valid hop. Durations have
    shape (sensor,). The field names are the keys of the stored `.npz` file.
    """

    floor_db: np.ndarray
    """The noise floor."""
    recent_db: np.ndarray
    """The short-term mean level, with the time constant `RECENT_S`."""
    heard_s: np.ndarray
    """The total duration of the valid hops."""
    loud_s: np.ndarray
    """The duration of the current activity or, if negative, of the current inactivity."""
    counted_s: np.ndarray
    """The duration counter, from which the `machinery` logit is computed."""
    age_s: np.ndarray
    """The time since the onset of the activity that started the counter."""
    lead_db: np.ndarray
    """How far `floor_db` has risen beyond its rate limit."""
    accumulators: np.ndarray
    """The state of the evidence accumulator, with shape (3, sensor)."""

    @staticmethod
    def create_empty(band_count: int, sensor_count: int) -> "SensorFloor":
        """Create a floor that has processed no hops."""
        return SensorFloor(
            floor_db=np.full((band_count, sensor_count), np.nan, np.float32),
            recent_db=np.full((band_count, sensor_count), np.nan, np.float32),
            heard_s=np.zeros(sensor_count, np.float32),
            loud_s=np.zeros(sensor_count, np.float32),
            counted_s=np.zeros(sensor_count, np.float32),
            age_s=np.zeros(sensor_count, np.float32),
            lead_db=np.zeros((band_count, sensor_count), np.float32),
            accumulators=create_accumulator_state(sensor_count),
        )

    def process_hop(
        self,
        mean_db: np.ndarray,
        hop_s: float,
        white_noise_db: np.ndarray,
        accumulates_evidence: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Update the floor and the counter with one hop.

        Args:
            mean_db: The hop's mean levels, with shape (band, sensor). NaN marks an invalid sensor.
            hop_s: The duration of the hop.
            white_noise_db: The relative levels of white noise, with shape (band, 1).
            accumulates_evidence: Whether to detect machines that pause or that grow slowly.

        Returns:
            The `machinery` logits, and the largest excess of any band over the floor in dB. Both
            have shape (sensor,).
        """
        is_valid = ~np.isnan(mean_db[0])
        is_new = is_valid & (self.heard_s == 0)
        if is_new.any():
            initial_db = mean_db[:, is_new]
            self.floor_db[:, is_new] = initial_db
            self.recent_db[:, is_new] = initial_db
        elapsed_s = is_valid * np.float32(hop_s)
        self.heard_s += elapsed_s

        excess_db = mean_db - self.floor_db
        recent_excess_db = mean_db - self.recent_db
        if not is_valid.all():
            is_invalid = ~is_valid
            excess_db[:, is_invalid] = 0
            recent_excess_db[:, is_invalid] = 0
        self.recent_db += recent_excess_db * np.float32(hop_s / RECENT_S)

        max_excess_db = (excess_db + compute_floor_correction_db(self.lead_db)).max(axis=0)
        is_settling = self.heard_s < SETTLING_S
        is_active = (max_excess_db > ACTIVE_THRESHOLD_DB) & ~is_settling
        self._update_counter(is_active, elapsed_s)

        # At `mean_rates`, the floor would be the arithmetic mean of all the valid hops so far.
        mean_rates = elapsed_s / np.maximum(self.heard_s, hop_s)
        rise_rates = np.where(is_settling, mean_rates, np.maximum(hop_s / RISE_S, mean_rates / 4))
        can_rise = ~is_active & (self.counted_s == 0)
        rise_rates *= can_rise
        fall_rates = np.maximum(hop_s / FALL_S, mean_rates)
        rates = np.where(excess_db > 0, rise_rates, fall_rates)
        change_db = np.maximum(excess_db, -MAX_FALL_DB) * rates
        self.floor_db += change_db

        sustained_sensors = np.flatnonzero(self.loud_s > GAIN_CHECK_DELAY_S)
        if sustained_sensors.size:
            self._apply_gain_changes(sustained_sensors, white_noise_db)

        # An inactive sensor's counter is taken as 0.
        active_counted_s = self.counted_s * (self.loud_s > 0)
        logits = (active_counted_s - MACHINERY_THRESHOLD_S) / SECONDS_PER_LOGIT
        if accumulates_evidence:
            limit_floor_rise(self.lead_db, change_db - np.float32(MAX_RISE_DB_PER_S) * elapsed_s)
            self.lead_db *= self.heard_s > UNLIMITED_S
            is_in_episode = self.loud_s >= MIN_EPISODE_S
            episode_logits = accumulate_evidence(
                self.accumulators, EPISODE_RULE, is_in_episode, elapsed_s
            )
            logits = np.maximum(logits, episode_logits)
        return logits, max_excess_db

    def find_machine_cells(self) -> np.ndarray:
        """Return whether each sensor's counter or evidence is sufficient for an alarm."""
        evidence, *_ = self.accumulators
        return (self.counted_s >= MACHINERY_THRESHOLD_S) | (evidence >= 1)

    def _update_counter(self, is_active: np.ndarray, elapsed_s: np.ndarray) -> None:
        """Advance `loud_s`, `counted_s` and `age_s`. `elapsed_s` is 0 for an invalid sensor."""
        active_s = np.maximum(self.loud_s, 0)
        negated_inactive_s = np.minimum(self.loud_s, 0)
        signed_duration_s = np.where(
            is_active, active_s + elapsed_s, negated_inactive_s - elapsed_s
        )
        np.copyto(self.loud_s, signed_duration_s, where=elapsed_s > 0)

        decay_rates = np.where(self.loud_s > -PAUSE_S, PAUSE_DECAY_RATE, SILENCE_DECAY_RATE)
        self.counted_s += elapsed_s * np.where(self.loud_s >= MIN_ACTIVE_S, 1, -decay_rates)
        np.clip(self.counted_s, 0, MAX_ACCUMULATED_S, out=self.counted_s)
        self.age_s[:] = np.where(self.counted_s > 0, self.age_s + elapsed_s, active_s + elapsed_s)

    def _apply_gain_changes(self, sensors: np.ndarray, white_noise_db: np.ndarray) -> None:
        """Reset the floor and the counter of those `sensors` whose rise is a change of gain.

        Over a white floor, a new source of white noise is indistinguishable from a change of gain.
        Such a sensor is therefore not reset, and raises an alarm.
        """
        floor_db = self.floor_db[:, sensors]
        rise_db = self.recent_db[:, sensors] - floor_db + self.lead_db[:, sensors]
        is_uniform_rise = rise_db.std(axis=0) < GAIN_SPREAD_DB
        is_floor_coloured = (floor_db - white_noise_db).std(axis=0) > COLOURED_SPREAD_DB
        changed_sensors = sensors[is_uniform_rise & is_floor_coloured]
        self.floor_db[:, changed_sensors] = self.recent_db[:, changed_sensors]
        self.counted_s[changed_sensors] = 0
        self.loud_s[changed_sensors] = 0
        self.lead_db[:, changed_sensors] = 0
