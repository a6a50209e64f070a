// Derives times and descriptions from an alarm record, so that all panels agree on them.
/** @import { Alarm } from "./api-types.js" */
import { COLOURS } from "./colours.js";
import { formatDistance, formatIdentifier, formatNumber } from "./format.js";
import { parseUtc } from "./time.js";

// The symbols differ, so that severities can be told apart without colour vision.
const SEVERITY_STYLES = {
  critical: { rank: 2, symbol: "▲", colour: COLOURS.alarm },
  warning: { rank: 1, symbol: "△", colour: COLOURS.fault },
  info: { rank: 0, symbol: "○", colour: COLOURS.muted },
};

/**
 * Get the rank, symbol and colour of an alarm's severity. A higher rank is more severe.
 *
 * @param {Alarm} alarm
 * @returns {{rank: number, symbol: string, colour: string}}
 */
export function getSeverityStyle(alarm) {
  return SEVERITY_STYLES[alarm.severity];
}

/**
 * Describe an alarm's severity, or the permit that covers it.
 *
 * @param {Alarm} alarm
 * @returns {string}
 */
export function formatSeverity(alarm) {
  return alarm.permit ? `Permit ${alarm.permit}` : formatIdentifier(alarm.severity);
}

/**
 * Test whether an alarm has not yet ended.
 *
 * @param {Alarm} alarm
 * @returns {boolean}
 */
export function isOngoing(alarm) {
  return alarm.state !== "end";
}

/**
 * Get the time at which an alarm started.
 *
 * @param {Alarm} alarm
 * @returns {number} Unix time in seconds.
 */
export function getStartTimeS(alarm) {
  return parseUtc(alarm.time);
}

/**
 * Get the time at which an alarm ended, or its latest reported end if it is ongoing.
 *
 * @param {Alarm} alarm
 * @returns {number} Unix time in seconds.
 */
export function getEndTimeS(alarm) {
  return getStartTimeS(alarm) + alarm.end_s - alarm.start_s;
}

function formatPosition(alarm) {
  return alarm.position_m === null ? `Channel ${alarm.channel}` : formatDistance(alarm.position_m);
}

/**
 * Describe an alarm's sensor, position or channel, followed by its zone if it has one.
 *
 * @param {Alarm} alarm
 * @returns {string}
 */
export function formatAlarmLocation(alarm) {
  const locationText = alarm.sensor ?? formatPosition(alarm);
  return alarm.zone ? `${locationText} · ${alarm.zone}` : locationText;
}

/**
 * Describe an alarm by its label and location, such as "Digging at 250 m · North".
 *
 * @param {Alarm} alarm
 * @returns {string}
 */
export function formatAlarmTitle(alarm) {
  return `${formatIdentifier(alarm.label)} at ${formatAlarmLocation(alarm)}`;
}

/**
 * Describe an alarm's speed, in metres per second, and its direction.
 *
 * @param {Alarm} alarm
 * @returns {string} An empty string if the alarm is stationary.
 */
export function formatAlarmMotion(alarm) {
  if (alarm.vehicle_count > 1) return `${formatNumber(alarm.vehicle_count)} vehicles`;
  if (alarm.direction === "across") return "across the line";
  if (!alarm.speed_m_s || alarm.label === "vehicle_stop") return "";
  const direction = alarm.speed_m_s > 0 ? "up" : "down";
  return `${formatNumber(Math.abs(alarm.speed_m_s), 1)}\u00a0m/s ${direction} the line`;
}
