// The page's copy of the daemon's state, and queries on it.
//
// All panels read these objects, so the list, the waterfall and the map show the same alarms.
/** @import { Alarm, Site, Status, UnmonitoredRange, ZoneRange } from "./api-types.js" */

/**
 * The latest site description. main.js updates it in place.
 *
 * @type {Site}
 */
export const site = { channels: 0, zones: [], zone_runs: [], labels: [], models: [], sensors: [] };

/** The latest status and alarms. */
export const liveState = {
  /** @type {?Status} Null until the first poll has succeeded. */
  status: null,
  /** @type {Alarm[]} Every alarm that is ongoing or unacknowledged, newest first. */
  currentAlarms: [],
  unacknowledgedCount: 0,
};

/**
 * Test whether an alarm is among the current alarms.
 *
 * @param {number} alarmId
 * @returns {boolean}
 */
export function isCurrentAlarm(alarmId) {
  return liveState.currentAlarms.some((alarm) => alarm.id === alarmId);
}

/**
 * Test whether a zone is disarmed, either by a suppression or by its schedule.
 *
 * @param {string} zoneName
 * @returns {boolean}
 */
export function isZoneDisarmed(zoneName) {
  return Object.hasOwn(liveState.status?.off_watch ?? {}, zoneName);
}

/**
 * List the kinds of the open faults that nobody has acknowledged.
 *
 * @returns {string[]}
 */
export function listUnacknowledgedFaults() {
  const { faults, acknowledged_faults: acknowledgedFaults } = liveState.status;
  return Object.keys(faults).filter((faultKind) => !(faultKind in acknowledgedFaults));
}

/**
 * Rank a zone's claim to the space for its name: 2 if it has a current alarm, and 1 if disarmed.
 *
 * @param {string} zoneName
 * @returns {number}
 */
export function getZonePriority(zoneName) {
  if (liveState.currentAlarms.some((alarm) => alarm.zone === zoneName)) return 2;
  return Number(isZoneDisarmed(zoneName));
}

/**
 * Sort zone ranges by `getZonePriority`, highest first. The order is otherwise unchanged.
 *
 * @param {ZoneRange[]} zoneRanges
 * @returns {ZoneRange[]} A new array.
 */
export function sortZonesByPriority(zoneRanges) {
  const groups = Map.groupBy(zoneRanges, (range) => getZonePriority(range.name));
  return [2, 1, 0].flatMap((priority) => groups.get(priority) ?? []);
}

/**
 * Find the first unmonitored range that overlaps the given channels.
 *
 * @param {number} firstChannel
 * @param {number} [stopChannel] Exclusive. By default, only `firstChannel` is tested.
 * @returns {UnmonitoredRange | undefined}
 */
export function findUnmonitoredRange(firstChannel, stopChannel = firstChannel + 1) {
  return liveState.status?.unwatched.find(
    (range) => range.first < stopChannel && range.stop > firstChannel,
  );
}
