// The panel for point sensors: one page of waveforms, and the selected sensor's spectrogram.
//
// The waveforms share one amplitude scale, so that the operator can compare the sensors. The
// selection can follow new alarms. A fibre site does not have this panel.
/** @import { EncodedImage } from "./api-types.js" */
import { getSeverityStyle, isOngoing } from "./alarm-record.js";
import { getJson } from "./api.js";
import { getSensorName } from "./channel-map.js";
import { COLOURS } from "./colours.js";
import { createElement, getElement, renderIfChanged, setSelectOptions } from "./dom.js";
import { formatNumber } from "./format.js";
import { decodeImage } from "./images.js";
import { setPanelAvailable } from "./layout.js";
import { clampValue } from "./numeric.js";
import { Plot, getPixelsPerUnit } from "./plot.js";
import { findUnmonitoredRange, liveState, site } from "./state.js";
import { formatTimeWithOptionalDate, parseUtc } from "./time.js";
import { addViewListener, getSampleTimeS, view } from "./view.js";

/**
 * The response of `GET signal`.
 *
 * @typedef {object} Signal
 * @property {number} duration_s
 * @property {number} until_s The Unix time of the newest sample.
 * @property {number} rate_hz
 * @property {number[][][]} traces Each sensor's envelope, with shape (sensor, 2, point).
 * @property {EncodedImage} spectrogram Shape (frequency, time), with 0 Hz in the bottom row.
 */

// The two heights are in plot units.
const MIN_ROW_HEIGHT = 17;
const TIME_AXIS_HEIGHT = 24;
const MAX_ROW_COUNT = 32;
const SIGNAL_DURATION_S = 10;
const MAX_SAMPLE_AGE_S = 2;

const sensorSelect = getElement("sensor");
const tracesCanvas = getElement("traces");

// Each alarm changes the selected sensor only once, so that the operator can then select another.
let followedAlarm = { id: -1, channel: -1 };
let lastSelectedAlarmId = null;

/** Show the panel if the site has point sensors, and rebuild the list of sensors. */
export function resetSensorPanel() {
  setPanelAvailable("sensors", !site.is_line);
  followedAlarm = { id: -1, channel: -1 };
  if (site.is_line) return;
  const options = Array.from({ length: site.channels }, (_, channel) => ({
    value: channel,
    text: getSensorName(channel),
  }));
  setSelectOptions(sensorSelect, options);
}

/**
 * Fetch and draw the page of sensors that includes the selected one, if the panel is visible.
 *
 * @returns {Promise<void>}
 */
export async function refreshSensorPanel() {
  if (!tracesCanvas.clientWidth || document.hidden) return;
  if (!site.has_feed) {
    drawEmptyPlots("◆ No feed", true);
    return;
  }
  followNewestAlarm();
  const selectedChannel = getSelectedChannel();
  const rowCount = getRowCount();
  const pageStartChannel = selectedChannel - (selectedChannel % rowCount);
  const firstChannel = clampValue(pageStartChannel, 0, site.channels - rowCount);
  const query = {
    first: firstChannel,
    count: rowCount,
    channel: selectedChannel,
    seconds: SIGNAL_DURATION_S,
  };
  // A failure is only logged, because the next status poll reports a lost connection.
  const signal = await getJson("signal", query).catch(console.warn);
  if (!signal) {
    drawEmptyPlots("No samples to show", false);
    return;
  }
  const channels = signal.traces.map((_, rowIndex) => firstChannel + rowIndex);
  renderSensorNames(channels, selectedChannel);
  drawTraces(signal, channels);
  drawSpectrogram(signal, selectedChannel);
}

/** Replace the traces and the spectrogram with `text`, so that old ones do not appear live. */
function drawEmptyPlots(text, isUnmonitored) {
  for (const canvas of [tracesCanvas, getElement("spectrogram")]) {
    const plot = new Plot(canvas, { xRange: [0, 1], yRange: [0, 1], margins: { left: 2 } });
    if (isUnmonitored) plot.hatchBox(plot.getDataAreaBox());
    plot.drawTag(text, [plot.left, plot.top + 10], isUnmonitored ? COLOURS.fault : COLOURS.muted);
  }
}

/** Get the number of waveforms that fit in the canvas. */
function getRowCount() {
  const availableHeight = tracesCanvas.clientHeight / getPixelsPerUnit() - TIME_AXIS_HEIGHT;
  return clampValue(Math.floor(availableHeight / MIN_ROW_HEIGHT), 1, MAX_ROW_COUNT);
}

function getSelectedChannel() {
  return Number(sensorSelect.value);
}

