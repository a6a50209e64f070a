"""Measures a new baseline, and determines what an operator accepts with it.

The first start uses the same survey, but accepts only the channels that resemble their neighbours.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge.core.errors import CommissioningError
from edge.health.baseline import Baseline
from edge.health.channel_status import STATUS_MESSAGES, ChannelStatus
from edge.health.geometry import Geometry
from edge.health.noise import REDUCED_LOSS_DB
from edge.health.profile import (
    DARK_MARGIN_DB,
    MAX_RANDOM_CORRELATION,
    Profile,
    find_cut_index,
    find_fibre_end,
    find_outliers,
    is_dark,
    is_uniform,
)

# No level can be measured on a channel with one of these statuses, whatever the baseline.
UNMEASURABLE_STATUSES = (ChannelStatus.REPEATED, ChannelStatus.CLIPPED, ChannelStatus.WRAPPING)


class Survey(NamedTuple):
    """The current state of a site, judged without a baseline. Each mask has shape (channel,)."""

    levels_db: np.ndarray
    """The levels, (band, channel). They are NaN where a channel is dead or cannot be measured."""
    end_channel: int | None
    """The first channel beyond the end of the fibre, or None if the fibre spans the feed."""
    is_dead: np.ndarray
    """Whether a channel has no signal, which includes those beyond the end."""
    is_weak: np.ndarray
    is_loud: np.ndarray
    is_acoustic: np.ndarray
    """Whether a channel's level is dominated by sound, and not by the receiver's noise."""


class Acceptance(NamedTuple):
    """A commissioned baseline, and what is unusual in it. Each mask has shape (channel,)."""

    baseline: Baseline
    end_channel: int | None
    is_loud: np.ndarray
    """Whether a channel is far above its neighbours, or above the previous baseline."""
    is_weak: np.ndarray
    """Whether a channel is far below its neighbours, or the previous baseline, or may be dark."""


def survey_site(
    profile: Profile,
    levels_db: np.ndarray,
    statuses: np.ndarray,
    geometry: Geometry,
    end_channel: int | None = None,
) -> Survey:
    """Find the fibre's end, and the dead, weak and loud channels.

    Args:
        profile: The recent snapshots.
        levels_db: The recent level of each band, with shape (band, channel).
        statuses: Each channel's `ChannelStatus`.
        geometry: The stream's geometry.
        end_channel: A known end, which applies if the profile alone shows none.
    """
    end_channel = find_fibre_end(profile, geometry) or end_channel
    is_dead = ~np.isfinite(profile.level_db)
    is_dead |= geometry.apply_majority_filter(profile.is_idle | profile.is_full_scale)
    if end_channel:
        is_dead[end_channel:] = True

    is_measured = ~is_dead & ~np.isin(statuses, UNMEASURABLE_STATUSES)
    levels_db = np.where(is_measured & np.isfinite(levels_db), levels_db, np.nan)
    is_weak, is_loud = find_outliers(levels_db, geometry)
    return Survey(
        levels_db=levels_db,
        end_channel=end_channel,
        is_dead=is_dead,
        is_weak=is_weak & is_measured,
        is_loud=is_loud & is_measured,
        is_acoustic=profile.correlation > MAX_RANDOM_CORRELATION,
    )


def learn_missing_bands(baseline: Baseline, survey: Survey, is_valid: np.ndarray) -> Baseline:
    """Fill in each band of `baseline` that has no level, from the ordinary channels of `survey`.

    `is_valid` is false for the channels that the existing bands already show to be damaged.
    """
    is_missing_band = np.isnan(baseline.levels_db).all(axis=1, keepdims=True)
    is_ordinary = is_valid & baseline.is_used & ~survey.is_weak & ~survey.is_loud
    learnt_db = np.where(is_ordinary, survey.levels_db, np.nan)
    return replace(
        baseline,
        levels_db=np.where(is_missing_band, learnt_db, baseline.levels_db),
        may_fall=survey.is_acoustic if is_missing_band[0] else baseline.may_fall,
        is_settled=False,
    )


def commission_site(
    previous: Baseline,
    profile: Profile,
    levels_db: np.ndarray,
    statuses: np.ndarray,
    geometry: Geometry,
) -> Acceptance:
    """Accept the current state of a site. The other arguments are those of `survey_site`.

    Raises:
        CommissioningError: The samples are not those of a working site.
    """
    previous_db = previous.compute_reference_db(geometry)
    cut_channel = None
    if geometry.is_line:
        cut_channel = find_cut_index(profile, previous_db[0], previous.may_fall, geometry)
    survey = survey_site(profile, levels_db, statuses, geometry, end_channel=cut_channel or None)
    _validate_survey(survey, profile, statuses, previous_db[0], geometry)

    changes_db = survey.levels_db - previous_db
    has_risen = geometry.apply_majority_filter((changes_db > REDUCED_LOSS_DB).any(axis=0))
    is_lower = (changes_db[0] < -DARK_MARGIN_DB) & ~(previous.may_fall & survey.is_acoustic)
    has_fallen = geometry.apply_majority_filter(is_lower)
    # Without an irregular profile, a lit fibre cannot be distinguished from a dark one.
    if geometry.is_line and is_dark(profile.select_channels(~survey.is_dead), geometry):
        has_fallen = ~survey.is_dead
    baseline = replace(
        Baseline.create_empty(geometry, previous.bands),
        levels_db=survey.levels_db,
        is_used=~survey.is_dead,
        may_fall=survey.is_acoustic,
        is_commissioned=True,
    )
    return Acceptance(
        baseline=baseline,
        end_channel=survey.end_channel,
        is_loud=(survey.is_loud | has_risen) & baseline.is_used,
        is_weak=(survey.is_weak | has_fallen) & baseline.is_used,
    )


def _validate_survey(
    survey: Survey,
    profile: Profile,
    statuses: np.ndarray,
    previous_db: np.ndarray,
    geometry: Geometry,
) -> None:
    """Raise `CommissioningError` unless the channels that are not dead carry a real signal."""
    is_alive = ~survey.is_dead
    if not is_alive.any():
        raise CommissioningError(
            "no channel carries a signal: the samples are constant, missing, within three ADC "
            "counts, or random over their whole range"
        )

    for status in UNMEASURABLE_STATUSES:
        if (statuses[is_alive] == status).mean() > 0.5:
            raise CommissioningError(STATUS_MESSAGES[status])

    # A change of gain shifts every level too, but preserves the irregular profile of a lit fibre.
    change_db = float(np.median((profile.level_db - previous_db)[is_alive]))
    if (
        geometry.is_line
        and abs(change_db) > DARK_MARGIN_DB
        and is_dark(profile.select_channels(is_alive), geometry)
        and not is_uniform(previous_db[is_alive], geometry)
    ):
        raise CommissioningError(
            f"every channel carries the same white noise, {change_db:+.0f} dB from the baseline, "
            "which suggests a disconnected fibre or a failed laser"
        )
