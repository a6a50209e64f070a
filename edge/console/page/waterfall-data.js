// Fetches and caches the data that the waterfall draws.
//
// There are two sources of images. The daemon's ring buffer holds the levels of the last minute,
// and is fetched incrementally. The stored history supplies all older times, and the scores.
/** @import { Alarm, LabelledSpan } from "./api-types.js" */
/** @import { Plot } from "./plot.js" */
import { getEndTimeS, getStartTimeS } from "./alarm-record.js";
import { ApiError, getJson } from "./api.js";
import { PALETTES } from "./colours.js";
import { applyPalette, decodeImage, decodePixels, poolRows } from "./images.js";
import { clampValue } from "./numeric.js";
import { liveState, site } from "./state.js";
import { formatUtc } from "./time.js";
import { getSampleTimeS, view } from "./view.js";

/**
 * A region of the waterfall. Its images have shape (time, channel), with the oldest row first.
 *
 * @typedef {object} WaterfallRegion
 * @property {number} first The first channel.
 * @property {number} stop The exclusive stop channel.
 * @property {number} since_s The Unix time at which the region starts.
 * @property {number} until_s The Unix time at which the region ends.
 * @property {number} row_s The duration of one row.
 * @property {number[]} range_db The levels at the two ends of the palette.
 * @property {HTMLCanvasElement} image The levels.
 * @property {string} cacheKey Identifies the view and the resolution that were requested.
 */

/**
 * The properties that only a region of the ring buffer has.
 *
 * @typedef {object} LiveFields
 * @property {number} rows The total number of rows that the daemon has written to the buffer.
 * @property {Uint8Array} pixels The levels at the buffer's full time resolution.
 * @property {boolean} isFull Whether the daemon has written every row of the buffer.
 */

/**
 * The properties that only a region of the history has.
 *
 * @typedef {object} HistoryFields
 * @property {HTMLCanvasElement} scores The margins of the scores above the alarm threshold.
 * @property {number[]} range_logits The margins at the two ends of the palette.
 * @property {?HTMLCanvasElement} disarmed The tint of disarmed regions, if there are any.
 * @property {{channel: number, time_s: number, label: string, score: number, threshold: number}[]}
 *   near_misses
 * @property {number} requestedAtS The sample time at which the region was requested.
 */

/** The history is written in blocks, so it can lack this many of the most recent seconds. */
export const HISTORY_LAG_S = 14;

const LIVE_BUFFER_DURATION_S = 60;
// An alarm that started up to this long before the visible interval can extend into it.
const ALARM_LOOKBACK_S = 3600;
const MAX_ALARM_COUNT = 1000;
const HISTORY_TIMEOUT_MS = 60000;
const MIN_HISTORY_REFRESH_INTERVAL_S = 4;
const MAX_IMAGE_WIDTH_PX = 2048;
const MAX_IMAGE_HEIGHT_PX = 600;

/** The latest data for the view. */
export const waterfallData = {
  /** @type {?(WaterfallRegion & LiveFields)} */
  live: null,
  /** @type {?(WaterfallRegion & HistoryFields)} */
  history: null,
  /** The text to display if the last history request failed, and otherwise an empty string. */
  historyError: "",
  /** @type {Alarm[]} The alarms to outline, including those that are no longer current. */
  alarms: [],
  /** @type {LabelledSpan[]} */
  spans: [],
};

/** @type {?{cacheKey: string, requestedAtS: number}} */
let lastHistoryRequest = null;

/** Discard the live image, and force a new history request. Call this when the site changes. */
export function invalidateWaterfallData() {
  waterfallData.live = null;
  lastHistoryRequest = null;
}

/**
 * Test whether the view shows the levels of the last minute, which the ring buffer can supply.
 *
 * @returns {boolean}
 */
export function isViewWithinLiveBuffer() {
  return isViewingLastMinute() && view.layer === "image";
}

/**
 * Test whether the history of the view has been requested, and has not arrived yet.
 *
 * @returns {boolean}
 */
export function isHistoryLoading() {
  const isPending = lastHistoryRequest?.cacheKey !== waterfallData.history?.cacheKey;
  return isPending && !waterfallData.historyError;
}

/**
 * List the current alarms, and the other known alarms that overlap an interval.
 *
 * @param {number[]} intervalS The Unix times of its start and its end.
 * @returns {Alarm[]}
 */
export function listOutlinedAlarms([sinceS, untilS]) {
  const pastAlarms = [view.selectedAlarm, ...waterfallData.alarms].filter(
    (alarm) => alarm && getEndTimeS(alarm) >= sinceS && getStartTimeS(alarm) <= untilS,
  );
  // An alarm can occur in several of these sources, and the last source takes precedence.
  const alarms = [...pastAlarms, ...liveState.currentAlarms];
  return [...new Map(alarms.map((alarm) => [alarm.id, alarm])).values()];
}

