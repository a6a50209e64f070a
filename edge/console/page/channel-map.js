// Maps channels to the positions and names that the operator knows.
//
// A fibre with a distance map is described in metres. Any other site is described by sensor names
// or by channel numbers.
import { formatDistance } from "./format.js";
import { interpolateRow } from "./numeric.js";
import { site } from "./state.js";

/**
 * Test whether the site is a fibre whose channels have positions in metres.
 *
 * @returns {boolean}
 */
export function hasDistanceMap() {
  return Boolean(site.is_line && site.positions);
}

/**
 * Get the position of a channel along the line. `site.positions` must not be null.
 *
 * @param {number} channel A channel index, which may be fractional.
 * @returns {number} The position in metres.
 */
export function getPositionM(channel) {
  const [, positionM] = interpolateRow(site.positions, channel);
  return positionM;
}

/**
 * Get the name of a channel's sensor, or "Channel N" if the site file does not name it.
 *
 * @param {number} channel
 * @returns {string}
 */
export function getSensorName(channel) {
  return site.sensors.find((sensor) => sensor.channel === channel)?.name ?? `Channel ${channel}`;
}

/**
 * Describe a channel by its position, or else by its sensor's name.
 *
 * @param {number} channel
 * @returns {string}
 */
export function formatChannel(channel) {
  return hasDistanceMap() ? formatDistance(getPositionM(channel)) : getSensorName(channel);
}

/**
 * Describe a range of channels by its two ends, such as "100 m to 250 m".
 *
 * @param {number} firstChannel
 * @param {number} stopChannel Exclusive.
 * @returns {string}
 */
export function formatChannelRange(firstChannel, stopChannel) {
  if (stopChannel - firstChannel > 1) {
    return `${formatChannel(firstChannel)} to ${formatChannel(stopChannel - 1)}`;
  }
  return formatChannel(firstChannel);
}
