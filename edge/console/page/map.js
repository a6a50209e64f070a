// The map panel: the route, the sensors and the current alarms, with north up.
//
// It is drawn only from the site's own coordinates. It uses no map tiles, so it needs no internet.
/** @import { Alarm, ChannelRange } from "./api-types.js" */
/** @import { Viewport } from "./map-projection.js" */
/** @import { Point } from "./plot.js" */
import { getSeverityStyle } from "./alarm-record.js";
import { getPositionM } from "./channel-map.js";
import { COLOURS } from "./colours.js";
import { getElement } from "./dom.js";
import { formatDistance } from "./format.js";
import { addGestureListeners, addKeyActions } from "./gestures.js";
import { setPanelAvailable } from "./layout.js";
import { MapProjection, listLocatedSensors, listSiteCoordinates } from "./map-projection.js";
import { renderMarkers } from "./markers.js";
import { clampValue, roundStepUp } from "./numeric.js";
import { findPermitRanges, listActivePermits } from "./permits.js";
import { Plot, containsPoint } from "./plot.js";
import {
  findUnmonitoredRange,
  getZonePriority,
  isZoneDisarmed,
  liveState,
  site,
  sortZonesByPriority,
} from "./state.js";
import { formatTimeWithOptionalDate, parseUtc } from "./time.js";
import { addViewListener, view } from "./view.js";

// These lengths are in plot units.
const MARGINS = { left: 34, right: 34, top: 44, bottom: 44 };
const MARKER_OFFSETS = [-26, -56, 50, -86, 80, -116, 110].flatMap((offsetY) =>
  [0, -80, 80].map((offsetX) => [offsetX, offsetY]),
);
const DOT_RADIUS = 6;
// A zone's name keeps this distance from the alarms of other zones.
const MIN_OTHER_ALARM_DISTANCE = 14;
const LABEL_HEIGHT = 18;
const LABEL_PADDING = 4;
// A label is drawn at the first of these offsets below its point that is free. A warning has more
// candidates, so that it is omitted less often.
const LABEL_OFFSETS_Y = [17];
const WARNING_LABEL_OFFSETS_Y = [17, 35, -17, 53, -35];

const MAX_ZOOM = 2000;
// Zone boundaries are marked if there are fewer zone ranges than this, multiplied by the zoom.
const MAX_ZONE_BOUNDARY_COUNT = 25;
const VIEW_HIGHLIGHT_STYLE = { colour: "#ffffff48", width: 16 };
const DEFAULT_VIEWPORT = { x: 0, y: 0, zoom: 1 };

const canvas = getElement("map");

/** @type {Viewport} */
let viewport = DEFAULT_VIEWPORT;
/** @type {?Plot} The latest drawing, or null before the first. */
let plot = null;
/** @type {?MapProjection} The projection of the latest drawing. */
let projection = null;
// The result of `buildCacheKey` for the latest drawing.
let drawnCacheKey = "";

/** Show the panel if the site has coordinates, and make the next `drawMap` redraw it. */
export function resetMap() {
  setPanelAvailable("map", listSiteCoordinates().length > 0);
  drawnCacheKey = "";
}

/** Draw the map and its markers, unless it is hidden or its inputs have not changed. */
export function drawMap() {
  const cacheKey = buildCacheKey();
  if (!canvas.clientWidth || cacheKey === drawnCacheKey) return;
  plot = new Plot(canvas, { xRange: [0, 1], yRange: [0, 1], margins: MARGINS });
  projection = new MapProjection(plot, viewport);

  // The markers reserve their boxes first, so that no label is drawn under one.
  const clusters = renderMarkers(getElement("map-markers"), plot, {
    getAnchor: (alarm) => projection.projectAlarm(alarm),
    visibleBox: { x: 0, y: 0, width: plot.canvasWidth, height: plot.canvasHeight },
    offsets: MARKER_OFFSETS,
    dotRadius: DOT_RADIUS,
  });
  for (const { box } of clusters) plot.reserveBox(box);
  const visibleClusters = clusters.filter((cluster) => !cluster.arrow);
  visibleClusters.forEach(drawLeaderLines);
  if (site.route) drawRoute();
  drawSensors();
  drawLandmarks();
  for (const { alarms } of visibleClusters) alarms.toReversed().forEach(drawAlarm);
  drawScaleBar();
  drawnCacheKey = cacheKey;
}

/** Serialise the state that the drawing depends on, apart from the site. */
function buildCacheKey() {
  const { status, currentAlarms } = liveState;
  return JSON.stringify([
    Object.keys(status?.off_watch ?? {}),
    status?.unwatched,
    status?.permits,
    status?.revision,
    currentAlarms.length,
    viewport,
    view.firstChannel,
    view.stopChannel,
    view.selectedAlarm?.id,
    canvas.clientWidth,
    canvas.clientHeight,
    // A time gains its date as it ages.
    new Date().getHours(),
  ]);
}

