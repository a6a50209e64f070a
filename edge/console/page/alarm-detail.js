// The dialog for one alarm, in which the operator acknowledges it, gives a verdict or adds a note.
//
// The dialog is refreshed while it is open, because the alarm may be ongoing and other operators
// may edit it. Notes use optimistic concurrency, so that no operator overwrites another's text.
/** @import { Alarm } from "./api-types.js" */
import {
  formatAlarmMotion,
  formatAlarmTitle,
  formatSeverity,
  getEndTimeS,
  getStartTimeS,
  isOngoing,
} from "./alarm-record.js";
import { getJson, postJson } from "./api.js";
import { createExclusiveHandler } from "./clicks.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { clearEvidence, showEvidence } from "./evidence.js";
import { formatNumber } from "./format.js";
import { closeListDialog, selectTab } from "./layout.js";
import { site } from "./state.js";
import { WITH_DATE, formatTime, parseUtc } from "./time.js";
import { showRegion, updateView, view } from "./view.js";
import { openSuppressionDialog } from "./zones.js";

const dialog = getElement("detail");
const noteForm = getElement("note");
const noteInput = noteForm.elements.note;
const trueLabelInput = getElement("true-label");
const acknowledgeButton = getElement("acknowledge");
const verdictButtons = getElement("verdict").querySelectorAll("button");
const saveStatusElement = getElement("save-status");

/** @type {?Alarm} The alarm that the dialog displays. */
let alarm = null;
// The stored note at the time when editing began. If the stored note differs from it, another
// operator has written one since. The daemon rejects a replacement that names an outdated note.
let baseNote = "";
// Whether the last attempt to close the dialog failed to save the edits, with no edit since.
let canCloseUnsaved = false;

/**
 * Open the dialog for an alarm, select the alarm in the view, and restore its unsaved note, if any.
 *
 * @param {Alarm} selectedAlarm
 */
export function openAlarmDetail(selectedAlarm) {
  closeListDialog();
  alarm = selectedAlarm;
  updateView({ selectedAlarm });
  const storedNote = alarm.note ?? "";
  const draft = readDraft(getDraftKey()) ?? { text: storedNote, baseNote: storedNote };
  noteInput.value = draft.text;
  baseNote = draft.baseNote;
  canCloseUnsaved = false;
  trueLabelInput.value = getEffectiveLabel(alarm);
  saveStatusElement.textContent = noteInput.value === baseNote ? "" : "This note is not saved yet";
  const labelOptions = site.labels.map((label) => createElement("option", { value: label }));
  getElement("labels").replaceChildren(...labelOptions);
  renderAlarm(alarm);
  renderAnnotations([]);
  dialog.showModal();
  showEvidence(alarm);
  // A failure is only logged, because the next status poll reports a lost connection.
  refreshAlarmDetail().catch(console.warn);
}

/**
 * Fetch and display the latest record of the alarm, if the dialog is open.
 *
 * @returns {Promise<void>}
 */
export async function refreshAlarmDetail() {
  if (!dialog.open) return;
  const [{ alarms }, { annotations }] = await Promise.all([
    getJson("alarms", { id: alarm.id }),
    alarm.journalled ? getJson(`alarms/${alarm.id}/annotations`) : { annotations: [] },
  ]);
  // The operator may have opened another alarm during the request.
  if (alarms[0]?.id !== alarm.id) return;
  renderAlarm(alarms[0]);
  renderAnnotations(annotations);
}

/** Display the alarm's acknowledgements, verdicts and notes, oldest first. */
function renderAnnotations(annotations) {
  renderIfChanged(getElement("annotations"), annotations, (annotation) => {
    const timeText = annotation.time ? `${formatTime(parseUtc(annotation.time), WITH_DATE)} ` : "";
    const text = `${timeText}${annotation.operator ?? "An operator"} ${formatAction(annotation)}`;
    return createElement("li", {}, text);
  });
}

function formatAction({ action, verdict, true_label: trueLabel, note }) {
  if (action === "acknowledge") return "acknowledged it";
  if (action === "note") return note ? `wrote “${note}”` : "removed the note";
  if (!verdict) return "removed the verdict";
  return `marked it ${verdict}${trueLabel ? ` (${trueLabel})` : ""}`;
}

