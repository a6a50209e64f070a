// The alarm list, with its filters, its pagination and the "Acknowledge in view" button.
//
// Without filters, the first page starts with every current alarm, so that newer alarms cannot push
// one onto a later page. The past alarms follow them.
/** @import { Alarm } from "./api-types.js" */
import { getStartTimeS } from "./alarm-record.js";
import { createEmptyRow, updateAlarmRow, updateOtherSiteRow } from "./alarm-row.js";
import { getJson, postJson } from "./api.js";
import { reportActionError } from "./banners.js";
import { getElement, setSelectOptions } from "./dom.js";
import { formatCount, formatIdentifier } from "./format.js";
import { listOtherSiteItems } from "./other-sites.js";
import { liveState, site } from "./state.js";
import { SECONDS_PER_DAY, formatUtc, parseInputValue, parseUtc } from "./time.js";

const PAGE_SIZE = 50;
// "Acknowledge in view" skips a row that has been visible for less than this time, because the
// operator cannot have read it.
const MIN_VISIBLE_MS = 700;

const filterForm = getElement("filters");
const listElement = getElement("alarms");
const acknowledgeButton = getElement("acknowledge-all");
const showUnlistedButton = getElement("out-of-sight");

/** @type {Alarm[]} This site's listed alarms, in display order. */
let listedAlarms = [];
// The number of them that are listed first because they are current.
let pinnedCount = 0;
// A cursor is the API's `before` parameter: a page holds alarms whose ids are lower than it. This
// stack has the cursor of each page after the first, up to the displayed page.
let pageCursors = [];
// The cursor of the next older page, or null if there is none.
let nextPageCursor = null;
// The sequence number of the latest refresh. The responses to earlier refreshes are discarded.
let latestRefreshNumber = 0;
// The `performance.now()` at which each unacknowledged row became fully visible, by alarm id.
const visibleSinceMs = new Map();

/**
 * Rebuild the filter options from the site, and restore the selected filters from the URL.
 *
 * The filters are stored in the URL, so that they survive a reload. A label or zone that the site
 * no longer has is cleared.
 */
export function resetAlarmFilters() {
  setSelectOptions(filterForm.elements.label, [
    { value: "", text: "Any label" },
    ...site.labels.map((label) => ({ value: label, text: formatIdentifier(label) })),
  ]);
  setSelectOptions(filterForm.elements.zone, [
    { value: "", text: "Any zone" },
    ...site.zones.map((zoneName) => ({ value: zoneName, text: zoneName })),
  ]);
  for (const [name, value] of new URLSearchParams(location.search)) {
    const field = filterForm.elements.namedItem(name);
    if (!field) continue;
    field.value = value;
    if (field.selectedIndex < 0) field.value = "";
  }
}

/**
 * Fetch the displayed page, and render the list. The current alarms are listed even if that fails.
 *
 * @returns {Promise<void>} Rejects if the request fails.
 */
export async function refreshAlarmList() {
  latestRefreshNumber += 1;
  const refreshNumber = latestRefreshNumber;
  const filters = readFilters();
  const filterQuery = buildFilterQuery(filters);
  const filterCount = Object.keys(filters).length;
  const search = filterCount ? `?${new URLSearchParams(filters)}` : "";
  if (search !== location.search) {
    history.replaceState(null, "", `${location.pathname}${search}${location.hash}`);
  }
  getElement("csv").href = `api/alarms.csv?${new URLSearchParams(filterQuery)}`;
  getElement("filter-count").textContent = filterCount ? `(${filterCount} on)` : "";

  // Requesting one alarm more than a page shows whether an older page exists.
  const pageQuery = { ...(filterCount ? filterQuery : { only: "past" }), limit: PAGE_SIZE + 1 };
  if (pageCursors.length) pageQuery.before = pageCursors.at(-1);
  try {
    const { alarms } = await getJson("alarms", pageQuery);
    if (refreshNumber === latestRefreshNumber) renderPage(alarms, filterCount > 0);
  } catch (error) {
    if (refreshNumber === latestRefreshNumber) renderPage([], false, error.message);
    throw error;
  }
}

/** Display `alarms`, of which there is one more than a page if an older page exists. */
function renderPage(alarms, isFiltered, errorMessage = "") {
  const isFirstPage = !pageCursors.length;
  const hasPinnedAlarms = (isFirstPage && !isFiltered) || errorMessage;
  const pinnedAlarms = hasPinnedAlarms ? liveState.currentAlarms : [];
  const pageAlarms = alarms.slice(0, PAGE_SIZE);
  const previousAlarms = listedAlarms;
  listedAlarms = [...pinnedAlarms, ...excludeAlarms(pageAlarms, pinnedAlarms)];
  pinnedCount = pinnedAlarms.length;
  nextPageCursor = alarms.length > PAGE_SIZE ? pageAlarms.at(-1).id : null;
  renderAlarmRows();

  const hasNewAlarm = excludeAlarms(listedAlarms, previousAlarms).some(
    (alarm) => !alarm.acknowledged,
  );
  if (hasNewAlarm && isFirstPage) listElement.scrollTop = 0;
  let notice = errorMessage && `Earlier alarms did not load: ${errorMessage}`;
  if (!filterForm.checkValidity()) notice ||= "A date is ignored, because it needs a full year";
  getElement("list-notice").textContent = notice;
  getElement("older").disabled = nextPageCursor === null;
  getElement("newer").disabled = isFirstPage;
  updateAlarmListButtons();
}

/**
 * Record which unacknowledged rows are visible, and update the two buttons that count alarms:
 * "Acknowledge in view", and the warning that current alarms are not listed.
 */