/**
 * Draw a label near a point, unless the point is beside the canvas or there is no free space.
 *
 * @param {string} text
 * @param {Point} point
 * @param {{isWarning: boolean, avoidedPoints?: Point[]}} options
 */
function drawLabel(text, [x, y], { isWarning, avoidedPoints = [] }) {
  if (!(x > 0 && x < plot.canvasWidth)) return;
  const width = plot.measureText(text) + 2 * LABEL_PADDING;
  const leftX = clampValue(x - width / 2, 0, plot.canvasWidth - width);
  const colour = isWarning ? COLOURS.fault : COLOURS.muted;
  for (const offsetY of isWarning ? WARNING_LABEL_OFFSETS_Y : LABEL_OFFSETS_Y) {
    const centreY = y + offsetY;
    const box = { x: leftX, y: centreY - LABEL_HEIGHT / 2, width, height: LABEL_HEIGHT };
    const isNear = (point) => containsPoint(box, point, MIN_OTHER_ALARM_DISTANCE);
    if (avoidedPoints.some(isNear) || !plot.reserveBox(box)) continue;
    // The suffix is a hexadecimal alpha value, which makes the background translucent.
    plot.fillBox(box, `${COLOURS.panel}c0`);
    plot.drawText(text, [leftX + LABEL_PADDING, centreY], { colour });
    return;
  }
}

/** Draw the route over a highlight of the waterfall's channel range, and then the zone states. */
function drawRoute() {
  plot.context.lineCap = "round";
  const isWholeLineVisible = view.stopChannel - view.firstChannel >= site.channels;
  if (site.positions && !isWholeLineVisible) {
    const visibleRange = { first: view.firstChannel, stop: view.stopChannel };
    plot.drawLine(projection.projectChannelRange(visibleRange), VIEW_HIGHLIGHT_STYLE);
  }
  const routePoints = site.route.map((coordinates) => projection.projectCoordinates(coordinates));
  plot.drawLine(routePoints, { colour: COLOURS.accent, width: 3 });
  if (!site.positions) return;

  for (const range of site.zone_runs) {
    if (isZoneDisarmed(range.name)) drawRangeWarning(range, { width: 3, dashes: [1, 6] });
  }
  for (const range of listActivePermits().flatMap(findPermitRanges)) {
    drawRangeWarning(range, { width: 3, dashes: [1, 6] });
  }
  for (const range of liveState.status?.unwatched ?? []) {
    const text = `◆ Not watched since ${formatTimeWithOptionalDate(parseUtc(range.since))}`;
    drawRangeWarning(range, { width: 6 });
    drawLabel(text, projectRangeCentre(range), { isWarning: true });
  }
  drawZoneLabels();
}

/** Erase the route along a channel range, and redraw it in the fault colour with `lineStyle`. */
function drawRangeWarning(range, lineStyle) {
  const points = projection.projectChannelRange(range);
  plot.drawLine(points, { colour: COLOURS.background, width: 6 });
  plot.drawLine(points, { ...lineStyle, colour: COLOURS.fault });
}

/** @param {ChannelRange} range */
function projectRangeCentre({ first, stop }) {
  return projection.projectRoutePosition(getPositionM((first + stop - 1) / 2));
}

/** Name each zone that is in alarm, disarmed, or at least as long on the screen as its name. */
function drawZoneLabels() {
  const shouldMarkBoundaries = site.zone_runs.length < MAX_ZONE_BOUNDARY_COUNT * viewport.zoom;
  const alarmPoints = liveState.currentAlarms.map((alarm) => ({
    zone: alarm.zone,
    point: projection.projectAlarm(alarm),
  }));
  for (const range of sortZonesByPriority(site.zone_runs)) {
    const startM = getPositionM(range.first);
    if (shouldMarkBoundaries) {
      const startPoint = projection.projectRoutePosition(startM);
      plot.drawText("•", startPoint, { align: "center", colour: COLOURS.text });
    }
    const isDisarmed = isZoneDisarmed(range.name);
    const text = isDisarmed ? `⊘ ${range.name}` : range.name;
    const length = Math.abs(getPositionM(range.stop - 1) - startM) * projection.unitsPerMetre;
    if (!getZonePriority(range.name) && length < plot.measureText(text)) continue;
    const alarmPoint = alarmPoints.find(({ zone }) => zone === range.name)?.point;
    drawLabel(text, alarmPoint ?? projectRangeCentre(range), {
      isWarning: isDisarmed,
      avoidedPoints: alarmPoints.flatMap(({ zone, point }) => (zone === range.name ? [] : [point])),
    });
  }
}