/**
 * Fetch the rows that were added to the ring buffer, and scroll them into the live image.
 *
 * @param {Plot} plot The waterfall's plot, whose size sets the resolution.
 * @returns {Promise<void>}
 */
export async function refreshLiveImage(plot) {
  const channelQuery = buildChannelQuery(plot);
  const cacheKey = JSON.stringify(channelQuery);
  const previous = waterfallData.live?.cacheKey === cacheKey ? waterfallData.live : null;
  const response = await getJson("waterfall", { ...channelQuery, after: previous?.rows ?? 0 });
  if (!response?.rows) return;

  const { width } = response.image;
  const capacity = Math.round(response.span_s / response.row_s);
  const pixels = new Uint8Array(width * capacity);
  // A row count that has decreased means that the buffer was reset, so the old rows are invalid.
  if (previous && response.rows >= previous.rows && previous.pixels.length === pixels.length) {
    pixels.set(previous.pixels.subarray(width * (response.rows - previous.rows)));
  }
  const newPixels = decodePixels(response.image).slice(-pixels.length);
  pixels.set(newPixels, pixels.length - newPixels.length);

  // A canvas would reduce the height by omitting rows, which can hide a brief event.
  const maxHeight = Math.max(1, Math.floor((plot.pixelHeight * response.span_s) / view.durationS));
  waterfallData.live = {
    ...response,
    ...channelQuery,
    cacheKey,
    pixels,
    isFull: response.rows >= capacity,
    image: applyPalette(poolRows(pixels, width, maxHeight), width, PALETTES.image),
    since_s: response.until_s - response.span_s,
  };
}

/**
 * Fetch the history for the view, if the cached history is out of date.
 *
 * It is fetched when the view changes, and periodically while the view includes times that had not
 * yet been stored at the last request. A failure sets `waterfallData.historyError`.
 *
 * @param {Plot} plot The waterfall's plot, whose size sets the resolution.
 * @returns {Promise<void>}
 */
export async function refreshHistoryImages(plot) {
  const channelQuery = buildChannelQuery(plot);
  const height = clampValue(plot.pixelHeight, 1, MAX_IMAGE_HEIGHT_PX);
  const untilS = view.untilS ?? getSampleTimeS();
  const cacheKey = JSON.stringify([channelQuery, height, view.durationS, view.untilS]);
  if (cacheKey === lastHistoryRequest?.cacheKey && !isHistoryRefreshDue(untilS)) return;

  const request = { cacheKey, requestedAtS: getSampleTimeS() };
  lastHistoryRequest = request;
  const query = {
    ...channelQuery,
    since: formatUtc(untilS - view.durationS),
    until: formatUtc(untilS),
    height,
  };
  try {
    const [response] = await Promise.all([
      getJson("waterfall", query, HISTORY_TIMEOUT_MS),
      refreshAnnotations(),
    ]);
    const region = { ...response, ...request };
    for (const [layer, palette] of Object.entries(PALETTES)) {
      if (response[layer]) region[layer] = decodeImage(response[layer], palette);
    }
    waterfallData.history = region;
    waterfallData.historyError = "";
  } catch (error) {
    waterfallData.history = null;
    waterfallData.historyError =
      error instanceof ApiError ? "No history is stored" : "The history did not load";
  }
}

/**
 * Fetch the alarms and the labelled spans that are outlined on the waterfall.
 *
 * @returns {Promise<void>}
 */
export async function refreshAnnotations() {
  if (!site.channels) return;
  const [alarmResponse, spanResponse] = await Promise.all([
    getJson("alarms", buildAlarmQuery()),
    getJson("spans"),
  ]);
  waterfallData.alarms = alarmResponse.alarms;
  waterfallData.spans = spanResponse.spans;
}

function isViewingLastMinute() {
  return view.untilS === null && view.durationS <= LIVE_BUFFER_DURATION_S;
}

/** Test whether the last request lacked rows before `untilS`, and is old enough to repeat. */
function isHistoryRefreshDue(untilS) {
  const { requestedAtS } = lastHistoryRequest;
  const wasIncomplete = untilS > requestedAtS - HISTORY_LAG_S || waterfallData.historyError;
  const refreshIntervalS = Math.max(MIN_HISTORY_REFRESH_INTERVAL_S, view.durationS / 100);
  return wasIncomplete && getSampleTimeS() - requestedAtS > refreshIntervalS;
}

function buildChannelQuery(plot) {
  return {
    first: Math.floor(view.firstChannel),
    stop: Math.ceil(view.stopChannel),
    width: clampValue(plot.pixelWidth, 1, MAX_IMAGE_WIDTH_PX),
  };
}

function buildAlarmQuery() {
  // Without parameters, the API returns its newest page of alarms.
  if (isViewingLastMinute()) return {};
  const untilS = view.untilS ?? getSampleTimeS();
  return {
    since: formatUtc(untilS - view.durationS - ALARM_LOOKBACK_S),
    until: formatUtc(untilS),
    limit: MAX_ALARM_COUNT,
  };
}
