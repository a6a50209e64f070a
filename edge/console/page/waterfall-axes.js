// Draws the margins of the waterfall: zones above it, positions below it, clock times on its left,
// and the colour scale on its right.
//
// The x axis is in channels, and channel N covers the interval from N to N + 1. The y axis is in
// Unix seconds. Ticks are placed at round positions and local times, which the operator can read.
/** @import { Plot } from "./plot.js" */
import { getPositionM, getSensorName, hasDistanceMap } from "./channel-map.js";
import { COLOURS, PALETTES } from "./colours.js";
import { formatDistance } from "./format.js";
import { applyPalette } from "./images.js";
import { clampValue, computeTicks } from "./numeric.js";
import { getZonePriority, isZoneDisarmed, site, sortZonesByPriority } from "./state.js";
import { SECONDS_PER_DAY, WITHOUT_SECONDS, formatDate, formatTime, getUtcOffsetS } from "./time.js";
import { view } from "./view.js";
import { listOutlinedAlarms } from "./waterfall-data.js";

/** The height of the bar of zone names above the data area, in plot units. */
export const ZONE_BAR_HEIGHT = 22;

// These lengths are in plot units.
const MIN_TIME_TICK_SPACING = 34;
const MIN_SENSOR_TICK_SPACING = 30;
const MIN_DISTANCE_TICK_SPACING = 90;
const MIN_ZONE_WIDTH_FOR_BOUNDARY = 12;
const COLOUR_SCALE_WIDTH = 8;

const TIME_TICK_STEPS_S = [
  10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200,
];
// A longer interval, or one in the past, shows its date.
const MAX_DURATION_WITHOUT_DATE_S = 1200;
const DISARMED_ZONE_COLOUR = "#5a4714";
const ZONE_BOUNDARY_STYLE = { colour: "#ffffff30", dashes: [3, 5] };
// The values are margins above the alarm threshold, in logits.
const SCORE_SCALE_TICKS = [
  { value: 0, text: "alarm" },
  { value: -1, text: "near" },
  { value: -3.7, text: "quiet" },
];

/**
 * Draw the time axis, with ticks at round times in the site's time zone.
 *
 * @param {Plot} plot The waterfall's plot.
 */
export function drawTimeAxis(plot) {
  const [sinceS, untilS] = plot.yRange;
  const isLegible = (stepS) => (stepS * plot.height) / (untilS - sinceS) > MIN_TIME_TICK_SPACING;
  const stepS = TIME_TICK_STEPS_S.find(isLegible) ?? TIME_TICK_STEPS_S.at(-1);
  const utcOffsetS = getUtcOffsetS(untilS);
  const firstTickS = Math.ceil((sinceS + utcOffsetS) / stepS) * stepS - utcOffsetS;
  const tickTimesS = [];
  for (let timeS = firstTickS; timeS <= untilS; timeS += stepS) tickTimesS.push(timeS);
  const formatOptions = stepS < 60 ? {} : WITHOUT_SECONDS;
  const isMidnight = (timeS) => (timeS + getUtcOffsetS(timeS)) % SECONDS_PER_DAY === 0;
  const formatTick = (timeS) =>
    isMidnight(timeS) ? formatDate(timeS) : formatTime(timeS, formatOptions);
  plot.drawYAxis(formatTick, tickTimesS);
  if (view.untilS !== null || view.durationS > MAX_DURATION_WITHOUT_DATE_S) {
    const datePoint = [plot.left - 7, plot.top - ZONE_BAR_HEIGHT + 6];
    plot.drawText(formatDate(untilS), datePoint, { align: "right", colour: COLOURS.text });
  }
}

/**
 * Draw the position axis, with distances if the site has a distance map, and else sensor names.
 *
 * @param {Plot} plot The waterfall's plot.
 */
export function drawPositionAxis(plot) {
  const [firstChannel, stopChannel] = plot.xRange;
  if (!hasDistanceMap()) {
    const maxIntervalCount = plot.width / MIN_SENSOR_TICK_SPACING;
    const tickChannels = computeTicks([firstChannel, stopChannel - 1], maxIntervalCount, 1);
    drawChannelTicks(plot, tickChannels, getSensorName);
    return;
  }
  const visibleLengthM = (stopChannel - firstChannel) * site.spacing_m;
  const ticksM = computeTicks([0, visibleLengthM], plot.width / MIN_DISTANCE_TICK_SPACING, 1);
  // The ticks start at zero, so the second tick equals the step.
  const stepM = ticksM[1] ?? 1;
  const tickChannels = findDistanceTickChannels(firstChannel - 0.5, stopChannel - 0.5, stepM);
  drawChannelTicks(plot, tickChannels, (channel) => formatDistance(getPositionM(channel)));
}

/** Draw a tick at the centre of each channel, with the text that `formatChannel` returns. */
function drawChannelTicks(plot, channels, formatChannel) {
  const tickValues = channels.map((channel) => channel + 0.5);
  plot.drawXAxis((value) => formatChannel(value - 0.5), tickValues);
}

/**
 * Find the fractional channels whose positions are multiples of `stepM`, in ascending order.
 *
 * Each linear segment of the distance map is searched separately, because the position can reverse
 * direction, or stay constant over a slack loop. A slack loop gets one tick at its visible centre.
 */
