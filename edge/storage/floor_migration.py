"""Converts the noise floor that release 0.3.0 stored for a shipped model, for today's model.

A floor's file name depends on the front end, and the shipped front ends have changed. Without this
conversion, a machine that runs during an upgrade would become part of the new floor.
"""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from edge.front_ends.base import FrontEnd
from edge.front_ends.perimeter import PerimeterFrontEnd
from edge.front_ends.streaming import Floor
from edge.front_ends.tunnel import TunnelFrontEnd

# The low-pass filter of db12, which is part of the file name of release 0.3.0's `perimeter` floor.
DB12_LOW_PASS = (
    -1.529071758068511e-06,
    1.2776952219379767e-05,
    -2.4241545757030785e-05,
    -8.850410920820432e-05,
    0.00038865306282093143,
    6.545128212509596e-06,
    -0.0021795036186277603,
    0.0022486072409952378,
    0.00671149900879551,
    -0.012840825198300683,
    -0.01221864906974828,
    0.04154627749508444,
    0.010849130255822185,
    -0.09643212009650708,
    0.00535956967435215,
    0.18247860592757967,
    -0.023779257256069726,
    -0.3161784537527855,
    -0.04476388565377463,
    0.5158864784278157,
    0.6571987225793071,
    0.37735513521421266,
    0.10956627282118515,
    0.013112257957229518,
)


def derive_previous_front_end(front_end: FrontEnd) -> FrontEnd:
    """Return the front end that release 0.3.0 used in place of `front_end`, which may be itself."""
    if isinstance(front_end, TunnelFrontEnd):
        return replace(front_end, accumulates_evidence=False)
    if isinstance(front_end, PerimeterFrontEnd) and front_end.screens_all_channels:
        high_pass = tuple(-((-1) ** index) * tap for index, tap in enumerate(DB12_LOW_PASS[::-1]))
        return replace(
            front_end,
            wavelet="db12",
            taps=(DB12_LOW_PASS, high_pass),
            screens_all_channels=False,
            accumulates_evidence=False,
        )
    return front_end


def restore_previous_floor(floor: Floor, arrays: Mapping[str, np.ndarray]) -> None:
    """Restore the `arrays` of the previous front end into a new `floor`.

    The groups that the previous front end lacked remain NaN, and are estimated from the next hop.

    Raises:
        KeyError: `arrays` lacks a field.
        ValueError: An array has the wrong shape.
    """
    converted_arrays = {name: arrays[name] for name in arrays if name not in floor.optional_fields}
    for name in ("floor_db", "recent_db"):
        levels_db = vars(floor)[name].copy()
        levels_db[..., : arrays[name].shape[-2], :] = arrays[name]
        converted_arrays[name] = levels_db
    floor.restore(converted_arrays)
