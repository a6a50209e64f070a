// Renders one alarm as a list item that opens its details.
//
// The alarm list and the dialog for overlapping markers share it, so that their rows are the same.
/** @import { Alarm } from "./api-types.js" */
/** @import { OtherSiteItem } from "./other-sites.js" */
import { openAlarmDetail } from "./alarm-detail.js";
import {
  formatAlarmLocation,
  formatAlarmMotion,
  formatSeverity,
  getSeverityStyle,
  getStartTimeS,
  isOngoing,
} from "./alarm-record.js";
import { createElement } from "./dom.js";
import { capitaliseText, formatIdentifier } from "./format.js";
import { WITH_DATE, formatTime } from "./time.js";

const FIRST_MUTED_FIELD_INDEX = 3;

/**
 * Create the list item for an alarm.
 *
 * @param {Alarm} alarm
 * @returns {HTMLElement} An `li` element whose only child is a button.
 */
export function createAlarmRow(alarm) {
  const row = createEmptyRow();
  updateAlarmRow(row, alarm);
  return row;
}

/**
 * Update a list item in place, so that a click in progress and the keyboard focus are not lost.
 *
 * @param {Element} row An element from `createAlarmRow`.
 * @param {Alarm} alarm
 */
export function updateAlarmRow(row, alarm) {
  row.firstChild.onclick = () => openAlarmDetail(alarm);
  fillRow(row, {
    fields: formatFields(alarm),
    severity: alarm.severity,
    isOngoing: isOngoing(alarm),
    isNew: !alarm.acknowledged,
  });
}

/**
 * Update a list item in place, to show an item of another site and to open that site's console.
 *
 * @param {Element} row An element from `createEmptyRow`.
 * @param {OtherSiteItem} item
 */
export function updateOtherSiteRow(row, item) {
  row.firstChild.onclick = item.url ? () => open(item.url, "_blank", "noopener") : null;
  fillRow(row, item);
  row.firstChild.classList.add("other-site");
}

/**
 * Create a list item that has no content yet.
 *
 * @returns {HTMLElement} An `li` element whose only child is a button.
 */
export function createEmptyRow() {
  return createElement("li", {}, createElement("button"));
}

function fillRow(row, content) {
  const button = row.firstChild;
  const classNames = ["alarm-row", `severity-${content.severity}`];
  if (content.isOngoing) classNames.push("ongoing");
  if (content.isNew) classNames.push("unacknowledged");
  button.className = classNames.join(" ");
  for (const [index, text] of content.fields.entries()) {
    const field = button.children[index] ?? button.appendChild(createField(index));
    if (field.textContent !== text) field.textContent = text;
  }
}

function createField(index) {
  const tagName = index === 0 ? "b" : "span";
  return createElement(tagName, { className: index >= FIRST_MUTED_FIELD_INDEX ? "muted" : "" });
}

/**
 * Format the six fields of a row, which style.css arranges in two columns.
 *
 * @param {Alarm} alarm
 */
function formatFields(alarm) {
  const stateParts = [
    formatSeverity(alarm),
    isOngoing(alarm) ? "Ongoing" : "Ended",
    formatReviewState(alarm),
    formatAlarmMotion(alarm),
    alarm.note && "Note",
    !alarm.journalled && "Not journalled",
  ];
  const isAcknowledged = alarm.acknowledged && alarm.severity !== "info";
  const symbol = isAcknowledged ? "✓" : getSeverityStyle(alarm).symbol;
  return [
    `${symbol} ${formatIdentifier(alarm.label)}`,
    formatTime(getStartTimeS(alarm), WITH_DATE),
    formatAlarmLocation(alarm),
    `#${alarm.id}`,
    stateParts.filter(Boolean).join(" · "),
    `score ${alarm.score.toFixed(2)}`,
  ];
}

function formatReviewState(alarm) {
  if (alarm.verdict) return capitaliseText(alarm.verdict);
  if (alarm.severity === "info") return "";
  return alarm.acknowledged ? "Acknowledged" : "New";
}
