// Displays the current alarms as buttons over the waterfall or the map.
//
// Alarms that have no space for a marker of their own join the nearest one, so that none is hidden.
// Those outside the view have separate markers in the top corners.
/** @import { Alarm } from "./api-types.js" */
/** @import { Box, Plot, Point } from "./plot.js" */
import { openAlarmDetail } from "./alarm-detail.js";
import { getSeverityStyle, isOngoing } from "./alarm-record.js";
import { createAlarmRow } from "./alarm-row.js";
import { createElement, renderIfChanged } from "./dom.js";
import { openListDialog } from "./layout.js";
import { clampValue } from "./numeric.js";
import { UNITS_PER_REM, containsPoint, hasOverlap } from "./plot.js";
import { liveState, site } from "./state.js";
import { view } from "./view.js";

/**
 * The alarms that share a marker.
 *
 * @typedef {object} Cluster
 * @property {Box} box The marker, with a gap around it.
 * @property {Alarm[]} alarms With the highest priority first.
 * @property {Point} [anchor] The position of the first alarm, if the alarms are in view.
 * @property {string} [arrow] The side on which the alarms are, if they are outside the view.
 */

/**
 * @typedef {object} MarkerLayout
 * @property {(alarm: Alarm) => Point} getAnchor Gives the position of an alarm.
 * @property {Box} visibleBox An alarm whose position is outside this box is not in view.
 * @property {Point[]} offsets The positions to try for a marker's centre, relative to its alarm.
 * @property {number} [dotRadius] If given, no marker comes this close to the position of an alarm.
 */

// These lengths are in plot units.
const MARKER_WIDTH = 158;
const OUTSIDE_MARKER_WIDTH = 60;
const MARKER_HEIGHT = 28;
const MARKER_GAP = 3;
// Alarms that are this close cannot be told apart, so they always share a marker.
const MIN_ANCHOR_DISTANCE = 24;

/**
 * Display a marker for each cluster of current alarms.
 *
 * @param {HTMLElement} container The element that overlays the plot's canvas.
 * @param {Plot} plot
 * @param {MarkerLayout} layout
 * @returns {Cluster[]}
 */
export function renderMarkers(container, plot, layout) {
  const clusters = clusterAlarms(plot, layout);
  // The descriptions exclude the positions, so that a marker that only moves is not rebuilt and a
  // click on it is not lost.
  const descriptions = clusters.map(describeMarker);
  renderIfChanged(container, descriptions, ({ text, className }) =>
    createElement("button", { className }, text),
  );
  const toRem = (length) => `${length / UNITS_PER_REM}rem`;
  for (const [index, { box, alarms, arrow }] of clusters.entries()) {
    const marker = container.children[index];
    const ongoingCount = alarms.filter(isOngoing).length;
    const countsText = `${ongoingCount} ongoing, ${alarms.length - ongoingCount} ended`;
    marker.style.left = toRem(box.x + MARKER_GAP / 2);
    marker.style.top = toRem(box.y + MARKER_GAP / 2);
    marker.style.width = toRem(box.width - MARKER_GAP);
    marker.style.height = toRem(box.height - MARKER_GAP);
    marker.dataset.ids = descriptions[index].alarmIds.join(",");
    marker.title = arrow ? `Outside this view: ${countsText}` : countsText;
    marker.onclick = () => openCluster(alarms);
  }
  return clusters;
}

/** Order alarms by severity, then ongoing first, then by their labels, and then oldest first. */
function compareAlarmPriority(left, right) {
  return (
    getSeverityStyle(right).rank - getSeverityStyle(left).rank ||
    Number(isOngoing(right)) - Number(isOngoing(left)) ||
    site.labels.indexOf(left.label) - site.labels.indexOf(right.label) ||
    left.id - right.id
  );
}

