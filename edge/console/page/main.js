// The entry point of the console page.
//
// One loop long-polls the daemon's status and its current alarms, which are all that the siren
// needs. The panels have their own loops, so a slow or failing panel cannot delay or hide an alarm.
// A lost connection or a script error appears in a banner, so that a broken page cannot be mistaken
// for a site without alarms.
import { refreshAlarmDetail } from "./alarm-detail.js";
import {
  refreshAlarmList,
  renderAlarmRows,
  resetAlarmFilters,
  updateAlarmListButtons,
} from "./alarm-list.js";
import { ApiError, getJson } from "./api.js";
import { renderBanners, resetWatchdog } from "./banners.js";
import { getElement } from "./dom.js";
import { refreshEvidence } from "./evidence.js";
import { renderHeader } from "./header.js";
import { renderHealth } from "./health.js";
import { renderListDialog } from "./layout.js";
import { drawMap, resetMap } from "./map.js";
import { renderSiteLinks } from "./other-sites.js";
import { renderPermits } from "./permits.js";
import { refreshSensorPanel, resetSensorPanel } from "./sensors.js";
import { completeSignOut, isSignedOut, refreshOperator, showSignedOut } from "./session.js";
import { setProblem, updateSiren } from "./siren.js";
import { liveState, site } from "./state.js";
import { formatTime, parseUtc, setTimeZone } from "./time.js";
import { runPeriodically } from "./timers.js";
import { restoreViewFromUrl } from "./view-url.js";
import { setSampleTime, updateView } from "./view.js";
import { invalidateWaterfallData, refreshAnnotations } from "./waterfall-data.js";
import { refreshWaterfall, refreshWaterfallHistory } from "./waterfall.js";
import { renderZones } from "./zones.js";

const STATUS_INTERVAL_MS = 200;
const SIREN_INTERVAL_MS = 250;
const ALARM_PANELS_INTERVAL_MS = 100;
const WATERFALL_INTERVAL_MS = 500;
const HISTORY_INTERVAL_MS = 300;
const SENSORS_INTERVAL_MS = 700;
const EVIDENCE_INTERVAL_MS = 1500;
const RETRY_INTERVAL_MS = 2000;
// A script error that does not recur within this time is treated as transient, and is cleared.
const SCRIPT_ERROR_DISPLAY_MS = 5000;
const MAX_CURRENT_ALARMS = 1000;
const HTTP_UNAUTHORISED = 401;

// The last status that was fetched completely. It is null at start-up and after a failed poll, so
// that the next poll fetches everything again.
let fetchedStatus = null;
// Whether the site has been fetched since the panels were last reset.
let shouldResetPanels = false;
// The `performance.now()` from which the panels that list alarms need a refresh.
let alarmPanelsDueMs = Infinity;
let renderedOtherSitesJson = "";
let viewedChannelCount = 0;
// The text " since HH:MM:SS" for the last status in which the daemon was detecting.
let lastContactSuffix = "";
let lastScriptErrorMs = -Infinity;

/** Long-poll the status, and fetch the site and the current alarms if they have changed. */
async function fetchState() {
  const status = await getJson("status", { after: fetchedStatus?.revision });
  const hasSiteChanged = status.site_revision !== fetchedStatus?.site_revision;
  setSampleTime(status.sample_time_s ?? (parseUtc(status.time) || Date.now() / 1000));
  if (hasSiteChanged) {
    Object.assign(site, await getJson("site"));
    setTimeZone(site.time_zone, site.utc_offset);
    await refreshOperator();
    shouldResetPanels = true;
  }
  if (hasSiteChanged || status.revision !== fetchedStatus?.revision) {
    const response = await getJson("alarms", { only: "current", limit: MAX_CURRENT_ALARMS });
    liveState.currentAlarms = response.alarms;
    liveState.unacknowledgedCount = response.unacknowledged;
    alarmPanelsDueMs = 0;
  }
  liveState.status = status;
  fetchedStatus = status;
}

