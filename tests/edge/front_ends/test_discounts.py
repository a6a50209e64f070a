"""Test the rules that lower the logits of fades, of rain and of the start of a machine."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import maximum_filter1d

from edge.front_ends import clutter, discounts


def create_logits(*values):
    return np.array(values, np.float32)[:, None]


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=20), st.integers(1, 7))
def test_nearby_maximum_matches_scipy(values, radius_cells):
    expected = maximum_filter1d(values, 2 * radius_cells + 1, mode="nearest")
    actual = discounts.compute_nearby_maximum(np.array(values), radius_cells)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        pytest.param((-5, 3, -4), (-5, -2, -4), id="isolated cell"),
        pytest.param((-5, 3, 2), (-5, 3, 2), id="two cells"),
        pytest.param((3,), (1.1,), id="line of one cell"),
        pytest.param((-np.inf, 3, -np.inf), (-np.inf, 1.1, -np.inf), id="invalid neighbours"),
    ],
)
def test_walking_needs_an_adjacent_cell(values, expected_values):
    logits = create_logits(*values)
    discounts.limit_walking_prominence(logits)
    assert logits[:, 0] == pytest.approx(expected_values)


def test_walking_is_lowered_only_near_a_running_machine():
    logits = create_logits(1, 1, 1, 1)
    discounts.apply_onset_penalty(logits, np.array([0.5, -3, -np.inf, -3]))
    assert logits[:, 0] == pytest.approx([-2, -2, -2, 1])


@pytest.mark.parametrize(
    ("octave_excess_db", "expected_values"), [(np.array([0, 9]), (3, 1.1)), (None, (1.1, 1.1))]
)
def test_machinery_is_lowered_unless_its_spectrum_falls(octave_excess_db, expected_values):
    logits = create_logits(3, 3)
    discounts.apply_fade_penalty(logits, np.full((4, 2), 9), octave_excess_db)
    assert logits[:, 0] == pytest.approx(expected_values)


@pytest.mark.parametrize(
    ("cell_count", "impact_cells", "vehicle_logit", "expected_penalty"),
    [
        pytest.param(200, slice(None, None, 3), -5, 2, id="rain"),
        pytest.param(200, slice(None, None, 3), 0, 0, id="traffic"),
        pytest.param(200, slice(95, 106), -5, 0, id="one source"),
        pytest.param(20, slice(None), -5, 0, id="too few reference cells"),
    ],
)
def test_only_impacts_in_distant_cells_are_clutter(
    cell_count, impact_cells, vehicle_logit, expected_penalty
):
    digging_logits = np.full(cell_count, -6.0)
    digging_logits[impact_cells] = 0
    vehicle_logits = np.full(cell_count, vehicle_logit)
    mean_clutter = np.zeros(cell_count, np.float32)
    for _ in range(60):
        penalty = clutter.update_clutter_penalty(mean_clutter, digging_logits, vehicle_logits)
    assert penalty[cell_count // 2] == expected_penalty