function selectChannel(channel) {
  sensorSelect.value = clampValue(channel, 0, site.channels - 1);
}

/** Select the sensor of the newest current alarm, when that alarm starts or changes its sensor. */
function followNewestAlarm() {
  const [alarm] = liveState.currentAlarms;
  if (!alarm || alarm.id < followedAlarm.id) return;
  const hasChanged = alarm.id !== followedAlarm.id || alarm.channel !== followedAlarm.channel;
  if (hasChanged && getElement("follow-alarms").checked) selectChannel(alarm.channel);
  followedAlarm = alarm;
}

function followSelectedAlarm() {
  const alarm = view.selectedAlarm;
  if (alarm && alarm.id !== lastSelectedAlarmId && !site.is_line) selectChannel(alarm.channel);
  lastSelectedAlarmId = alarm?.id;
}

function renderSensorNames(channels, selectedChannel) {
  const sensors = channels.map((channel) => ({
    channel,
    name: getSensorName(channel),
    isSelected: channel === selectedChannel,
  }));
  renderIfChanged(getElement("sensor-names"), sensors, ({ channel, name, isSelected }) => {
    const button = createElement("button", { title: name, ariaPressed: isSelected }, name);
    button.onclick = () => selectChannel(channel);
    return createElement("li", {}, button);
  });
}

/**
 * Draw the time axis. If the samples are stale, hatch the plot so that they do not appear live.
 *
 * @param {Plot} plot
 * @param {Signal} signal
 */
function drawTimeAxis(plot, signal) {
  const isStale = getSampleTimeS() - signal.until_s > MAX_SAMPLE_AGE_S;
  const zeroText = isStale ? "" : "now";
  plot.drawXAxis((offsetS) => (offsetS ? `−${formatNumber(-offsetS, 1)} s` : zeroText));
  if (!isStale) return;
  plot.hatchBox(plot.getDataAreaBox());
  const text = `◆ No samples since ${formatTimeWithOptionalDate(signal.until_s)}`;
  plot.drawTag(text, [plot.left, plot.top + 10], COLOURS.fault);
}

/**
 * @param {Signal} signal
 * @param {number[]} channels The channel of each row, from top to bottom.
 */
function drawTraces(signal, channels) {
  const plot = new Plot(tracesCanvas, {
    xRange: [-signal.duration_s, 0],
    yRange: [channels.length, 0],
    margins: { left: 2, right: 2, top: 0 },
  });
  const halfHeight = (0.48 * plot.height) / channels.length;
  for (const [rowIndex, channel] of channels.entries()) {
    const centreY = plot.toCanvasY(rowIndex + 0.5);
    const unmonitoredRange = findUnmonitoredRange(channel);
    if (unmonitoredRange) {
      const sinceText = formatTimeWithOptionalDate(parseUtc(unmonitoredRange.since));
      const text = `◆ Not watched since ${sinceText}`;
      plot.hatchBox(plot.getBox(plot.xRange, [rowIndex + 1, rowIndex]));
      plot.drawText(text, [plot.left + 4, centreY], { colour: COLOURS.fault });
      continue;
    }
    const alarm = findOngoingAlarm(channel);
    const { colour, symbol } = alarm ? getSeverityStyle(alarm) : { colour: COLOURS.accent };
    plot.drawEnvelope(signal.traces[rowIndex], { centreY, halfHeight, colour });
    if (alarm) plot.drawTag(`${symbol} ${alarm.label} #${alarm.id}`, [plot.left, centreY], colour);
  }
  drawTimeAxis(plot, signal);
}

function findOngoingAlarm(channel) {
  return liveState.currentAlarms.find((alarm) => alarm.channel === channel && isOngoing(alarm));
}

/**
 * @param {Signal} signal
 * @param {number} channel
 */
function drawSpectrogram(signal, channel) {
  const plot = new Plot(getElement("spectrogram"), {
    xRange: [-signal.duration_s, 0],
    yRange: [0, signal.rate_hz / 2],
    margins: { left: 66, right: 2, top: 20 },
  });
  plot.drawText(getSensorName(channel), [plot.left, 9], { colour: COLOURS.text });
  if (findUnmonitoredRange(channel)) plot.hatchBox(plot.getDataAreaBox());
  else plot.drawImage(decodeImage(signal.spectrogram));
  plot.drawYAxis((frequencyHz) => `${formatNumber(frequencyHz)} Hz`);
  drawTimeAxis(plot, signal);
}

getElement("previous-sensors").onclick = () => selectChannel(getSelectedChannel() - getRowCount());
getElement("next-sensors").onclick = () => selectChannel(getSelectedChannel() + getRowCount());
addViewListener(followSelectedAlarm);