/** Poll the daemon, and report whether it is reachable and detecting. */
async function pollDaemon() {
  try {
    await fetchState();
  } catch (error) {
    fetchedStatus = null;
    if (error instanceof ApiError && error.status === HTTP_UNAUTHORISED) {
      showSignedOut();
      return;
    }
    setProblem(
      "connection",
      `NO CONNECTION TO THE DAEMON${lastContactSuffix}. ` +
        `Alarms are not being shown (${error.message}). Reconnecting…`,
    );
    return;
  }
  const { online, time } = liveState.status;
  setProblem("connection", online ? "" : "THE DAEMON IS NOT DETECTING. Nothing is being watched.");
  if (online && time) lastContactSuffix = ` since ${formatTime(parseUtc(time))}`;
}

async function pollAndRender() {
  await completeSignOut();
  if (!isSignedOut()) await pollDaemon();
  if (isSignedOut()) fetchedStatus = null;
  if (performance.now() - lastScriptErrorMs > SCRIPT_ERROR_DISPLAY_MS) setProblem("script", "");
  updateSiren();
  resetWatchdog();
  renderBanners();
  if (isSignedOut()) return;
  renderHeader();
  if (fetchedStatus) renderStatusPanels();
}

function renderStatusPanels() {
  if (shouldResetPanels) resetPanels();
  const otherSitesJson = JSON.stringify(liveState.status.other_sites);
  if (otherSitesJson !== renderedOtherSitesJson) {
    renderedOtherSitesJson = otherSitesJson;
    renderSiteLinks();
    renderAlarmRows();
  }
  renderHealth();
  renderZones();
  renderPermits();
  renderListDialog();
}

/** Reset every panel that depends on the site. */
function resetPanels() {
  getElement("site-name").textContent = site.name;
  invalidateWaterfallData();
  resetMap();
  resetSensorPanel();
  resetAlarmFilters();
  if (site.channels && site.channels !== viewedChannelCount) {
    viewedChannelCount = site.channels;
    updateView({ firstChannel: 0, stopChannel: site.channels });
  }
  restoreViewFromUrl();
  shouldResetPanels = false;
}

async function refreshAlarmPanels() {
  if (!fetchedStatus || performance.now() < alarmPanelsDueMs) return;
  alarmPanelsDueMs = Infinity;
  const requests = [refreshAlarmList(), refreshAlarmDetail(), refreshAnnotations()];
  const results = await Promise.allSettled(requests);
  if (results.some(({ status }) => status === "rejected")) {
    alarmPanelsDueMs = Math.min(alarmPanelsDueMs, performance.now() + RETRY_INTERVAL_MS);
  }
}

async function refreshVisiblePanels() {
  if (isSignedOut() || document.hidden) return;
  updateAlarmListButtons();
  drawMap();
  await refreshWaterfall();
}

function handleScriptError(message) {
  lastScriptErrorMs = performance.now();
  setProblem("script", `THIS PAGE HAS FAILED. Reload it (${message}).`);
  renderBanners();
}

addEventListener("error", (event) => handleScriptError(event.message));
addEventListener("unhandledrejection", (event) => handleScriptError(event.reason?.message));
// The zone list is rendered only while it is visible, so a change of tab must render it.
document.querySelector("nav").addEventListener("click", () => {
  if (liveState.status) renderZones();
});

runPeriodically(STATUS_INTERVAL_MS, pollAndRender);
runPeriodically(SIREN_INTERVAL_MS, async () => updateSiren());
runPeriodically(ALARM_PANELS_INTERVAL_MS, refreshAlarmPanels);
runPeriodically(HISTORY_INTERVAL_MS, refreshWaterfallHistory);
runPeriodically(SENSORS_INTERVAL_MS, refreshSensorPanel);
runPeriodically(WATERFALL_INTERVAL_MS, refreshVisiblePanels);
runPeriodically(EVIDENCE_INTERVAL_MS, refreshEvidence);
