// Draws the data area of the waterfall: the images, the unmonitored regions, the alarms, the near
// misses and the labelled spans.
//
// Each image is drawn over hatching, and is transparent where it has no valid data. A region that
// no image covers yet has a plain fill, because its state is not known.
/** @import { Alarm } from "./api-types.js" */
/** @import { Box, Plot, Point } from "./plot.js" */
/** @import { WaterfallRegion } from "./waterfall-data.js" */
import {
  formatAlarmMotion,
  getEndTimeS,
  getSeverityStyle,
  getStartTimeS,
  isOngoing,
} from "./alarm-record.js";
import { COLOURS } from "./colours.js";
import { drawSpans } from "./labelling.js";
import { clampValue } from "./numeric.js";
import { findPermitRanges, listActivePermits } from "./permits.js";
import { isCurrentAlarm, liveState, site } from "./state.js";
import { formatTimeWithOptionalDate, parseUtc } from "./time.js";
import { getSampleTimeS, view } from "./view.js";
import {
  HISTORY_LAG_S,
  isHistoryLoading,
  isViewWithinLiveBuffer,
  listOutlinedAlarms,
  waterfallData,
} from "./waterfall-data.js";

/** @typedef {{box: Box, alarm: Alarm}} AlarmTag */

/** Rows arrive a few times a second, so a delay that is shorter than this is not a gap. */
export const MAX_ROW_DELAY_S = 2;

// The daemon estimates an alarm's speed from this many of the last points of its track.
const SPEED_ESTIMATE_POINT_COUNT = 5;
// The minimum space on each side of an alarm's track within its outline, in plot units.
const MIN_ALARM_PADDING = 8;

/**
 * Draw every layer, clipped to the data area.
 *
 * @param {Plot} plot The waterfall's plot, with channels on the x axis and Unix seconds on the y.
 * @returns {AlarmTag[]} The tags of the alarms, which the operator can click.
 */
export function drawLayers(plot) {
  let alarmTags = [];
  plot.drawClipped(() => {
    drawImages(plot);
    drawUnmonitoredRegions(plot);
    drawPermits(plot);
    alarmTags = drawAlarms(plot);
    drawNearMisses(plot);
    drawSpans(plot);
  });
  return alarmTags;
}

/**
 * Draw one image of a region, if it exists. It is flipped so that its newest row is at the top.
 *
 * @param {Plot} plot
 * @param {?WaterfallRegion} region
 * @param {string} layer "image", "scores" or "disarmed".
 */
function drawRegionImage(plot, region, layer) {
  const image = region?.[layer];
  if (!image) return;
  const box = plot.getBox([region.first, region.stop], [region.since_s, region.until_s]);
  plot.context.save();
  plot.context.scale(1, -1);
  plot.context.drawImage(image, box.x, -box.y - box.height, box.width, box.height);
  plot.context.restore();
}

/** @param {Plot} plot */
function drawImages(plot) {
  const { live, history } = waterfallData;
  const needsHistory = !isViewWithinLiveBuffer();
  plot.fillBox(plot.getDataAreaBox(), COLOURS.control);
  if (history) {
    const untilS = Math.min(history.until_s, history.requestedAtS);
    plot.hatchBox(plot.getBox([history.first, history.stop], [history.since_s, untilS]));
  }

  // Rows that have not yet been stored or fetched get a plain fill, because they are monitored.
  const historyEndS = (history?.requestedAtS ?? getSampleTimeS()) - HISTORY_LAG_S;
  if (needsHistory && live && historyEndS < live.until_s) {
    plot.fillBox(plot.getBox(plot.xRange, [historyEndS, live.until_s]), COLOURS.control);
  }
  drawRegionImage(plot, history, view.layer);
  if (view.layer === "image" && live) {
    const oldestRowS = Math.max(live.since_s, live.until_s - live.rows * live.row_s);
    plot.hatchBox(plot.getBox([live.first, live.stop], [oldestRowS, live.until_s]));
    drawRegionImage(plot, live, "image");
  }
  if (!needsHistory) return;

  drawRegionImage(plot, history, "disarmed");
  const notice = isHistoryLoading() ? "Loading…" : waterfallData.historyError;
  const noticePoint = [plot.left + plot.width / 2 - 60, plot.top + plot.height / 2];
  if (notice) plot.drawTag(notice, noticePoint, COLOURS.muted);
}

/** List the channel ranges that are now unmonitored, with their start times on the sample clock. */
function listUnmonitoredRegions() {
  const { status } = liveState;
  const regions = [];
  const { live } = waterfallData;
  if (!site.has_feed) {
    const sinceS = waterfallData.history?.requestedAtS ?? getSampleTimeS() - view.durationS;
    regions.push({ first: 0, stop: site.channels, sinceS });
  } else if (live && getSampleTimeS() - live.until_s > 2 * MAX_ROW_DELAY_S) {
    regions.push({ first: 0, stop: site.channels, sinceS: live.until_s, reason: "No samples" });
  }
  // The daemon timestamps these ranges with its own clock, which can differ from the sender's.
  const clockOffsetS = status?.sample_time_s ? status.sample_time_s - parseUtc(status.time) : 0;
  for (const { first, stop, since } of status?.unwatched ?? []) {
    regions.push({ first, stop, sinceS: parseUtc(since) + clockOffsetS, reason: "Not watched" });
  }
  return regions;
}

