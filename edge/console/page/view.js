// The view state: the visible channel range and time interval, and the selected alarm.
//
// The waterfall, the map and the sensor panel subscribe to changes, so that any module can move the
// view without importing those panels.
/** @import { Alarm } from "./api-types.js" */
import { clampValue } from "./numeric.js";
import { site } from "./state.js";

/** The lengths of the time interval that the operator can select. */
export const DURATIONS_S = [60, 300, 1200, 3600, 21600, 86400];

const MIN_VISIBLE_CHANNELS = 8;
// `showRegion` adds this margin on each side: in metres on a fibre, and else in channels.
const REGION_MARGIN_M = 300;
const REGION_MARGIN_CHANNELS = 12;
// It selects the shortest time interval that exceeds the region's duration by this factor.
const REGION_DURATION_FACTOR = 1.3;

/** The view state. Change it with `updateView`, which notifies the listeners. */
export const view = {
  /** The start of the visible channel range, which may be fractional. */
  firstChannel: 0,
  /** The exclusive end of the visible channel range, which may be fractional. */
  stopChannel: 0,
  /** The length of the visible time interval. */
  durationS: 60,
  /** @type {?number} The Unix time at which that interval ends, or null to follow the present. */
  untilS: null,
  /** The waterfall layer, named by its API key: "image" for levels, or "scores". */
  layer: "image",
  /** @type {?Alarm} The alarm whose details were opened last. */
  selectedAlarm: null,
};

const listeners = [];
let sampleClock = { sampleTimeS: Date.now() / 1000, receivedAtMs: performance.now() };

/**
 * Register a function to call after each `updateView`.
 *
 * @param {() => void} listener
 */
export function addViewListener(listener) {
  listeners.push(listener);
}

/**
 * Synchronise the page with the clock that timestamps samples and alarms.
 *
 * @param {number} sampleTimeS The current Unix time on that clock, in seconds.
 */
export function setSampleTime(sampleTimeS) {
  sampleClock = { sampleTimeS, receivedAtMs: performance.now() };
}

/**
 * Get the current time on the clock that timestamps samples and alarms.
 *
 * It is extrapolated from the last `setSampleTime`, so it advances when the feed or daemon stops.
 *
 * @returns {number} Unix time in seconds.
 */
export function getSampleTimeS() {
  return sampleClock.sampleTimeS + (performance.now() - sampleClock.receivedAtMs) / 1000;
}

/**
 * Change the view, and notify the listeners.
 *
 * The channel range is limited to the site's channels. A time interval whose centre is in the
 * future makes the view follow the present.
 *
 * @param {Partial<typeof view>} changes An empty object only causes a redraw.
 */
export function updateView(changes) {
  Object.assign(view, changes);
  const requestedCount = view.stopChannel - view.firstChannel;
  const channelCount = Math.min(site.channels, Math.max(MIN_VISIBLE_CHANNELS, requestedCount));
  const centredFirstChannel = (view.firstChannel + view.stopChannel - channelCount) / 2;
  view.firstChannel = clampValue(centredFirstChannel, 0, site.channels - channelCount);
  view.stopChannel = view.firstChannel + channelCount;
  if (view.untilS - view.durationS / 2 > getSampleTimeS()) view.untilS = null;
  for (const listener of listeners) listener();
}

/**
 * Centre the view on a region.
 *
 * @param {number[]} channelRange The first channel and the exclusive stop channel.
 * @param {number[]} intervalS The Unix times of the start and the end.
 */
export function showRegion([firstChannel, stopChannel], [sinceS, untilS]) {
  const hasSpacing = site.is_line && site.spacing_m;
  const marginChannels = hasSpacing ? REGION_MARGIN_M / site.spacing_m : REGION_MARGIN_CHANNELS;
  const minDurationS = REGION_DURATION_FACTOR * (untilS - sinceS);
  const durationS = DURATIONS_S.find((optionS) => optionS > minDurationS) ?? DURATIONS_S.at(-1);
  updateView({
    firstChannel: firstChannel - marginChannels,
    stopChannel: stopChannel + marginChannels,
    durationS,
    untilS: (sinceS + untilS + durationS) / 2,
  });
}

/**
 * Scale the visible channel range.
 *
 * @param {number} factor The ratio of the new width to the old. A value below 1 zooms in.
 * @param {number} anchorChannel The channel that keeps its position on the screen.
 */
export function zoomChannels(factor, anchorChannel) {
  const minFactor = MIN_VISIBLE_CHANNELS / (view.stopChannel - view.firstChannel || 1);
  const limitedFactor = Math.max(factor, minFactor);
  updateView({
    firstChannel: anchorChannel + (view.firstChannel - anchorChannel) * limitedFactor,
    stopChannel: anchorChannel + (view.stopChannel - anchorChannel) * limitedFactor,
  });
}

/**
 * Shift the visible channel range.
 *
 * @param {number} channelOffset The shift in channels. A positive value moves up the line.
 */
export function panChannels(channelOffset) {
  updateView({
    firstChannel: view.firstChannel + channelOffset,
    stopChannel: view.stopChannel + channelOffset,
  });
}

/**
 * Shift the visible time interval. Moving into the past pauses the view, and reaching the present
 * resumes it.
 *
 * @param {number} offsetS The shift in seconds. A positive value moves towards the present.
 */
export function panTime(offsetS) {
  const untilS = (view.untilS ?? getSampleTimeS()) + offsetS;
  const hasReachedPresent = offsetS > 0 && untilS > getSampleTimeS();
  updateView({ untilS: hasReachedPresent ? null : untilS });
}