/**
 * Get the `sessionStorage` key of the alarm's draft.
 *
 * Storing the draft keeps an unsaved note when the dialog closes, the connection is lost or the
 * page reloads. The stored value is the JSON array [text, baseNote].
 */
function getDraftKey() {
  return `note ${alarm.id}`;
}

function readDraft(draftKey) {
  const fields = JSON.parse(sessionStorage.getItem(draftKey));
  return fields && { text: fields[0], baseNote: fields[1] };
}

function storeDraft() {
  sessionStorage.setItem(getDraftKey(), JSON.stringify([noteInput.value, baseNote]));
}

/** @param {Alarm} record */
function getEffectiveLabel(record) {
  return record.true_label ?? record.label;
}

/**
 * Display a newer record of the alarm, without overwriting a field that the operator has edited.
 *
 * @param {Alarm} latestAlarm
 */
function renderAlarm(latestAlarm) {
  if (trueLabelInput.value === getEffectiveLabel(alarm)) {
    trueLabelInput.value = getEffectiveLabel(latestAlarm);
  }
  alarm = latestAlarm;
  view.selectedAlarm = latestAlarm;
  renderNote();
  getElement("detail-title").textContent = formatAlarmTitle(alarm);
  getElement("detail-facts").textContent = formatSummary();
  acknowledgeButton.disabled = Boolean(alarm.acknowledged);
  acknowledgeButton.textContent = alarm.acknowledged ? "✓ Acknowledged" : "Acknowledge";
  acknowledgeButton.hidden = alarm.severity === "info";
  getElement("suppress-here").hidden = !site.zones.includes(alarm.zone);
  for (const button of verdictButtons) {
    // The button with an empty value removes the verdict.
    if (button.value) button.ariaPressed = button.value === alarm.verdict;
    else button.disabled = !alarm.verdict;
  }
}

function renderNote() {
  const storedNote = alarm.note ?? "";
  if (noteInput.value === baseNote || noteInput.value === storedNote) {
    baseNote = storedNote;
    noteInput.value = storedNote;
  }
  const conflictText = `Someone has since written: “${storedNote}”. Saving adds yours to it.`;
  const conflictNotice = getElement("other-note");
  conflictNotice.hidden = storedNote === baseNote;
  conflictNotice.textContent = conflictText;
}

function formatAttribution(operator) {
  return operator ? ` by ${operator}` : "";
}

function formatSummary() {
  const startTimeS = getStartTimeS(alarm);
  const durationS = getEndTimeS(alarm) - startTimeS;
  const parts = [
    `#${alarm.id}`,
    formatSeverity(alarm),
    formatTime(startTimeS, { ...WITH_DATE, year: "numeric", timeZoneName: "short" }),
    `${isOngoing(alarm) ? "ongoing for" : "ended after"} ${formatNumber(durationS)} s`,
  ];
  if (formatAlarmMotion(alarm)) parts.push(formatAlarmMotion(alarm));
  if (alarm.zones?.length > 1) parts.push(`through ${alarm.zones.join(", ")}`);
  parts.push(`channel ${formatNumber(alarm.channel)}`);
  parts.push(`score ${alarm.score.toFixed(3)} by ${alarm.model_id ?? alarm.model}`);
  if (alarm.latitude !== null) parts.push(`${alarm.latitude}, ${alarm.longitude}`);
  if (alarm.acknowledged && alarm.severity !== "info") {
    const timeText = formatTime(parseUtc(alarm.acknowledged));
    parts.push(`acknowledged at ${timeText}${formatAttribution(alarm.acknowledged_by)}`);
  }
  if (alarm.verdict) parts.push(`marked ${alarm.verdict}${formatAttribution(alarm.judged_by)}`);
  return parts.join(" · ");
}

/** Wait for a request, display its result in the dialog, and return whether it succeeded. */
async function reportSaveResult(pendingRequest, successMessage) {
  try {
    await pendingRequest;
  } catch (error) {
    saveStatusElement.textContent = `Not saved: ${error.message}`;
    return false;
  }
  saveStatusElement.textContent = successMessage;
  return true;
}

/**
 * Save the note if it was edited. If another operator has written one since, append to that.
 *
 * @returns {Promise<boolean>} False if the request failed.
 */