export function updateAlarmListButtons() {
  const visibleIds = findVisibleUnacknowledgedAlarms().map((alarm) => alarm.id);
  for (const alarmId of [...visibleSinceMs.keys()]) {
    if (!visibleIds.includes(alarmId)) visibleSinceMs.delete(alarmId);
  }
  for (const alarmId of visibleIds) {
    if (!visibleSinceMs.has(alarmId)) visibleSinceMs.set(alarmId, performance.now());
  }
  acknowledgeButton.disabled = !visibleIds.length;
  acknowledgeButton.textContent = `Acknowledge ${visibleIds.length || ""} in view`;

  const unlistedCount = excludeAlarms(liveState.currentAlarms, listedAlarms).length;
  const unlistedText = formatCount(unlistedCount, "current alarm");
  showUnlistedButton.hidden = !unlistedCount;
  showUnlistedButton.textContent = `▲ ${unlistedText} not listed. Show`;
}

function excludeAlarms(alarms, excludedAlarms) {
  const excludedIds = new Set(excludedAlarms.map((alarm) => alarm.id));
  return alarms.filter((alarm) => !excludedIds.has(alarm.id));
}

/**
 * Read the filter fields that are neither empty nor invalid.
 *
 * @returns {Record<string, any>} The values, by field name.
 */
function readFilters() {
  const entries = [...new FormData(filterForm)];
  const isUsable = ([name, value]) => value && filterForm.elements[name].validity.valid;
  return Object.fromEntries(entries.filter(isUsable));
}

/**
 * Convert filters to API parameters. The `since` and `until` dates are both inclusive.
 *
 * @param {Record<string, any>} filters
 */
function buildFilterQuery({ since, until, ...otherFilters }) {
  const query = { ...otherFilters };
  if (since) query.since = getMidnightUtc(since, 0);
  if (until) query.until = getMidnightUtc(until, 1);
  return query;
}

/** Get the UTC timestamp at which the day `dayOffset` days after `date` starts at the site. */
function getMidnightUtc(date, dayOffset) {
  const shiftedTimestamp = formatUtc(parseUtc(date) + dayOffset * SECONDS_PER_DAY);
  const shiftedDate = shiftedTimestamp.slice(0, "YYYY-MM-DD".length);
  return formatUtc(parseInputValue(`${shiftedDate}T00:00`));
}

/**
 * Make the rows match the listed alarms and the other sites' items, and reuse the existing rows.
 *
 * The other sites' items are never filtered. They are merged by time with the current alarms.
 */
export function renderAlarmRows() {
  const entries = listedAlarms.map((alarm) => ({
    id: `alarm-${alarm.id}`,
    timeS: getStartTimeS(alarm),
    updateRow: (row) => updateAlarmRow(row, alarm),
  }));
  let leadingCount = pinnedCount;
  for (const item of listOtherSiteItems()) {
    const index = entries.slice(0, leadingCount).findIndex(({ timeS }) => timeS < item.timeS);
    entries.splice(index < 0 ? leadingCount : index, 0, {
      id: `site-${encodeURIComponent(item.key)}`,
      timeS: item.timeS,
      updateRow: (row) => updateOtherSiteRow(row, item),
    });
    leadingCount += 1;
  }

  const rowsByButtonId = new Map([...listElement.children].map((row) => [row.firstChild.id, row]));
  for (const [index, { id, updateRow }] of entries.entries()) {
    const row = rowsByButtonId.get(id) ?? createEmptyRow();
    row.firstChild.id = id;
    updateRow(row);
    const rowAtIndex = listElement.children[index];
    if (rowAtIndex !== row) listElement.insertBefore(row, rowAtIndex);
  }
  while (listElement.children.length > entries.length) listElement.lastChild.remove();
}

/** Find the unacknowledged alarms whose rows are entirely on the screen, to within one pixel. */
function findVisibleUnacknowledgedAlarms() {
  const listBounds = listElement.getBoundingClientRect();
  if (!listBounds.height) return [];
  return listedAlarms.filter((alarm) => {
    if (alarm.acknowledged) return false;
    const rowBounds = getElement(`alarm-${alarm.id}`).getBoundingClientRect();
    return rowBounds.top >= listBounds.top - 1 && rowBounds.bottom <= listBounds.bottom + 1;
  });
}

function loadPage() {
  listElement.scrollTop = 0;
  // The list displays the failure.
  refreshAlarmList().catch(console.warn);
}

function showFirstPage() {
  pageCursors = [];
  loadPage();
}

function showOlderPage() {
  // A second click before the page has loaded must not push the same cursor again.
  if (nextPageCursor !== pageCursors.at(-1)) pageCursors.push(nextPageCursor);
  loadPage();
}

function showNewerPage() {
  pageCursors.pop();
  loadPage();
}

function clearFilters() {
  filterForm.reset();
  showFirstPage();
}

function acknowledgeVisibleAlarms(event) {
  // The second click of a double click was aimed at the rows that the first click acknowledged,
  // and not at the rows that have replaced them.
  if (event.detail > 1) return;
  const alarmIds = [...visibleSinceMs]
    .filter(([, sinceMs]) => performance.now() - sinceMs > MIN_VISIBLE_MS)
    .map(([alarmId]) => alarmId);
  if (!alarmIds.length) return;
  reportActionError("Not acknowledged", postJson("acknowledge", { ids: alarmIds }));
}

filterForm.onchange = showFirstPage;
filterForm.onsubmit = (event) => event.preventDefault();
getElement("clear-filters").onclick = clearFilters;
showUnlistedButton.onclick = clearFilters;
getElement("older").onclick = showOlderPage;
getElement("newer").onclick = showNewerPage;
listElement.onscroll = updateAlarmListButtons;
acknowledgeButton.onclick = acknowledgeVisibleAlarms;