/** @type {(plot: Plot, layout: MarkerLayout) => Cluster[]} */
function clusterAlarms(plot, { getAnchor, visibleBox, offsets, dotRadius }) {
  const items = liveState.currentAlarms
    .toSorted(compareAlarmPriority)
    .map((alarm) => ({ alarm, anchor: getAnchor(alarm) }));
  const itemsByArrow = Map.groupBy(items, ({ anchor }) => {
    if (containsPoint(visibleBox, anchor)) return "";
    return anchor[0] < visibleBox.x + visibleBox.width / 2 ? "◀" : "▶";
  });
  const visibleItems = itemsByArrow.get("") ?? [];
  itemsByArrow.delete("");
  const outsideClusters = [...itemsByArrow].map(([arrow, outsideItems]) => {
    const x = arrow === "◀" ? 0 : plot.canvasWidth - OUTSIDE_MARKER_WIDTH;
    const box = { x, y: 0, width: OUTSIDE_MARKER_WIDTH, height: MARKER_HEIGHT };
    return { box, arrow, alarms: outsideItems.map(({ alarm }) => alarm) };
  });

  const clusters = [];
  const isFree = (box) =>
    !clusters.some((cluster) => hasOverlap(box, cluster.box)) &&
    !(dotRadius && visibleItems.some(({ anchor }) => containsPoint(box, anchor, dotRadius)));
  for (const { alarm, anchor } of visibleItems) {
    const getDistance = (cluster) =>
      Math.hypot(cluster.anchor[0] - anchor[0], cluster.anchor[1] - anchor[1]);
    const [nearest] = clusters.toSorted((left, right) => getDistance(left) - getDistance(right));
    const boxes = offsets.map((offset) => getMarkerBox(plot, anchor, offset, itemsByArrow));
    const isDistinct = !nearest || getDistance(nearest) >= MIN_ANCHOR_DISTANCE;
    const freeBox = isDistinct && boxes.find(isFree);
    if (freeBox || !nearest) clusters.push({ box: freeBox || boxes[0], anchor, alarms: [alarm] });
    else nearest.alarms.push(alarm);
  }
  return [...clusters, ...outsideClusters];
}

/** Get a marker's box, moved to within the canvas and beside the markers of `usedArrows`. */
function getMarkerBox(plot, [anchorX, anchorY], [offsetX, offsetY], usedArrows) {
  const y = clampValue(anchorY + offsetY - MARKER_HEIGHT / 2, 0, plot.canvasHeight - MARKER_HEIGHT);
  const getMargin = (arrow) =>
    y < MARKER_HEIGHT && usedArrows.has(arrow) ? OUTSIDE_MARKER_WIDTH : 0;
  const maxX = plot.canvasWidth - getMargin("▶") - MARKER_WIDTH;
  const x = clampValue(anchorX + offsetX - MARKER_WIDTH / 2, getMargin("◀"), maxX);
  return { x, y, width: MARKER_WIDTH, height: MARKER_HEIGHT };
}

/**
 * Describe a marker. Its label, severity and state are all those of the cluster's first alarm.
 *
 * @param {Cluster} cluster
 */
function describeMarker({ alarms, arrow }) {
  const [primaryAlarm] = alarms;
  const alarmIds = alarms.map((alarm) => alarm.id);
  const symbol = isOngoing(primaryAlarm) ? getSeverityStyle(primaryAlarm).symbol : "■";
  const suffix = alarms.length > 1 ? `+${alarms.length - 1}` : `#${primaryAlarm.id}`;
  const text = `${symbol} ${primaryAlarm.label.replaceAll("_", " ")} ${suffix}`;
  const classNames = [`severity-${primaryAlarm.severity}`];
  if (isOngoing(primaryAlarm)) classNames.push("ongoing");
  if (alarmIds.includes(view.selectedAlarm?.id)) classNames.push("selected");
  return {
    alarmIds,
    text: arrow ? `${arrow} ${alarms.length}` : text,
    className: classNames.join(" "),
  };
}

function openCluster(alarms) {
  if (alarms.length === 1) {
    openAlarmDetail(alarms[0]);
    return;
  }
  const listCurrentAlarms = () =>
    alarms.flatMap(({ id }) => liveState.currentAlarms.filter((alarm) => alarm.id === id));
  openListDialog(`${alarms.length} alarms here`, listCurrentAlarms, createAlarmRow);
}
