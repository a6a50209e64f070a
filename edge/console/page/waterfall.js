// The waterfall panel: position on the x axis and time on the y axis, with the newest time on top.
//
// This module owns the canvas. It combines the data, layers, axes and controls of the other
// `waterfall-*` modules, and handles the pointer gestures, which need the current plot's scale.
/** @import { AlarmTag } from "./waterfall-layers.js" */
import { openAlarmDetail } from "./alarm-detail.js";
import { getSeverityStyle } from "./alarm-record.js";
import { getElement } from "./dom.js";
import { addGestureListeners } from "./gestures.js";
import { finishSpanSelection, isLabellingEnabled, updateSpanSelection } from "./labelling.js";
import { renderMarkers } from "./markers.js";
import { clampValue } from "./numeric.js";
import { Plot, containsPoint } from "./plot.js";
import { site } from "./state.js";
import {
  addViewListener,
  getSampleTimeS,
  panChannels,
  panTime,
  view,
  zoomChannels,
} from "./view.js";
import {
  ZONE_BAR_HEIGHT,
  drawColourScale,
  drawPositionAxis,
  drawTimeAxis,
  drawZoneBar,
} from "./waterfall-axes.js";
import { renderControls } from "./waterfall-controls.js";
import {
  isViewWithinLiveBuffer,
  refreshHistoryImages,
  refreshLiveImage,
  waterfallData,
} from "./waterfall-data.js";
import { MAX_ROW_DELAY_S, drawLayers } from "./waterfall-layers.js";

// These lengths are in plot units.
const MARKER_BAR_HEIGHT = 34;
const TAG_CLICK_MARGIN = 4;
const MIN_VERTICAL_DRAG = 8;

const MIN_WIDTH_FOR_COLOUR_SCALE_PX = 500;

const canvas = getElement("waterfall");
/** @type {?Plot} The latest drawing, or null before the first. */
let plot = null;
/** @type {AlarmTag[]} */
let alarmTags = [];

/**
 * Fetch the newest rows and redraw the waterfall, if it is visible.
 *
 * @returns {Promise<void>}
 */
export async function refreshWaterfall() {
  // A failure is only logged, because the next status poll reports a lost connection.
  if (isWaterfallVisible() && plot) await refreshLiveImage(plot).catch(console.warn);
  drawWaterfall();
}

/**
 * Fetch the stored history, unless the waterfall is hidden or the live image fills the view.
 *
 * @returns {Promise<void>}
 */
export async function refreshWaterfallHistory() {
  if (!isWaterfallVisible() || !plot) return;
  if (isViewWithinLiveBuffer() && waterfallData.live?.isFull) return;
  await refreshHistoryImages(plot);
}

function isWaterfallVisible() {
  return site.channels > 0 && canvas.clientWidth > 0 && !document.hidden;
}

function drawWaterfall() {
  if (!isWaterfallVisible()) return;
  // A live view ends at the newest row, and continues to scroll if the rows stop arriving.
  const newestRowS = waterfallData.live?.until_s ?? 0;
  const untilS = view.untilS ?? Math.max(newestRowS, getSampleTimeS() - MAX_ROW_DELAY_S);
  const hasColourScale = canvas.clientWidth >= MIN_WIDTH_FOR_COLOUR_SCALE_PX;
  plot = new Plot(canvas, {
    xRange: [view.firstChannel, view.stopChannel],
    yRange: [untilS - view.durationS, untilS],
    margins: {
      left: 68,
      right: hasColourScale ? 56 : 4,
      top: MARKER_BAR_HEIGHT + ZONE_BAR_HEIGHT,
      bottom: 24,
    },
  });
  alarmTags = drawLayers(plot);
  drawZoneBar(plot);
  drawTimeAxis(plot);
  drawPositionAxis(plot);
  const valueRange = getColourScaleRange();
  if (valueRange && hasColourScale) drawColourScale(plot, view.layer, valueRange);
  drawMarkers();
  renderControls(untilS);
}

function getColourScaleRange() {
  const { live, history } = waterfallData;
  if (view.layer === "scores") return history?.range_logits;
  return (live ?? history)?.range_db;
}

function getAlarmX(alarm) {
  return plot.toCanvasX(alarm.channel + 0.5);
}

/** Display the markers above the zone bar, with a leader line to each alarm that is in view. */
function drawMarkers() {
  const clusters = renderMarkers(getElement("line-markers"), plot, {
    getAnchor: (alarm) => [getAlarmX(alarm), 0],
    visibleBox: { x: plot.left, y: -1, width: plot.width, height: 2 },
    offsets: [[0, 0]],
  });
  const zoneBarY = plot.top - ZONE_BAR_HEIGHT;
  for (const { box, alarms } of clusters.filter((cluster) => !cluster.arrow)) {
    for (const alarm of alarms.toReversed()) {
      const alarmX = getAlarmX(alarm);
      const start = [clampValue(alarmX, box.x + 4, box.x + box.width - 4), box.height - 4];
      const { colour } = getSeverityStyle(alarm);
      plot.drawSegment(start, [alarmX, zoneBarY], { colour, width: 2 });
    }
  }
}

function handleZoom(factor, anchor) {
  if (plot) zoomChannels(factor, plot.toDataX(anchor.x));
}

function handleDrag(pointer, previous, start) {
  if (!plot) return;
  if (isLabellingEnabled()) {
    updateSpanSelection(plot, start, pointer);
    return;
  }
  // A drag pans only along its dominant axis, so that moving along the line does not pause it.
  const distanceX = Math.abs(pointer.x - start.x);
  const distanceY = Math.abs(pointer.y - start.y);
  if (distanceX > distanceY) {
    panChannels(plot.toDataX(previous.x) - plot.toDataX(pointer.x));
  } else if (distanceY > MIN_VERTICAL_DRAG) {
    panTime(plot.toDataY(previous.y) - plot.toDataY(pointer.y));
  }
}

function handleRelease(pointer, start) {
  if (plot && isLabellingEnabled()) {
    finishSpanSelection(plot, pointer);
    return;
  }
  const isClick = Math.hypot(pointer.x - start.x, pointer.y - start.y) < MIN_VERTICAL_DRAG;
  const tag = alarmTags.find(({ box }) => containsPoint(box, [start.x, start.y], TAG_CLICK_MARGIN));
  if (isClick && tag) openAlarmDetail(tag.alarm);
}

addViewListener(drawWaterfall);
addGestureListeners(canvas, { onZoom: handleZoom, onDrag: handleDrag, onRelease: handleRelease });