/** @param {Plot} plot */
function drawUnmonitoredRegions(plot) {
  const [viewSinceS, viewUntilS] = plot.yRange;
  const visibleRegions = listUnmonitoredRegions().filter(
    ({ first, stop, sinceS }) =>
      stop > view.firstChannel && first < view.stopChannel && sinceS < viewUntilS,
  );
  for (const { first, stop, sinceS } of visibleRegions) {
    plot.hatchBox(plot.getBox([first, stop], [Math.max(sinceS, viewSinceS), getSampleTimeS()]));
  }
  for (const { first, sinceS, reason } of visibleRegions) {
    const text = reason ? `${reason} since ${formatTimeWithOptionalDate(sinceS)}` : "No feed";
    plot.drawTag(`◆ ${text}`, [plot.toCanvasX(first), plot.top + 12], COLOURS.fault);
  }
}

/** @param {Plot} plot */
function drawPermits(plot) {
  for (const permit of listActivePermits()) {
    const sinceS = Math.max(plot.yRange[0], parseUtc(permit.from) || 0);
    if (sinceS >= plot.yRange[1]) continue;
    for (const { first, stop } of findPermitRanges(permit)) {
      if (stop <= view.firstChannel || first >= view.stopChannel) continue;
      // The suffix is a hexadecimal alpha value, which makes the fill translucent.
      plot.fillBox(plot.getBox([first, stop], [sinceS, plot.yRange[1]]), `${COLOURS.fault}30`);
      const tagPoint = [plot.toCanvasX(first), plot.top + plot.height - 12];
      plot.drawTag(`⊘ ${permit.reason || "Permit"}`, tagPoint, COLOURS.fault);
    }
  }
}

/** @type {(plot: Plot) => AlarmTag[]} */
function drawAlarms(plot) {
  const tags = listOutlinedAlarms(plot.yRange).flatMap((alarm) => {
    const tag = drawAlarmOutline(plot, alarm);
    return tag ? [{ ...tag, alarm }] : [];
  });
  // The tags are drawn last, so that no outline crosses them.
  return tags.flatMap(({ text, point, colour, alarm }) => {
    const box = plot.drawTag(text, point, colour);
    return box ? [{ box, alarm }] : [];
  });
}

/**
 * Draw the box around an alarm's channels and time interval, and its track if it moves.
 *
 * @param {Plot} plot
 * @param {Alarm} alarm
 * @returns {?{text: string, point: Point, colour: string}} The alarm's tag, if it needs one.
 */
function drawAlarmOutline(plot, alarm) {
  const [viewSinceS, viewUntilS] = plot.yRange;
  const startS = getStartTimeS(alarm);
  const endS = isOngoing(alarm) ? getSampleTimeS() : getEndTimeS(alarm);
  if (endS < viewSinceS || startS > viewUntilS) return null;

  const alarmX = plot.toCanvasX(alarm.channel + 0.5);
  const trackPoints = (alarm.track ?? []).map(([streamTimeS, channel]) => [
    plot.toCanvasX(channel + 0.5),
    plot.toCanvasY(startS + streamTimeS - alarm.start_s),
  ]);
  const xCoordinates = [alarmX, ...trackPoints.map(([x]) => x)];
  const minX = Math.min(...xCoordinates);
  const maxX = Math.max(...xCoordinates);
  const halfChannelWidth = plot.toCanvasX(0.5) - plot.toCanvasX(0);
  const padding = Math.max(MIN_ALARM_PADDING, halfChannelWidth);
  const { y, height } = plot.getBox(plot.xRange, [startS, endS]);
  const box = { x: minX - padding, y, width: maxX - minX + 2 * padding, height };

  const isSelected = alarm.id === view.selectedAlarm?.id;
  const colour = isSelected ? COLOURS.text : getSeverityStyle(alarm).colour;
  const dashes = isOngoing(alarm) ? [] : [5, 4];
  plot.strokeBox(box, { colour, width: isSelected ? 3 : 1.5, dashes });
  if (alarm.speed_m_s) plot.drawLine(trackPoints, { colour, width: 2 });

  // A current alarm already has a marker, so it needs a tag only if it is selected or moving.
  const needsTag = isSelected || !isCurrentAlarm(alarm.id) || alarm.speed_m_s;
  const isVisible = alarmX > plot.left && alarmX < plot.left + plot.width;
  if (!needsTag || !isVisible) return null;
  const tagY = clampValue(y + height + 10, plot.top + 10, plot.top + plot.height - 10);
  return { text: formatAlarmTag(alarm, alarmX, trackPoints), point: [box.x, tagY], colour };
}

/** Format an alarm's id with its label or, if it moves, its direction on the screen and speed. */
function formatAlarmTag(alarm, alarmX, trackPoints) {
  const isMoving = alarm.speed_m_s && formatAlarmMotion(alarm);
  if (!isMoving) return `#${alarm.id} ${alarm.label.replaceAll("_", " ")}`;
  const [earlierX] = trackPoints.at(-SPEED_ESTIMATE_POINT_COUNT) ?? trackPoints[0];
  const arrow = alarmX > earlierX ? "→" : "←";
  return `#${alarm.id} ${arrow} ${formatAlarmMotion(alarm)}`;
}

/** @param {Plot} plot */
function drawNearMisses(plot) {
  if (isViewWithinLiveBuffer()) return;
  for (const nearMiss of waterfallData.history?.near_misses ?? []) {
    const { label, score, threshold } = nearMiss;
    const x = plot.toCanvasX(nearMiss.channel + 0.5);
    const y = plot.toCanvasY(nearMiss.time_s);
    const text = `near ${label}: ${score.toFixed(2)} of ${threshold.toFixed(2)}`;
    plot.drawText("○", [x, y], { align: "center", colour: COLOURS.text });
    plot.drawTag(text, [x + 8, y], COLOURS.muted);
  }
}
