// The evidence in the alarm dialog: the clip's waterfall, spectrogram, waveform, scores and audio.
//
// The operator uses it to decide on a verdict. All plots share one time axis, in seconds from the
// start of the clip.
/** @import { Alarm, EncodedImage } from "./api-types.js" */
import { getJson } from "./api.js";
import { formatChannel, hasDistanceMap } from "./channel-map.js";
import { COLOURS } from "./colours.js";
import { getElement, setSelectOptions } from "./dom.js";
import { capitaliseText, formatNumber } from "./format.js";
import { decodeImage } from "./images.js";
import { computeTicks } from "./numeric.js";
import { Plot } from "./plot.js";

/**
 * The response of `GET alarms/ID/evidence`.
 *
 * @typedef {object} Evidence
 * @property {number} duration_s
 * @property {number} rate_hz
 * @property {number[]} alarm_s The alarm's start and end.
 * @property {number[]} channels The clip's first channel and its exclusive stop channel.
 * @property {EncodedImage} waterfall Shape (channel, time), with the last channel in the top row.
 * @property {EncodedImage} spectrogram Shape (frequency, time), with 0 Hz in the bottom row.
 * @property {number[][]} trace The waveform's envelope, as `Plot.drawEnvelope` takes it.
 * @property {number} channel The channel of the trace, the spectrogram and the sound.
 * @property {string} revision Changes when the clip is extended, or when another is added.
 * @property {number} clip The number of this clip.
 * @property {number[]} clips The numbers of the alarm's stored clips.
 * @property {number} sound_speed The factor by which the audio is sped up.
 * @property {?ClipScores} scores Null if the alarm's model is no longer loaded.
 */

/**
 * @typedef {object} ClipScores
 * @property {number[]} times_s The end of each window, with shape (window).
 * @property {Record<string, number[]>} labels Each label's scores, with shape (window).
 * @property {Record<string, number>} thresholds Each label's threshold.
 */

const REQUEST_TIMEOUT_MS = 30000;
// Each label's score curve has its own dash pattern.
const DASH_PATTERNS = [[], [8, 4], [2, 3], [10, 3, 2, 3], [5, 8]];
// These lengths are in plot units.
const LEGEND_ROW_HEIGHT = 17;
const DISTANCE_MARGIN = 76;
const SENSOR_NAME_MARGIN = 120;

/** @type {?Alarm} */
let displayedAlarm = null;
// The number of the clip that the operator has selected. 0 selects the latest.
let selectedClip = 0;
// The revision of the evidence that is drawn, or an empty string.
let drawnRevision = "";

/**
 * Start loading an alarm's evidence. The plots stay invisible until it has arrived.
 *
 * @param {Alarm} alarm
 */
export function showEvidence(alarm) {
  displayedAlarm = alarm;
  selectedClip = 0;
  drawnRevision = "";
  getElement("evidence").style.visibility = "hidden";
  refreshEvidence();
}

/** Stop the refreshes and pause the audio, unless the alarm dialog has already been reopened. */
export function clearEvidence() {
  if (getElement("detail").open) return;
  displayedAlarm = null;
  getElement("sound").pause();
}

/**
 * Fetch and draw the evidence if it has changed. The daemon extends a clip after it has written it.
 *
 * @returns {Promise<void>}
 */
export async function refreshEvidence() {
  const alarm = displayedAlarm;
  if (!alarm) return;
  const query = { clip: selectedClip, after: drawnRevision };
  const result = await getJson(`alarms/${alarm.id}/evidence`, query, REQUEST_TIMEOUT_MS).catch(
    (error) => error,
  );
  const hasFailed = result instanceof Error;
  const isOutdated = alarm !== displayedAlarm || query.clip !== selectedClip;
  if (isOutdated || result === null || (hasFailed && drawnRevision)) return;
  getElement("no-clip").hidden = !hasFailed;
  getElement("no-clip").textContent = hasFailed ? capitaliseText(result.message) : "";
  getElement("evidence").hidden = hasFailed;
  getElement("evidence").style.visibility = "";
  if (!hasFailed) drawEvidence(result);
}

