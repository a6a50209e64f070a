// The other boards' sites: their rows in the alarm list, their alerts, and a link to each console.
//
// An alarm or a fault is acknowledged on its own site's console, which stops it sounding here.
/** @import { OtherSite } from "./api-types.js" */
import {
  formatAlarmLocation,
  formatAlarmTitle,
  formatSeverity,
  getSeverityStyle,
  getStartTimeS,
  isOngoing,
} from "./alarm-record.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { capitaliseText, formatIdentifier } from "./format.js";
import { liveState } from "./state.js";
import { WITH_DATE, formatTime } from "./time.js";

/**
 * An alarm, a fault or the offline state of another site.
 *
 * @typedef {object} OtherSiteItem
 * @property {string} key Identifies the item from one update to the next.
 * @property {"alarm" | "fault"} type
 * @property {?string} url The address of the site's console.
 * @property {string} title One line that includes the site's name.
 * @property {string[]} fields The six fields of its row.
 * @property {"info" | "warning" | "critical"} severity
 * @property {boolean} isOngoing
 * @property {boolean} isNew Whether the site is online and nobody has acknowledged the item.
 * @property {number} timeS An alarm's start in Unix seconds, or 0.
 */

/**
 * List the current alarms, the faults and the offline states of all other sites.
 *
 * @returns {OtherSiteItem[]}
 */
export function listOtherSiteItems() {
  return (liveState.status?.other_sites ?? []).flatMap((otherSite) => [
    ...otherSite.current_alarms.map((alarm) => describeAlarm(otherSite, alarm)),
    ...(otherSite.problem ? [describeProblem(otherSite)] : []),
    ...Object.keys(otherSite.faults).map((faultKind) => describeFault(otherSite, faultKind)),
  ]);
}

/** Display a link to each other site's console, above the alarm list. */
export function renderSiteLinks() {
  const links = liveState.status.other_sites.map(({ site, online, console_url: url }) => ({
    text: online ? site : `✕ ${site}`,
    url,
  }));
  getElement("site-links").hidden = !links.length;
  renderIfChanged(getElement("site-links"), links, ({ text, url }) =>
    createElement(url ? "a" : "span", url ? { href: url, target: "_blank" } : {}, text),
  );
}

/** @param {OtherSite} otherSite */
function describeAlarm({ site, online, console_url: url }, alarm) {
  const isNew = online && !alarm.acknowledged;
  const symbol = alarm.acknowledged ? "✓" : getSeverityStyle(alarm).symbol;
  const stateParts = [
    formatSeverity(alarm),
    isOngoing(alarm) ? "Ongoing" : "Ended",
    alarm.acknowledged ? "Acknowledged" : "New",
  ];
  return {
    key: `${site} alarm ${alarm.id}`,
    type: "alarm",
    url,
    title: `${site}: ${formatAlarmTitle(alarm)}`,
    fields: [
      `${symbol} ${formatIdentifier(alarm.label)}`,
      formatTime(getStartTimeS(alarm), WITH_DATE),
      `${site} · ${formatAlarmLocation(alarm)}`,
      `#${alarm.id}`,
      stateParts.join(" · "),
      online ? "" : "last known",
    ],
    severity: alarm.severity,
    isOngoing: isOngoing(alarm),
    isNew,
    timeS: getStartTimeS(alarm),
  };
}

/** @param {OtherSite} otherSite */
function describeFault(otherSite, faultKind) {
  const isAcknowledged = Object.hasOwn(otherSite.acknowledged_faults, faultKind);
  const heading = `${isAcknowledged ? "✓" : "◆"} ${formatIdentifier(faultKind)}`;
  return {
    ...describeCondition(otherSite, faultKind, heading, otherSite.faults[faultKind]),
    severity: otherSite.fault_severities[faultKind] ?? "warning",
    isNew: otherSite.online && !isAcknowledged,
  };
}

/**
 * Describe a site whose state is unknown. This board's `site_offline` fault sounds for it.
 *
 * @param {OtherSite} otherSite
 */
function describeProblem(otherSite) {
  const message = capitaliseText(otherSite.problem);
  const item = describeCondition(otherSite, "offline", "✕ State unknown", message);
  return { ...item, severity: "warning", isNew: false };
}

function describeCondition({ site, console_url: url }, kind, heading, message) {
  return {
    key: `${site} fault ${kind}`,
    type: "fault",
    url,
    title: `${site}: ${formatIdentifier(kind)}`,
    fields: [heading, "", site, "", message, ""],
    isOngoing: true,
    timeS: 0,
  };
}
