// Labelling mode, in which the operator drags a box on the waterfall to label a span for training.
//
// Spans provide training examples for events that raised no alarm, and for harmless background. In
// this mode, a click on a stored span offers to remove it.
/** @import { LabelledSpan } from "./api-types.js" */
/** @import { Pointer } from "./gestures.js" */
/** @import { Plot } from "./plot.js" */
import { postJson } from "./api.js";
import { formatChannelRange } from "./channel-map.js";
import { createExclusiveHandler } from "./clicks.js";
import { COLOURS } from "./colours.js";
import { createElement, getElement, setSelectOptions } from "./dom.js";
import { capitaliseText } from "./format.js";
import { closeListDialog, openListDialog } from "./layout.js";
import { clampValue } from "./numeric.js";
import { containsPoint } from "./plot.js";
import { site } from "./state.js";
import { WITH_DATE, formatTime } from "./time.js";
import { getSampleTimeS, showRegion, updateView, view } from "./view.js";
import { waterfallData } from "./waterfall-data.js";

// A drag that covers less time than this is treated as a click.
const MIN_SPAN_DURATION_S = 1;
const BACKGROUND_LABEL = "background";

const dialog = getElement("span-label");
const form = dialog.querySelector("form");
const statusElement = form.lastElementChild;

let isEnabled = false;
/** @type {?LabelledSpan} The span that is being dragged, or that the dialog displays. */
let activeSpan = null;

/**
 * Test whether a drag on the waterfall selects a span instead of panning the view.
 *
 * @returns {boolean}
 */
export function isLabellingEnabled() {
  return isEnabled;
}

/**
 * Set the active span to the box between two corners, and redraw the waterfall.
 *
 * @param {Plot} plot The waterfall's plot.
 * @param {Pointer} startPointer The position at which the drag started, in plot units.
 * @param {Pointer} pointer The current position, in plot units.
 */
export function updateSpanSelection(plot, startPointer, pointer) {
  const corners = [startPointer, pointer];
  const [sinceS, untilS] = plot.yRange;
  const channels = corners.map(({ x }) =>
    clampValue(Math.floor(plot.toDataX(x)), 0, site.channels - 1),
  );
  const timesS = corners.map(({ y }) => clampValue(plot.toDataY(y), sinceS, untilS));
  activeSpan = {
    first_channel: Math.min(...channels),
    last_channel: Math.max(...channels),
    since_s: Math.min(...timesS),
    until_s: Math.max(...timesS),
  };
  updateView({});
}

/**
 * Open the dialog to save the dragged span or, after a click, to remove the stored span under it.
 *
 * @param {Plot} plot The waterfall's plot.
 * @param {Pointer} pointer The position at which the pointer was released, in plot units.
 */
export function finishSpanSelection(plot, pointer) {
  const isDrag = activeSpan && activeSpan.until_s - activeSpan.since_s >= MIN_SPAN_DURATION_S;
  if (!isDrag) {
    const isUnderPointer = (span) => containsPoint(getSpanBox(plot, span), [pointer.x, pointer.y]);
    activeSpan = waterfallData.spans.find(isUnderPointer) ?? null;
  }
  if (activeSpan) openSpanDialog(activeSpan);
}

/**
 * Outline the stored spans and the active span, and tag each stored span with its label.
 *
 * @param {Plot} plot The waterfall's plot.
 */
export function drawSpans(plot) {
  const [sinceS, untilS] = plot.yRange;
  const spans = activeSpan ? [...waterfallData.spans, activeSpan] : waterfallData.spans;
  for (const span of spans) {
    const box = getSpanBox(plot, span);
    plot.strokeBox(box, { colour: COLOURS.ok, width: 2, dashes: [2, 3] });
    const isTopEdgeVisible =
      span.last_channel >= view.firstChannel &&
      span.first_channel < view.stopChannel &&
      span.until_s > sinceS &&
      span.until_s < untilS;
    if (span.label && isTopEdgeVisible) {
      plot.drawTag(`labelled ${getDisplayLabel(span.label)}`, [box.x, box.y - 10], COLOURS.ok);
    }
  }
}

