// Decides which alerts are active, from the daemon's state alone.
//
// It has its own timer, and reads no element of the page, so that neither a dialog nor a rendering
// error can stop it. The only local state is the Silence button, which applies to one outage.
/** @import { Alert } from "./alerts.js" */
import { formatAlarmTitle } from "./alarm-record.js";
import { updateAlerts } from "./alerts.js";
import { formatIdentifier } from "./format.js";
import { listOtherSiteItems } from "./other-sites.js";
import { listUnacknowledgedFaults, liveState } from "./state.js";

// A problem raises an alert only after this delay, so that a restart of the daemon or one lost
// response does not disturb the operator.
const PROBLEM_ALERT_DELAY_MS = 3000;

/** @type {Map<string, {message: string, sinceMs: number, isSilenced: boolean}>} */
const problems = new Map();

/**
 * Report or clear a reason why the page cannot be trusted.
 *
 * @param {"connection" | "script"} source
 * @param {string} message An empty string clears the problem.
 */
export function setProblem(source, message) {
  const previous = problems.get(source) ?? { sinceMs: performance.now(), isSilenced: false };
  if (message) problems.set(source, { ...previous, message });
  else problems.delete(source);
}

/**
 * Get the message of the most important problem.
 *
 * @returns {string} An empty string if there is none.
 */
export function getProblemMessage() {
  return (problems.get("connection") ?? problems.get("script"))?.message ?? "";
}

/** Silence the present problems, each until it has been cleared. */
export function silenceProblems() {
  for (const problem of problems.values()) problem.isSilenced = true;
}

/** Play a sound and show a notification, if either is due. Call this several times a second. */
export function updateSiren() {
  // The last known alarms continue during an outage, but cannot be acknowledged until it ends.
  const hasState = liveState.status && !problems.get("connection")?.isSilenced;
  const stateAlerts = hasState
    ? [...buildAlarmAlerts(), ...buildOtherSiteAlerts(), ...buildFaultAlerts()]
    : [];
  updateAlerts([...stateAlerts, ...buildProblemAlerts()]);
}

function getAlarmAlertKind(severity) {
  return severity === "critical" ? "alarm" : "warning";
}

/** @returns {Alert[]} */
function buildAlarmAlerts() {
  return liveState.currentAlarms
    .filter((alarm) => !alarm.acknowledged)
    .map((alarm) => ({
      key: `${alarm.id} ${alarm.label} ${alarm.severity}`,
      kind: getAlarmAlertKind(alarm.severity),
      message: formatAlarmTitle(alarm),
    }));
}

/** @returns {Alert[]} */
function buildOtherSiteAlerts() {
  return listOtherSiteItems()
    .filter((item) => item.isNew)
    .map(({ key, type, severity, title }) => ({
      key: `${key} ${severity}`,
      kind: type === "alarm" ? getAlarmAlertKind(severity) : "fault",
      message: title,
    }));
}

/** @returns {Alert[]} */
function buildFaultAlerts() {
  return listUnacknowledgedFaults().map((faultKind) => ({
    key: `${faultKind} ${liveState.status.fault_notified[faultKind]}`,
    kind: "fault",
    message: formatIdentifier(faultKind),
  }));
}

/** @returns {Alert[]} */
function buildProblemAlerts() {
  return [...problems]
    .filter(([, { isSilenced }]) => !isSilenced)
    .filter(([, { sinceMs }]) => performance.now() - sinceMs > PROBLEM_ALERT_DELAY_MS)
    .map(([source, { message }]) => ({ key: source, kind: "fault", message }));
}
