// The zone list, and the dialog that suppresses a zone until a given time.
//
// Disarmed zones are listed first, so that the operator sees where no alarm can be raised.
/** @import { ZoneRange } from "./api-types.js" */
import { postJson } from "./api.js";
import { reportActionError } from "./banners.js";
import { formatChannelRange } from "./channel-map.js";
import { createExclusiveHandler } from "./clicks.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { isNarrowScreen, selectTab } from "./layout.js";
import { findUnmonitoredRange, isZoneDisarmed, liveState, site } from "./state.js";
import {
  WITHOUT_SECONDS,
  WITH_DATE,
  formatInputValue,
  formatTime,
  formatTimeWithOptionalDate,
  formatUtc,
  parseInputValue,
  parseUtc,
} from "./time.js";
import { updateView } from "./view.js";

const MIN_SUPPRESSION_MINUTES = 1;
const DEFAULT_SUPPRESSION_MINUTES = 15;
const MAX_SUPPRESSION_MINUTES = 30 * 24 * 60;

const listElement = getElement("zones");
const searchInput = getElement("zone-search");
const dialog = getElement("suppression");
const form = dialog.querySelector("form");
const errorElement = form.lastElementChild;

// The `zone` and `replace` fields of the request that the dialog will send.
let suppressionTarget = null;

/** Display the zones that match the search field. Do nothing while the list is hidden. */
export function renderZones() {
  if (!listElement.checkVisibility()) return;
  const searchText = searchInput.value.toLowerCase();
  const rangesByZone = Map.groupBy(site.zone_runs, (range) => range.name);
  const descriptions = site.zones
    .filter((zoneName) => zoneName.toLowerCase().includes(searchText))
    .sort((left, right) => Number(isZoneDisarmed(right)) - Number(isZoneDisarmed(left)))
    .map((zoneName) => describeZone(zoneName, rangesByZone.get(zoneName) ?? []));
  renderIfChanged(listElement, descriptions, createZoneItem);
}

/**
 * Open the dialog that suppresses a zone, or that replaces an operator's existing suppression.
 *
 * @param {string} zoneName
 */
export function openSuppressionDialog(zoneName) {
  suppressionTarget = { zone: zoneName, replace: isSuppressedByOperator(zoneName) };
  getElement("suppression-title").textContent = `Raise no alarm in ${zoneName}`;
  const currentStateText = isZoneDisarmed(zoneName) ? `Now: ${formatDisarmedState(zoneName)}` : "";
  getElement("current-suppression").textContent = currentStateText;
  form.elements.save.textContent = suppressionTarget.replace ? "Replace it" : "Suppress";
  const previous = suppressionTarget.replace ? liveState.status.off_watch[zoneName] : null;
  form.elements.reason.value = previous?.reason ?? "";
  errorElement.textContent = "";
  const untilInput = form.elements.until;
  untilInput.min = formatExpiryInput(MIN_SUPPRESSION_MINUTES);
  untilInput.max = formatExpiryInput(MAX_SUPPRESSION_MINUTES);
  // The added second prevents a rounding error from selecting the previous minute.
  const minutes = previous ? (previous.remaining_s + 1) / 60 : DEFAULT_SUPPRESSION_MINUTES;
  untilInput.value = formatExpiryInput(Math.max(minutes, MIN_SUPPRESSION_MINUTES));
  dialog.showModal();
}

/** Get the Unix time on the daemon's clock, by which suppressions expire. */
function getDaemonTimeS() {
  return parseUtc(liveState.status.time);
}

/** Format the time `minutes` from now as the value of the dialog's `until` input. */
function formatExpiryInput(minutes) {
  return formatInputValue(getDaemonTimeS() + 60 * minutes);
}

/** Test for a suppression that the console can lift, unlike one that the site file defines. */
function isSuppressedByOperator(zoneName) {
  return isZoneDisarmed(zoneName) && liveState.status.off_watch[zoneName].source === "operator";
}

function formatDisarmedState(zoneName) {
  const {
    remaining_s: remainingS,
    reason,
    source,
    operator,
  } = liveState.status.off_watch[zoneName];
  if (remainingS === null) return "Off by its schedule";
  const roundedExpiryS = 60 * Math.round((getDaemonTimeS() + remainingS) / 60);
  const expiryText = formatTime(roundedExpiryS, { ...WITH_DATE, ...WITHOUT_SECONDS });
  const author = source === "operator" ? operator : "the site file";
  let text = `Suppressed until ${expiryText}`;
  if (author) text += ` by ${author}`;
  if (reason) text += `: ${reason}`;
  return text;
}

/**
 * Collect the data that a zone's list item displays.
 *
 * @param {string} zoneName
 * @param {ZoneRange[]} ranges The zone's channel ranges, in ascending order.
 */
function describeZone(zoneName, ranges) {
  const unmonitoredRange = ranges
    .map((range) => findUnmonitoredRange(range.first, range.stop))
    .find(Boolean);
  const warnings = [];
  if (isZoneDisarmed(zoneName)) warnings.push(`⊘ ${formatDisarmedState(zoneName)}`);
  if (!site.has_feed || !ranges.length) {
    warnings.push(`◆ Not watched: ${site.has_feed ? "the feed does not cover it" : "no feed"}`);
  } else if (unmonitoredRange) {
    const sinceText = formatTimeWithOptionalDate(parseUtc(unmonitoredRange.since));
    warnings.push(`◆ Not watched since ${sinceText}`);
  }
  if (liveState.status.alarm_zones.includes(zoneName)) warnings.push("▲ In alarm");
  return {
    zoneName,
    extent: ranges.length ? { first: ranges[0].first, stop: ranges.at(-1).stop } : null,
    warnings,
    canLift: isSuppressedByOperator(zoneName),
  };
}

function createZoneItem({ zoneName, extent, warnings, canLift }) {
  const stateClassName = warnings.length ? "warning" : "muted";
  const summary = createElement(
    "div",
    {},
    createElement("b", {}, zoneName),
    createElement("small", {}, extent ? createExtentLink(extent) : ""),
    createElement("small", { className: stateClassName }, warnings.join(" · ") || "Armed"),
  );
  const item = createElement("li", {}, summary);
  const addButton = (text, onclick) =>
    item.append(createElement("button", { className: "needs-supervisor", onclick }, text));
  if (canLift) addButton("Lift", () => liftSuppression(zoneName));
  addButton(canLift ? "Change…" : "Suppress…", () => openSuppressionDialog(zoneName));
  return item;
}

/** Create a link that zooms the waterfall to the channel range `extent`. */
function createExtentLink(extent) {
  const link = createElement("a", { href: "#" }, formatChannelRange(extent.first, extent.stop));
  link.onclick = (event) => {
    event.preventDefault();
    updateView({ firstChannel: extent.first, stopChannel: extent.stop });
    selectTab(isNarrowScreen() ? "line" : "zones");
  };
  return link;
}

function liftSuppression(zoneName) {
  reportActionError("Not lifted", postJson("suppress", { zone: zoneName, minutes: 0 }));
}

async function submitSuppression() {
  const until = formatUtc(parseInputValue(form.elements.until.value));
  const reason = form.elements.reason.value;
  try {
    await postJson("suppress", { ...suppressionTarget, until, reason });
    dialog.close();
  } catch (error) {
    errorElement.textContent = `Not saved: ${error.message}`;
  }
}

for (const button of form.querySelectorAll("[data-minutes]")) {
  button.onclick = () => {
    form.elements.until.value = formatExpiryInput(Number(button.dataset.minutes));
  };
}
form.onsubmit = createExclusiveHandler(submitSuppression);
searchInput.oninput = renderZones;
