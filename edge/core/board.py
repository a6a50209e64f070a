"""Reads the board's temperature and throttling state from sysfs."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SYSFS_ROOT = Path("/sys")
# A Raspberry Pi's firmware sets these bits during under-voltage, a frequency cap, throttling and
# the soft temperature limit. Its higher bits only record that one of those has occurred.
PI_THROTTLING_BITS = 0xF
# A cooling device whose type contains one of these lowers the processor's speed. A fan does not.
THROTTLING_DEVICE_TYPES = ("cpufreq", "throttle", "balanced", "Processor")


class BoardState(NamedTuple):
    """A value is None if the machine does not report it."""

    temperature_c: float | None = None
    """The temperature of the hottest thermal zone."""
    is_throttled: bool | None = None


def read_board_state(root: Path = SYSFS_ROOT) -> BoardState:
    """Read the state from the sysfs file system at `root`."""
    temperatures = _read_integers(root.glob("class/thermal/thermal_zone*/temp"))
    firmware_paths = root.glob("devices/platform/soc*/soc*:firmware/get_throttled")
    states = [flags & PI_THROTTLING_BITS for flags in _read_integers(firmware_paths, base=16)]
    for type_path in root.glob("class/thermal/cooling_device*/type"):
        with suppress(OSError):
            device_type = type_path.read_text()
            if any(name in device_type for name in THROTTLING_DEVICE_TYPES):
                states += _read_integers([type_path.with_name("cur_state")])
    return BoardState(
        temperature_c=round(max(temperatures) / 1000, 1) if temperatures else None,
        is_throttled=any(states) if states else None,
    )


def _read_integers(paths: Iterable[Path], base: int = 10) -> list[int]:
    values = []
    for path in paths:
        # A Jetson's zones return an error while their part of the chip is powered down.
        with suppress(OSError, ValueError):
            values.append(int(path.read_bytes(), base))
    return values
