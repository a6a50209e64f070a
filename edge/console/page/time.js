// Conversions between Unix times, UTC timestamps and the text that the operator reads and types.
//
// Every time is displayed and entered in the site's time zone, so that all operators see the same
// times. The browser's time zone applies only if the site has none.

export const SECONDS_PER_DAY = 86400;
/** Options for `formatTime` that add the day and the month. */
export const WITH_DATE = { day: "numeric", month: "short" };
/** Options for `formatTime` that omit the seconds. */
export const WITHOUT_SECONDS = { second: undefined };

const TIME_OF_DAY_FIELDS = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const INPUT_FIELDS = { year: "numeric", month: "2-digit", day: "2-digit", ...TIME_OF_DAY_FIELDS };
const MAX_AGE_WITHOUT_DATE_S = 6 * 3600;

// The value `undefined` selects the browser's time zone.
let timeZone;
const formatterCache = new Map();

/**
 * Set the time zone of all displayed and entered times.
 *
 * The daemon's host accepts names, such as "localtime", that a browser does not. The UTC offset is
 * the fallback for those.
 *
 * @param {?string} timeZoneName The site's time zone, or null to use the browser's.
 * @param {string} utcOffset The current offset of that time zone, such as "+13:00".
 */
export function setTimeZone(timeZoneName, utcOffset) {
  formatterCache.clear();
  if (timeZoneName === null) timeZone = undefined;
  else timeZone = [timeZoneName, utcOffset, "UTC"].find(isSupportedTimeZone);
}

function isSupportedTimeZone(timeZoneName) {
  try {
    new Intl.DateTimeFormat("en", { timeZone: timeZoneName });
    return true;
  } catch {
    return false;
  }
}

function formatInLocale(locale, unixS, options) {
  const cacheKey = JSON.stringify([locale, options]);
  if (!formatterCache.has(cacheKey)) {
    formatterCache.set(cacheKey, new Intl.DateTimeFormat(locale, { timeZone, ...options }));
  }
  return formatterCache.get(cacheKey).format(1000 * unixS);
}

/**
 * Parse a UTC timestamp.
 *
 * @param {string} timestamp An ISO 8601 timestamp or date.
 * @returns {number} Unix time in seconds, or NaN if the timestamp is invalid.
 */
export function parseUtc(timestamp) {
  return Date.parse(timestamp) / 1000;
}

/**
 * Format a time as an ISO 8601 UTC timestamp for the API.
 *
 * @param {number} unixS Unix time in seconds.
 * @returns {string}
 */
export function formatUtc(unixS) {
  return new Date(1000 * unixS).toISOString();
}

/**
 * Format a time as HH:MM:SS in the site's time zone.
 *
 * @param {number} unixS Unix time in seconds.
 * @param {object} [options] `Intl.DateTimeFormat` options that add or remove fields.
 * @returns {string}
 */
export function formatTime(unixS, options = {}) {
  return formatInLocale("en-GB", unixS, { ...TIME_OF_DAY_FIELDS, ...options });
}

/**
 * Format the day and the month of a time, in the site's time zone.
 *
 * @param {number} unixS Unix time in seconds.
 * @returns {string}
 */
export function formatDate(unixS) {
  return formatInLocale("en-GB", unixS, WITH_DATE);
}

/**
 * Format a time like `formatTime`, and add the date if it is over six hours from the present.
 *
 * @param {number} unixS Unix time in seconds.
 * @returns {string}
 */
export function formatTimeWithOptionalDate(unixS) {
  const isDistant = Math.abs(Date.now() / 1000 - unixS) > MAX_AGE_WITHOUT_DATE_S;
  return formatTime(unixS, isDistant ? WITH_DATE : {});
}

/** Format a time as YYYY-MM-DDTHH:MM:SS. The Swedish locale writes dates in ISO 8601 order. */
function formatLocalIso(unixS) {
  return formatInLocale("sv", unixS, INPUT_FIELDS).replace(" ", "T");
}

/**
 * Format a time as the value of a `datetime-local` input.
 *
 * @param {number} unixS Unix time in seconds.
 * @returns {string} YYYY-MM-DDTHH:MM in the site's time zone.
 */
export function formatInputValue(unixS) {
  return formatLocalIso(unixS).slice(0, "YYYY-MM-DDTHH:MM".length);
}

/**
 * Get the offset of the site's time zone from UTC at a given time.
 *
 * @param {number} unixS Unix time in seconds.
 * @returns {number} The offset in seconds, which is positive east of Greenwich.
 */
export function getUtcOffsetS(unixS) {
  return parseUtc(`${formatLocalIso(unixS)}Z`) - Math.floor(unixS);
}

/**
 * Parse the value of a `datetime-local` input.
 *
 * @param {string} inputValue YYYY-MM-DDTHH:MM in the site's time zone.
 * @returns {number} Unix time in seconds.
 */
export function parseInputValue(inputValue) {
  const localAsUtcS = parseUtc(`${inputValue}Z`);
  // The offset is looked up twice, because it can change between the estimate and the result, as
  // it does at a daylight saving transition.
  const estimateS = localAsUtcS - getUtcOffsetS(localAsUtcS);
  return localAsUtcS - getUtcOffsetS(estimateS);
}
