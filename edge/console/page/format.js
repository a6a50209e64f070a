// Formats numbers and words for display, so that every panel writes them in the same way.

/**
 * Format a number with thousands separators.
 *
 * @param {number} value
 * @param {number} [maxFractionDigits]
 * @returns {string}
 */
export function formatNumber(value, maxFractionDigits = 0) {
  return value.toLocaleString("en", { maximumFractionDigits: maxFractionDigits });
}

/**
 * Format a count with its noun, such as "1 fault" or "2 faults".
 *
 * @param {number} count
 * @param {string} singularNoun A noun whose plural adds "s".
 * @returns {string}
 */
export function formatCount(count, singularNoun) {
  return `${formatNumber(count)} ${singularNoun}${count === 1 ? "" : "s"}`;
}

/**
 * Format a distance in whole metres, which is also the unit of the daemon's messages.
 *
 * @param {number} distanceM The distance in metres.
 * @returns {string}
 */
export function formatDistance(distanceM) {
  // `|| 0` replaces negative zero, which would be displayed as "-0".
  return `${formatNumber(Math.round(distanceM) || 0)} m`;
}

/**
 * Format the monitored fraction of the channels as a percentage.
 *
 * It is rounded down, so that one unmonitored channel among thousands does not display as 100%.
 *
 * @param {number} fraction From 0 to 1.
 * @returns {string}
 */
export function formatCoverage(fraction) {
  return `${Math.floor(1000 * fraction) / 10}%`;
}

/**
 * Format a label or a fault's kind, such as "Vehicle stop" for "vehicle_stop".
 *
 * @param {string} identifier
 * @returns {string}
 */
export function formatIdentifier(identifier) {
  return capitaliseText(identifier.replaceAll("_", " "));
}

/**
 * Convert the first character of a text to upper case.
 *
 * @param {string} text
 * @returns {string}
 */
export function capitaliseText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