/** @param {Evidence} evidence */
function drawEvidence(evidence) {
  drawnRevision = evidence.revision;
  const soundQuery = new URLSearchParams({ clip: evidence.clip, after: evidence.revision });
  const soundUrl = `api/alarms/${displayedAlarm.id}/sound.wav?${soundQuery}`;
  if (getElement("sound").getAttribute("src") !== soundUrl) getElement("sound").src = soundUrl;
  const clipSelect = getElement("clip-number");
  const clipOptions = evidence.clips.map((number) => ({ value: number, text: `Clip ${number}` }));
  setSelectOptions(clipSelect, clipOptions);
  clipSelect.value = evidence.clip;
  clipSelect.hidden = clipOptions.length < 2;
  const speedFactor = evidence.sound_speed;
  const speedText = speedFactor > 1 ? `, sped up ${speedFactor} times` : "";
  const channelText = formatChannel(evidence.channel);
  getElement("sound-caption").textContent = `Sound at ${channelText}${speedText}`;
  getElement("spectrogram-caption").textContent = `Spectrogram at ${channelText}`;
  drawClipPlot("clip-waterfall", evidence, evidence.channels, drawClipWaterfall);
  drawClipPlot("clip-spectrogram", evidence, [0, evidence.rate_hz / 2], drawClipSpectrogram);
  drawClipPlot("clip-trace", evidence, [-1, 1], drawClipWaveform);
  drawClipPlot("clip-scores", evidence, [0, 1], drawClipScores);
}

/** Draw one plot with `drawContent`, and add the time axis and a line at the alarm's start. */
function drawClipPlot(canvasId, evidence, yRange, drawContent) {
  const plot = new Plot(getElement(canvasId), {
    xRange: [0, evidence.duration_s],
    yRange,
    margins: { left: hasDistanceMap() ? DISTANCE_MARGIN : SENSOR_NAME_MARGIN },
  });
  drawContent(plot, evidence);
  plot.drawXAxis((timeS) => `${formatNumber(timeS, 1)} s`);
  const [alarmStartS] = evidence.alarm_s;
  plot.drawVerticalLine(alarmStartS, { colour: COLOURS.alarm, width: 1.5, dashes: [5, 4] });
}

/** @type {(plot: Plot, evidence: Evidence) => void} */
function drawClipWaterfall(plot, evidence) {
  plot.drawImage(decodeImage(evidence.waterfall));
  const [firstChannel, stopChannel] = evidence.channels;
  const tickChannels = computeTicks([firstChannel, stopChannel - 1], 7, 1);
  // Channel N covers the axis from N to N + 1, and its tick is at the centre.
  const tickValues = tickChannels.map((channel) => channel + 0.5);
  plot.drawYAxis((value) => formatChannel(value - 0.5), tickValues);
}

/** @type {(plot: Plot, evidence: Evidence) => void} */
function drawClipSpectrogram(plot, evidence) {
  plot.drawImage(decodeImage(evidence.spectrogram));
  plot.drawYAxis((frequencyHz) => `${formatNumber(frequencyHz)} Hz`);
}

/** @type {(plot: Plot, evidence: Evidence) => void} */
function drawClipWaveform(plot, evidence) {
  plot.drawEnvelope(evidence.trace, { centreY: plot.toCanvasY(0), halfHeight: plot.height / 2 });
}

/** @type {(plot: Plot, evidence: Evidence) => void} */
function drawClipScores(plot, { scores }) {
  plot.drawYAxis((score) => formatNumber(score, 1), [0, 0.5, 1]);
  if (!scores) {
    plot.drawText("Its model is no longer loaded", [plot.left + 12, plot.toCanvasY(0.5)]);
    return;
  }
  const thresholdY = plot.toCanvasY(scores.thresholds[displayedAlarm.label] ?? 1);
  const thresholdPoints = plot.xRange.map((timeS) => [plot.toCanvasX(timeS), thresholdY]);
  if (displayedAlarm.label in scores.thresholds) {
    plot.drawLine(thresholdPoints, { colour: COLOURS.border, width: 1.5 });
    plot.drawText("threshold", [plot.left + plot.width, thresholdY + 12], { align: "right" });
  }

  for (const [labelIndex, label] of Object.keys(scores.labels).entries()) {
    const lineStyle = {
      colour: label === displayedAlarm.label ? COLOURS.alarm : COLOURS.accent,
      width: 2,
      dashes: DASH_PATTERNS[labelIndex % DASH_PATTERNS.length],
    };
    const curvePoints = scores.labels[label].map((score, windowIndex) => [
      plot.toCanvasX(scores.times_s[windowIndex]),
      plot.toCanvasY(score),
    ]);
    plot.drawLine(curvePoints, lineStyle);

    const legendY = plot.toCanvasY(0.75) + LEGEND_ROW_HEIGHT * labelIndex;
    plot.drawSegment([plot.left + 6, legendY], [plot.left + 34, legendY], lineStyle);
    plot.drawText(label, [plot.left + 40, legendY], { colour: COLOURS.text });
  }
}

getElement("clip-number").onchange = (event) => {
  selectedClip = Number(event.target.value);
  drawnRevision = "";
  refreshEvidence();
};