/** Draw the named points of the route's file. Their labels use the space that is still free. */
function drawLandmarks() {
  for (const { name, longitude, latitude } of site.landmarks ?? []) {
    const point = projection.projectCoordinates([longitude, latitude]);
    plot.drawText("▪", point, { align: "center", colour: COLOURS.muted });
    drawLabel(name, point, { isWarning: false });
  }
}

function drawSensors() {
  for (const sensor of listLocatedSensors()) {
    const point = projection.projectCoordinates([sensor.longitude, sensor.latitude]);
    const unmonitoredRange = findUnmonitoredRange(sensor.channel);
    if (unmonitoredRange) {
      const sinceText = formatTimeWithOptionalDate(parseUtc(unmonitoredRange.since));
      plot.drawText("◆", point, { align: "center", colour: COLOURS.fault });
      drawLabel(`${sensor.name}: not watched since ${sinceText}`, point, { isWarning: true });
    } else {
      plot.drawText("●", point, { align: "center", colour: COLOURS.accent });
      drawLabel(sensor.name, point, { isWarning: false });
    }
  }
}

/** Draw a line from a cluster's marker to each of its alarms. */
function drawLeaderLines({ box, alarms }) {
  const markerPoint = [box.x + box.width / 2, box.y + box.height / 2];
  for (const alarm of alarms.toReversed()) {
    const { colour } = getSeverityStyle(alarm);
    plot.drawSegment(markerPoint, projection.projectAlarm(alarm), { colour, width: 1.5 });
  }
}

/**
 * Draw an alarm's location, and its track if it moves.
 *
 * @param {Alarm} alarm
 */
function drawAlarm(alarm) {
  const alarmPoint = projection.projectAlarm(alarm);
  const { colour } = getSeverityStyle(alarm);
  if (alarm.speed_m_s) {
    const trackPoints = alarm.track.map(([, channel]) => projection.projectChannel(channel));
    plot.drawLine(trackPoints, { colour, width: 5 });
  }
  plot.drawText("●", alarmPoint, { align: "center", colour });
}

/** Draw a scale bar of a round length, at least a tenth of the width, and the north arrow. */
function drawScaleBar() {
  const lengthM = roundStepUp(plot.width / 10 / projection.unitsPerMetre);
  const startX = 4;
  const endX = startX + lengthM * projection.unitsPerMetre;
  const y = plot.canvasHeight - 6;
  const points = [
    [startX, y - 4],
    [startX, y],
    [endX, y],
    [endX, y - 4],
  ];
  plot.drawLine(points, { colour: COLOURS.muted });
  plot.drawText(`${formatDistance(lengthM)}   ↑ N`, [endX + 8, y - 3]);
}

/**
 * Zoom the map. Zooming out fully also centres it.
 *
 * @param {number} factor The ratio of the new visible extent to the old. A value below 1 zooms in.
 * @param {{x: number, y: number}} [anchor] The position that must not move, in plot units. The
 *   default is the centre of the data area.
 */
function zoomMap(factor, anchor) {
  const centre = { x: plot.toCanvasX(0.5), y: plot.toCanvasY(0.5) };
  const { x, y } = anchor ?? centre;
  const zoom = clampValue(viewport.zoom / factor, 1, MAX_ZOOM);
  if (zoom === 1) {
    viewport = DEFAULT_VIEWPORT;
  } else {
    const inverseZoomChange = 1 / viewport.zoom - 1 / zoom;
    viewport = {
      x: viewport.x + (x - centre.x) * inverseZoomChange,
      y: viewport.y + (y - centre.y) * inverseZoomChange,
      zoom,
    };
  }
  drawMap();
}

function panMap(pointer, previous) {
  viewport = {
    x: viewport.x - (pointer.x - previous.x) / viewport.zoom,
    y: viewport.y - (pointer.y - previous.y) / viewport.zoom,
    zoom: viewport.zoom,
  };
  drawMap();
}

/** Move the map by fractions of its size, in the directions of the canvas's axes. */
function shiftMap(fractionX, fractionY) {
  panMap({ x: 0, y: 0 }, { x: fractionX * plot.width, y: fractionY * plot.height });
}

addViewListener(drawMap);
addKeyActions(canvas, {
  "+": () => zoomMap(0.5),
  "-": () => zoomMap(2),
  0: () => zoomMap(Infinity),
  ArrowLeft: () => shiftMap(-0.25, 0),
  ArrowRight: () => shiftMap(0.25, 0),
  ArrowUp: () => shiftMap(0, -0.25),
  ArrowDown: () => shiftMap(0, 0.25),
});
addGestureListeners(canvas, { onZoom: zoomMap, onDrag: panMap });
for (const button of getElement("map-buttons").children) {
  button.onclick = () => zoomMap(Number(button.dataset.zoom));
}