/**
 * @param {Plot} plot
 * @param {LabelledSpan} span
 */
function getSpanBox(plot, span) {
  return plot.getBox([span.first_channel, span.last_channel + 1], [span.since_s, span.until_s]);
}

function getDisplayLabel(label) {
  return label === BACKGROUND_LABEL ? "harmless" : label;
}

/** @param {LabelledSpan} span */
function formatSpanExtent(span) {
  const channelText = formatChannelRange(span.first_channel, span.last_channel + 1);
  return `${channelText}, ${formatTime(span.since_s, WITH_DATE)} to ${formatTime(span.until_s)}`;
}

/** @param {LabelledSpan} span */
function createSpanItem(span) {
  const showSpan = () => {
    closeListDialog();
    showRegion([span.first_channel, span.last_channel + 1], [span.since_s, span.until_s]);
  };
  const offerRemoval = () => {
    closeListDialog();
    activeSpan = span;
    openSpanDialog(span);
  };
  const details = [formatSpanExtent(span), span.operator].filter(Boolean).join(" · ");
  const summary = createElement(
    "div",
    { className: "flex-grow" },
    createElement("b", {}, `${capitaliseText(getDisplayLabel(span.label))} `),
    createElement("span", { className: "muted" }, details),
  );
  return createElement(
    "li",
    { className: "bar" },
    summary,
    createElement("button", { onclick: showSpan }, "Show"),
    createElement("button", { onclick: offerRemoval, className: "needs-guard" }, "Remove…"),
  );
}

/** @param {LabelledSpan} span */
function openSpanDialog(span) {
  const isStored = "id" in span;
  getElement("span-title").textContent = formatSpanExtent(span);

  const labelSelect = form.elements.label;
  const labelOptions = [...site.labels, BACKGROUND_LABEL].map((label) => ({
    value: label,
    text: capitaliseText(getDisplayLabel(label)),
  }));
  setSelectOptions(labelSelect, labelOptions);
  labelSelect.value = span.label ?? BACKGROUND_LABEL;
  labelSelect.disabled = isStored;

  form.elements.save.disabled = false;
  form.elements.save.textContent = isStored ? "Remove this label" : "Save";
  statusElement.textContent = "";
  dialog.showModal();
}

/** Switch labelling mode on or off. Switching it on pauses the waterfall. */
function setLabellingEnabled(shouldEnable) {
  isEnabled = shouldEnable;
  getElement("label-span").ariaPressed = shouldEnable;
  getElement("waterfall").classList.toggle("labelling", shouldEnable);
  if (shouldEnable) updateView({ untilS: view.untilS ?? getSampleTimeS() });
}

/** Remove the active span if it is stored, and otherwise store it with the selected label. */
function sendSpanRequest() {
  if ("id" in activeSpan) return postJson(`spans/${activeSpan.id}/remove`);
  return postJson("spans", { ...activeSpan, label: form.elements.label.value });
}

async function submitSpan() {
  try {
    const response = await sendSpanRequest();
    // The response to a removal has no `has_samples` field.
    if (response.has_samples !== false) {
      dialog.close();
      return;
    }
    form.elements.save.disabled = true;
    statusElement.textContent =
      "Saved, but the board no longer holds its samples. " +
      "It can be trained on only if that time was recorded.";
  } catch (error) {
    statusElement.textContent = `Not saved: ${error.message}`;
  }
}

getElement("label-span").onclick = () => setLabellingEnabled(!isEnabled);
getElement("list-labels").onclick = () => {
  openListDialog("Labelled spans", () => waterfallData.spans.toReversed(), createSpanItem);
};
dialog.onclose = () => {
  activeSpan = null;
  setLabellingEnabled(false);
};
form.onsubmit = createExclusiveHandler(submitSpan);
