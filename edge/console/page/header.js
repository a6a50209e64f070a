// The top of the page: the status badges and the open faults.
import { isOngoing } from "./alarm-record.js";
import { postJson } from "./api.js";
import { reportActionError } from "./banners.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { formatCount, formatCoverage, formatIdentifier, formatNumber } from "./format.js";
import { isNarrowScreen, openListDialog, selectTab } from "./layout.js";
import { listOtherSiteItems } from "./other-sites.js";
import { getProblemMessage } from "./siren.js";
import { listUnacknowledgedFaults, liveState, site } from "./state.js";
import { formatTime, formatTimeWithOptionalDate, parseUtc } from "./time.js";

const ALL_QUIET_BADGE = { className: "ok", text: "✓ All quiet", tabName: "alarms" };
const UNKNOWN_STATE_BADGE = { className: "fault", text: "✕ State unknown", tabName: "health" };

/** Display `liveState` in the header and the page title, or else that the state is unknown. */
export function renderHeader() {
  const problemMessage = getProblemMessage();
  if (problemMessage || !liveState.status) {
    renderBadges([UNKNOWN_STATE_BADGE]);
    document.title = `✕ ${problemMessage.split(".")[0]}`;
    return;
  }
  const badges = buildBadges();
  renderBadges(badges.length ? badges : [ALL_QUIET_BADGE]);
  document.title = `${badges[0]?.text ?? "All quiet"} · ${site.name}`;
  const { time } = liveState.status;
  if (time) getElement("clock").textContent = formatTime(parseUtc(time), { timeZoneName: "short" });
  renderFaults();
}

/** Build a badge for each abnormal condition, with the most severe first. */
function buildBadges() {
  const { status, currentAlarms, unacknowledgedCount } = liveState;
  const ongoingAlarms = currentAlarms.filter((alarm) => isOngoing(alarm) && !isInfo(alarm));
  const permitCount = status.permits.filter((permit) => permit.state === "active").length;
  const faultCount = Object.keys(status.faults).length;
  const disarmedCount = Object.keys(status.off_watch).length;
  const badges = [];
  const addBadge = (className, text, tabName) => badges.push({ className, text, tabName });

  const newAlarms = currentAlarms.filter((alarm) => !alarm.acknowledged);
  if (unacknowledgedCount) {
    badges.push(buildAlarmBadge(newAlarms, formatCount(unacknowledgedCount, "new alarm")));
  }
  if (ongoingAlarms.length) {
    badges.push(buildAlarmBadge(ongoingAlarms, `${formatNumber(ongoingAlarms.length)} ongoing`));
  }
  const otherItems = listOtherSiteItems();
  const otherAlarms = otherItems.filter((item) => item.type === "alarm");
  const otherFaultCount = otherItems.length - otherAlarms.length;
  if (otherAlarms.length) {
    const text = `${formatCount(otherAlarms.length, "alarm")} at other sites`;
    badges.push(buildAlarmBadge(otherAlarms, text));
  }
  if (otherFaultCount) {
    addBadge("fault", `◆ ${formatCount(otherFaultCount, "fault")} at other sites`, "alarms");
  }
  if (faultCount) addBadge("fault", `◆ ${formatCount(faultCount, "fault")}`, "health");
  if (disarmedCount) addBadge("fault", `⊘ ${formatCount(disarmedCount, "zone")} off`, "zones");
  if (permitCount) addBadge("fault", `⊘ ${formatCount(permitCount, "permit")}`, "zones");
  if (!site.has_feed) {
    addBadge("fault", "◆ No feed yet", "health");
  } else if (status.watched_share < 1) {
    addBadge("fault", `◆ ${formatCoverage(status.watched_share)} watched`, "line");
  }
  return badges;
}

function isInfo(alarm) {
  return alarm.severity === "info";
}

/** Build a badge that has the style of the most severe of `alarms`. */
function buildAlarmBadge(alarms, text) {
  const isWarning = alarms.length && alarms.every((alarm) => alarm.severity !== "critical");
  const className = isWarning ? "alarm severity-warning" : "alarm severity-critical";
  return { className, text: `${isWarning ? "△" : "▲"} ${text}`, tabName: "alarms" };
}

function renderBadges(badges) {
  renderIfChanged(getElement("state"), badges, ({ className, text, tabName }) =>
    createElement("button", { className, onclick: () => selectTab(tabName) }, text),
  );
}

function isFaultUnacknowledged(faultKind) {
  return listUnacknowledgedFaults().includes(faultKind);
}

/** Order unacknowledged faults first, and `not_watching` first within each of the two groups. */
function compareFaults(leftKind, rightKind) {
  return (
    Number(isFaultUnacknowledged(rightKind)) - Number(isFaultUnacknowledged(leftKind)) ||
    Number(rightKind === "not_watching") - Number(leftKind === "not_watching")
  );
}

function describeFault(faultKind) {
  const { status } = liveState;
  const symbol = isFaultUnacknowledged(faultKind) ? "◆" : "✓";
  let heading = `${symbol} ${formatIdentifier(faultKind)}`;
  if (faultKind in status.fault_since) {
    heading += ` since ${formatTimeWithOptionalDate(parseUtc(status.fault_since[faultKind]))}`;
  }
  let message = status.faults[faultKind];
  const operator = status.acknowledged_faults[faultKind];
  if (operator) message += ` (acknowledged by ${operator})`;
  return { heading, message, severity: status.fault_severities[faultKind] };
}

function describeOpenFaults() {
  return Object.keys(liveState.status.faults).sort(compareFaults).map(describeFault);
}

function createFaultItem({ heading, message, severity }) {
  const properties = { className: `fault-heading severity-${severity}`, title: severity };
  const headingElement = createElement("b", properties, `${heading}: `);
  return createElement("li", {}, headingElement, message);
}

function renderFaults() {
  const faults = describeOpenFaults();
  const visibleFaults = faults.slice(0, isNarrowScreen() ? 1 : 2);
  const omittedCount = faults.length - visibleFaults.length;
  getElement("fault-box").hidden = !faults.length;
  renderIfChanged(getElement("faults"), visibleFaults, createFaultItem);
  getElement("all-faults").textContent = omittedCount ? `${omittedCount} more…` : "Read all…";
  getElement("acknowledge-faults").disabled = !listUnacknowledgedFaults().length;
}

getElement("all-faults").onclick = () => {
  openListDialog("Open faults", describeOpenFaults, createFaultItem);
};
getElement("acknowledge-faults").onclick = () => {
  const faults = listUnacknowledgedFaults();
  reportActionError("Not acknowledged", postJson("acknowledge", { faults }));
};