async function saveNote() {
  const storedNote = alarm.note ?? "";
  const typedNote = noteInput.value;
  const draftKey = getDraftKey();
  if (typedNote === baseNote) return true;

  const hasConflict = storedNote !== "" && storedNote !== baseNote;
  const mergedNote = hasConflict ? `${storedNote} / ${typedNote}` : typedNote;
  const pendingRequest = postJson(`alarms/${alarm.id}/note`, { note: mergedNote, was: storedNote });
  if (!(await reportSaveResult(pendingRequest, "Note saved"))) return false;

  // The operator may have typed more text, or opened another alarm, during the request.
  if (draftKey === getDraftKey() && noteInput.value === typedNote) {
    baseNote = mergedNote;
    noteInput.value = mergedNote;
    renderAlarm({ ...alarm, note: mergedNote });
  }
  if (readDraft(draftKey)?.text === typedNote) sessionStorage.removeItem(draftKey);
  return true;
}

/**
 * Save the note, and then the verdict with the typed label.
 *
 * @param {?string} verdict "true", "nuisance", or null to remove the verdict.
 * @returns {Promise<boolean>} False if a request failed.
 */
async function saveVerdict(verdict) {
  const alarmId = alarm.id;
  const typedLabel = readTypedLabel();
  const shouldSendLabel = typedLabel !== "" && (verdict === "true" || typedLabel !== alarm.label);
  const label = verdict && shouldSendLabel ? typedLabel : null;
  if (!(await saveNote())) return false;
  const successMessage = verdict ? `Marked ${verdict}` : "Verdict removed";
  const pendingRequest = postJson(`alarms/${alarmId}/verdict`, { verdict, label });
  if (!(await reportSaveResult(pendingRequest, successMessage))) return false;
  if (alarm.id === alarmId) {
    renderAlarm({ ...alarm, verdict, true_label: label });
    trueLabelInput.value = getEffectiveLabel(alarm);
  }
  return true;
}

function readTypedLabel() {
  return trueLabelInput.value.trim().toLowerCase();
}

/**
 * Save the note and the label, if they were edited.
 *
 * @returns {Promise<boolean>} False if either remains unsaved.
 */
async function saveEdits() {
  if (["", getEffectiveLabel(alarm).toLowerCase()].includes(readTypedLabel())) return saveNote();
  if (alarm.verdict) return saveVerdict(alarm.verdict);
  if (await saveNote()) {
    saveStatusElement.textContent = "The label is not saved: mark the alarm true or nuisance";
  }
  return false;
}

/**
 * Save the edits and close the dialog.
 *
 * If they cannot be saved, the dialog stays open so that the operator sees the error. A second
 * attempt closes it even if it fails too, and the note then remains as a draft.
 */
async function closeDialog() {
  if ((await saveEdits()) || canCloseUnsaved) dialog.close();
  canCloseUnsaved = dialog.open;
}

function handleEdit() {
  canCloseUnsaved = false;
  saveStatusElement.textContent = "Not saved yet";
  storeDraft();
}

/** Centre the waterfall on the alarm's channel and time interval, and close the dialog. */
function locateAlarm() {
  showRegion([alarm.channel, alarm.channel + 1], [getStartTimeS(alarm), getEndTimeS(alarm)]);
  if (isOngoing(alarm)) updateView({ untilS: null });
  selectTab("line");
  closeDialog();
}

const handleSave = createExclusiveHandler(saveEdits);
const handleVerdict = createExclusiveHandler((event) => saveVerdict(event.target.value || null));
const handleClose = createExclusiveHandler(closeDialog);

noteInput.oninput = handleEdit;
trueLabelInput.oninput = handleEdit;
noteForm.onsubmit = handleSave;
noteInput.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) handleSave(event);
};
trueLabelInput.onkeydown = (event) => {
  if (event.key === "Enter") handleSave(event);
};
acknowledgeButton.onclick = () => {
  reportSaveResult(postJson("acknowledge", { ids: [alarm.id] }), "Acknowledged");
};
for (const button of verdictButtons) button.onclick = handleVerdict;
getElement("locate").onclick = locateAlarm;
getElement("suppress-here").onclick = () => openSuppressionDialog(alarm.zone);
getElement("close").onclick = handleClose;
dialog.oncancel = handleClose;
dialog.onclose = clearEvidence;
