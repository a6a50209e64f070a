"""Serves the alarm, fault and zone states as read-only Modbus TCP data, for a PLC to poll.

docs/outputs.md has the address map.
"""

import logging
import threading
import time

import numpy as np
from pymodbus.constants import ExcCodes
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from edge.core.errors import SiteError
from edge.core.faults import FAULT_KINDS
from edge.core.records import SEVERITIES, Record
from edge.outputs.alarm_cache import AlarmCache
from edge.outputs.interface import OutputContext, Status
from edge.outputs.loop_thread import LoopThread, format_url_host
from edge.site.output_settings import Modbus
from edge.site.settings import MAX_ZONES

ANY_ALARM_BIT = 0
ANY_FAULT_BIT = 1
HEARTBEAT_BIT = 2
RUNNING_BIT = 3
CRITICAL_ALARM_BIT = 4
WARNING_ALARM_BIT = 5
CRITICAL_FAULT_BIT = 6
UNACKNOWLEDGED_BIT = 7
FIRST_FAULT_BIT = 16
FIRST_ZONE_ALARM_BIT = 1000
FIRST_ZONE_DISARMED_BIT = 4000
FIRST_ZONE_UNACKNOWLEDGED_BIT = 6000
BIT_COUNT = FIRST_ZONE_UNACKNOWLEDGED_BIT + MAX_ZONES
# Each zone has a label, a severity, and the high and low words of a position.
FIRST_ZONE_REGISTER = 1000
ZONE_REGISTER_COUNT = 4
REGISTER_COUNT = FIRST_ZONE_REGISTER + ZONE_REGISTER_COUNT * MAX_ZONES
# A label's code is its index plus 1, so append new labels at the end.
LABELS = (
    "digging",
    "machinery",
    "walking",
    "vehicle",
    "vehicle_stop",
    "hammer",
    "shaking",
    "knocking",
    "watering",
)
OTHER_LABEL_CODE = 99
REFRESH_INTERVAL_S = 0.1
READ_FUNCTION_CODES = (1, 2, 3, 4)
"""The functions that read coils, discrete inputs, holding registers and input registers."""


def encode_status_bits(status: Status, alarms: AlarmCache) -> np.ndarray:
    """Encode the state as a boolean array with shape (BIT_COUNT,), indexed by Modbus address."""
    bits = np.zeros(BIT_COUNT, bool)
    bits[ANY_ALARM_BIT] = status.open_alarms > 0
    bits[RUNNING_BIT] = status.is_detecting
    bits[ANY_FAULT_BIT] = bool(status.faults) or not status.is_live
    bits[HEARTBEAT_BIT] = status.is_detecting and int(time.monotonic()) % 2 == 1
    bits[CRITICAL_ALARM_BIT] = status.open_severities.get("critical", 0) > 0
    bits[WARNING_ALARM_BIT] = status.open_severities.get("warning", 0) > 0
    bits[CRITICAL_FAULT_BIT] = "critical" in status.fault_severities.values() or not status.is_live

    bits[UNACKNOWLEDGED_BIT] = alarms.unacknowledged_count > 0

    new_alarms = (alarm for alarm in alarms.current_alarms if not alarm["acknowledged"])
    new_zones = {zone for alarm in new_alarms for zone in alarm.get("zones") or [alarm["zone"]]}
    alarm_zones = status.alarm_zones
    flags_by_first_bit = {
        FIRST_FAULT_BIT: [kind in status.faults for kind in FAULT_KINDS],
        FIRST_ZONE_ALARM_BIT: [zone in alarm_zones for zone in status.zones],
        FIRST_ZONE_DISARMED_BIT: [zone in status.off_watch for zone in status.zones],
        FIRST_ZONE_UNACKNOWLEDGED_BIT: [zone in new_zones for zone in status.zones],
    }
    for first_bit, flags in flags_by_first_bit.items():
        bits[first_bit : first_bit + len(flags)] = flags
    return bits


def encode_alarm_registers(alarm: Record) -> list[int]:
    """Encode `alarm` as a zone's registers. If it has no position, its channel is given."""
    label_code = LABELS.index(alarm["label"]) + 1 if alarm["label"] in LABELS else OTHER_LABEL_CODE
    position = alarm["channel"] if alarm["position_m"] is None else round(alarm["position_m"])
    high_word, low_word = divmod(position % 2**32, 2**16)
    return [label_code, SEVERITIES.index(alarm["severity"]) + 1, high_word, low_word]


class ModbusOutput:
    """A Modbus TCP server that responds to each read request with the current status.

    Raises:
        SiteError: The server cannot listen on the address in `settings`.
    """

    error_message = None

    def __init__(self, settings: Modbus, context: OutputContext) -> None:
        # pymodbus would otherwise log every malformed request that a client sends.
        logging.getLogger("pymodbus").setLevel(logging.CRITICAL)
        self._context = context
        self._alarm_cache = AlarmCache(context.journal)
        self._closing = threading.Event()
        self._loop_thread = LoopThread("dasedge-modbus")
        port = self._loop_thread.start(self._start_server(settings))
        self.address = f"{format_url_host(settings.host)}:{port}"
        threading.Thread(target=self._run_refresh, name="dasedge-latches", daemon=True).start()

    def close(self) -> None:
        """Shut down the server, and stop its thread."""
        self._closing.set()
        self._loop_thread.run(self._server.shutdown())
        self._loop_thread.stop()

    def _run_refresh(self) -> None:
        """Read the journal in this thread, so that the disk cannot delay a response."""
        while not self._closing.wait(REFRESH_INTERVAL_S):
            self._alarm_cache.refresh_alarms()

    async def _start_server(self, settings: Modbus) -> int:
        """Start listening, and return the port that was bound."""
        coils = [SimData(0, values=[False] * BIT_COUNT, datatype=DataType.BITS)]
        holding_registers = [SimData(0, values=[0] * REGISTER_COUNT, datatype=DataType.REGISTERS)]
        discrete_inputs = coils.copy()
        input_registers = holding_registers.copy()
        # A device with the id 0 responds to every unit id.
        device = SimDevice(
            id=0,
            simdata=(coils, discrete_inputs, holding_registers, input_registers),
            action=self._handle_request,
        )
        self._server = ModbusTcpServer(device, address=(settings.host, settings.port))
        try:
            await self._server.serve_forever(background=True)
        except RuntimeError as error:
            raise SiteError(
                f"cannot listen on {settings.host}:{settings.port}; the port may be in use"
            ) from error
        sockets = self._server.transport.sockets  # type: ignore[attr-defined]
        return sockets[0].getsockname()[1]

    async def _handle_request(
        self,
        function_code: int,
        _start_address: int,
        _address: int,
        _count: int,
        registers: list[int],
        _written_values: object,
    ) -> ExcCodes | None:
        """Reject a write, or update `registers` in place before pymodbus reads them."""
        if function_code not in READ_FUNCTION_CODES:
            return ExcCodes.ILLEGAL_FUNCTION
        status = self._context.get_status()
        bits = encode_status_bits(status, self._alarm_cache)
        words = np.packbits(bits, bitorder="little").view("<u2")
        registers[: len(words)] = words.tolist()
        if len(registers) >= REGISTER_COUNT:
            for zone_index, zone in enumerate(status.zones):
                alarm = self._alarm_cache.latest_by_zone.get(zone)
                address = FIRST_ZONE_REGISTER + ZONE_REGISTER_COUNT * zone_index
                values = encode_alarm_registers(alarm) if alarm else [0] * ZONE_REGISTER_COUNT
                registers[address : address + ZONE_REGISTER_COUNT] = values
        return None