function findDistanceTickChannels(minChannel, maxChannel, stepM) {
  const tickChannels = [];
  for (let index = 1; index < site.positions.length; index++) {
    const [startChannel, startM] = site.positions[index - 1];
    const [endChannel, endM] = site.positions[index];
    if (endChannel < minChannel || startChannel > maxChannel) continue;
    const visibleStartChannel = Math.max(startChannel, minChannel);
    const visibleEndChannel = Math.min(endChannel, maxChannel);
    if (startM === endM) {
      tickChannels.push((visibleStartChannel + visibleEndChannel) / 2);
      continue;
    }
    const visibleEndsM = [getPositionM(visibleStartChannel), getPositionM(visibleEndChannel)];
    const firstMultiple = Math.ceil(Math.min(...visibleEndsM) / stepM);
    const lastMultiple = Math.floor(Math.max(...visibleEndsM) / stepM);
    for (let multiple = firstMultiple; multiple <= lastMultiple; multiple++) {
      const offsetM = multiple * stepM - startM;
      tickChannels.push(startChannel + (offsetM * (endChannel - startChannel)) / (endM - startM));
    }
  }
  return tickChannels.sort((left, right) => left - right);
}

/**
 * Draw the bar of zone names above the data area, and a boundary line at the start of each zone.
 *
 * Only the name of a zone that is in alarm or disarmed can extend over adjacent zones, and never
 * over their alarms. A zone that has a name is drawn in a brighter colour.
 *
 * @param {Plot} plot The waterfall's plot.
 */
export function drawZoneBar(plot) {
  const [firstChannel, stopChannel] = plot.xRange;
  const y = plot.top - ZONE_BAR_HEIGHT;
  const height = ZONE_BAR_HEIGHT - 2;
  const rightX = plot.left + plot.width;
  const visibleRanges = site.zone_runs.filter(
    (range) => range.stop > firstChannel && range.first < stopChannel,
  );
  const labels = [];
  for (const range of sortZonesByPriority(visibleRanges)) {
    const isDisarmed = isZoneDisarmed(range.name);
    const startX = clampValue(plot.toCanvasX(range.first), plot.left, rightX);
    const endX = clampValue(plot.toCanvasX(range.stop), plot.left, rightX);
    const text = isDisarmed ? `⊘ ${range.name}` : range.name;
    const width = plot.measureText(text) + 8;
    const x = clampValue((startX + endX - width) / 2, plot.left, rightX - width);
    const canExtend = getZonePriority(range.name) > 0 && !isOverOtherAlarm(plot, range, x, width);
    const hasSpace = width <= endX - startX || canExtend;
    const hasLabel = hasSpace && plot.reserveBox({ x, y, width, height });
    const zoneBox = { x: startX, y, width: Math.max(1, endX - startX - 1), height };
    plot.fillBox(zoneBox, getZoneColour(isDisarmed, hasLabel));
    if (endX - startX > MIN_ZONE_WIDTH_FOR_BOUNDARY) {
      plot.drawSegment([startX, plot.top], [startX, plot.top + plot.height], ZONE_BOUNDARY_STYLE);
    }
    const colour = isDisarmed ? COLOURS.fault : COLOURS.text;
    if (hasLabel) labels.push({ text, textX: x + width / 2, colour });
  }
  // The names are drawn last, so that the box of an adjacent zone does not cover them.
  for (const { text, textX, colour } of labels) {
    plot.drawText(text, [textX, y + height / 2], { align: "center", colour });
  }
}

/** Test whether a name of `width` at `x` would be above an alarm of a zone other than `range`. */
function isOverOtherAlarm(plot, range, x, width) {
  return listOutlinedAlarms(plot.yRange).some((alarm) => {
    const alarmX = plot.toCanvasX(alarm.channel + 0.5);
    return alarm.zone !== range.name && alarmX >= x && alarmX <= x + width;
  });
}

function getZoneColour(isDisarmed, hasLabel) {
  if (isDisarmed) return DISARMED_ZONE_COLOUR;
  return hasLabel ? COLOURS.border : COLOURS.control;
}

/**
 * Draw the colour scale to the right of the data area.
 *
 * @param {Plot} plot The waterfall's plot.
 * @param {string} layer "image" for levels, or "scores".
 * @param {number[]} valueRange The minimum and the maximum, in dB for levels or logits for scores.
 */
export function drawColourScale(plot, layer, [minValue, maxValue]) {
  const scaleX = plot.left + plot.width + 6;
  // The values run from 255 at the top down to 1, because 0 is transparent.
  const pixelValues = Uint8Array.from({ length: 255 }, (_, index) => 255 - index);
  const gradientImage = applyPalette(pixelValues, 1, PALETTES[layer]);
  plot.context.drawImage(gradientImage, scaleX, plot.top, COLOUR_SCALE_WIDTH, plot.height);
  const ticks = layer === "scores" ? SCORE_SCALE_TICKS : buildLevelTicks(minValue, maxValue);
  for (const { value, text } of ticks) {
    const y = plot.top + (plot.height * (maxValue - value)) / (maxValue - minValue);
    plot.drawText(text, [scaleX + COLOUR_SCALE_WIDTH + 3, y]);
  }
}

function buildLevelTicks(minDb, maxDb) {
  const levelsDb = computeTicks([minDb, maxDb - 0.5], 3);
  return levelsDb.map((levelDb) => ({ value: levelDb, text: `${levelDb} dB` }));
}
