// The waterfall's toolbar and keyboard shortcuts.
//
// A toolbar button names its key in `data-key`, so that both run the same action. The controls only
// change the view state, and waterfall.js redraws in response.
import { formatChannelRange } from "./channel-map.js";
import { getElement } from "./dom.js";
import { addKeyActions } from "./gestures.js";
import { site } from "./state.js";
import { WITH_DATE, formatInputValue, formatTime, parseInputValue } from "./time.js";
import {
  addViewListener,
  getSampleTimeS,
  panChannels,
  panTime,
  updateView,
  view,
  zoomChannels,
} from "./view.js";

const viewHeading = getElement("view");
const pauseButton = getElement("pause");
const durationSelect = getElement("view-duration");
const timeInput = getElement("view-time");

// The keys are values of `KeyboardEvent.key`.
const KEY_ACTIONS = {
  "+": () => zoomAroundSelection(0.5),
  "-": () => zoomAroundSelection(2),
  0: () => updateView({ firstChannel: 0, stopChannel: site.channels }),
  ArrowLeft: () => panChannels((view.firstChannel - view.stopChannel) / 4),
  ArrowRight: () => panChannels((view.stopChannel - view.firstChannel) / 4),
  ArrowDown: () => panTime(-view.durationS / 2),
  ArrowUp: () => panTime(view.durationS / 2),
  " ": togglePause,
};

/**
 * Update the heading, the pause button and the time input to match the view.
 *
 * @param {number} untilS The Unix time at the top of the waterfall, in seconds.
 */
export function renderControls(untilS) {
  const isPaused = view.untilS !== null;
  let heading = formatChannelRange(Math.round(view.firstChannel), Math.round(view.stopChannel));
  const centreS = untilS - view.durationS / 2;
  if (isPaused) heading += ` · PAUSED at ${formatTime(centreS, WITH_DATE)}`;
  viewHeading.textContent = heading;
  viewHeading.className = isPaused ? "warning" : "";
  pauseButton.textContent = isPaused ? "Go live" : "Pause";
  pauseButton.className = isPaused ? "primary" : "";
  // The time input is not overwritten while the operator is editing it.
  if (document.activeElement !== timeInput) timeInput.value = formatInputValue(centreS);
}

/** Zoom around the selected alarm to keep it in view, or around the centre if none is visible. */
function zoomAroundSelection(factor) {
  let anchorChannel = (view.firstChannel + view.stopChannel) / 2;
  if (view.selectedAlarm) {
    const alarmChannel = view.selectedAlarm.channel + 0.5;
    const isVisible = alarmChannel > view.firstChannel && alarmChannel < view.stopChannel;
    if (isVisible) anchorChannel = alarmChannel;
  }
  zoomChannels(factor, anchorChannel);
}

function togglePause() {
  updateView({ untilS: view.untilS === null ? getSampleTimeS() : null });
}

/** Change the length of the visible time interval. A paused view keeps its centre time. */
function applySelectedDuration() {
  const durationS = Number(durationSelect.value);
  const untilS = view.untilS && view.untilS + (durationS - view.durationS) / 2;
  updateView({ durationS, untilS });
}

/** Centre the view on the time in the time input. */
function applyEnteredTime() {
  if (!timeInput.value) return;
  const centreS = parseInputValue(timeInput.value);
  // A time near or before the Unix epoch is ignored. It occurs while a year is partly typed.
  if (centreS > view.durationS) updateView({ untilS: centreS + view.durationS / 2 });
}

for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = KEY_ACTIONS[button.dataset.key];
}
addKeyActions(getElement("waterfall"), KEY_ACTIONS);
getElement("layer").onchange = (event) => updateView({ layer: event.target.value });
durationSelect.onchange = applySelectedDuration;
timeInput.onchange = applyEnteredTime;
addViewListener(() => {
  durationSelect.value = view.durationS;
  getElement("layer").value = view.layer;
});
