// The list of work permits, and the dialog that issues one.
/** @import { ChannelRange, Permit } from "./api-types.js" */
import { postJson } from "./api.js";
import { reportActionError } from "./banners.js";
import { createExclusiveHandler } from "./clicks.js";
import { createElement, getElement, renderIfChanged, setSelectOptions } from "./dom.js";
import { formatDistance, formatIdentifier } from "./format.js";
import { clampValue } from "./numeric.js";
import { liveState, site } from "./state.js";
import {
  WITHOUT_SECONDS,
  WITH_DATE,
  formatInputValue,
  formatTime,
  formatUtc,
  parseInputValue,
  parseUtc,
} from "./time.js";

const DEFAULT_DURATION_S = 8 * 3600;

const dialog = getElement("permit");
const form = dialog.querySelector("form");
const errorElement = form.lastElementChild;

/**
 * List the permits that are in effect now.
 *
 * @returns {Permit[]}
 */
export function listActivePermits() {
  return liveState.status?.permits.filter((permit) => permit.state === "active") ?? [];
}

/**
 * Find the channels that a permit covers. A fibre that doubles back has several ranges.
 *
 * @param {Permit} permit
 * @returns {ChannelRange[]}
 */
export function findPermitRanges(permit) {
  if (permit.zone !== null) return site.zone_runs.filter((range) => range.name === permit.zone);
  const ranges = [];
  const knots = site.positions ?? [];
  for (const [index, [endChannel, endM]] of knots.slice(1).entries()) {
    const [startChannel, startM] = knots[index];
    if (Math.max(startM, endM) < permit.from_m || Math.min(startM, endM) > permit.to_m) continue;
    // All the channels of a slack loop have one position.
    const fractions =
      startM === endM
        ? [0, 1]
        : [permit.from_m, permit.to_m].map((positionM) => (positionM - startM) / (endM - startM));
    const channels = fractions.map(
      (fraction) => startChannel + clampValue(fraction, 0, 1) * (endChannel - startChannel),
    );
    ranges.push({ first: Math.min(...channels), stop: Math.max(...channels) + 1 });
  }
  return ranges;
}

/** Display the current and the future permits above the zone list. */
export function renderPermits() {
  renderIfChanged(getElement("permits"), liveState.status.permits, createPermitItem);
}

/** @param {Permit} permit */
function createPermitItem(permit) {
  const formatBound = (time) => formatTime(parseUtc(time), { ...WITH_DATE, ...WITHOUT_SECONDS });
  const extent =
    permit.zone ?? `${formatDistance(permit.from_m)} to ${formatDistance(permit.to_m)}`;
  const author = permit.source === "operator" ? permit.operator : "the site file";
  const details = [
    permit.labels?.map(formatIdentifier).join(", ") ?? "All labels",
    `${permit.from ? `${formatBound(permit.from)} ` : ""}until ${formatBound(permit.until)}`,
    permit.reason,
    `${permit.permit}${author ? `, by ${author}` : ""}`,
  ];
  const isActive = permit.state === "active";
  const summary = createElement(
    "div",
    {},
    createElement("b", {}, `${isActive ? "⊘ Permit" : "Planned"}: ${extent}`),
    createElement(
      "small",
      { className: isActive ? "warning" : "muted" },
      details.filter(Boolean).join(" · "),
    ),
  );
  const item = createElement("li", {}, summary);
  if (permit.source === "operator") {
    const properties = { className: "needs-supervisor", onclick: () => liftPermit(permit) };
    item.append(createElement("button", properties, "Lift"));
  }
  return item;
}

function liftPermit(permit) {
  reportActionError("Not lifted", postJson(`permits/${permit.permit}/lift`));
}

function openPermitDialog() {
  form.reset();
  errorElement.textContent = "";
  const zoneOptions = site.zones.map((zoneName) => ({ value: zoneName, text: zoneName }));
  const rangeOptions = site.positions ? [{ value: "", text: "A range of the line" }] : [];
  setSelectOptions(form.elements.zone, [...rangeOptions, ...zoneOptions]);
  getElement("permit-labels").replaceChildren(...site.labels.map(createLabelCheckbox));
  const nowS = parseUtc(liveState.status.time);
  form.elements.from.value = formatInputValue(nowS);
  form.elements.until.value = formatInputValue(nowS + DEFAULT_DURATION_S);
  updateRangeFields();
  dialog.showModal();
}

function createLabelCheckbox(label) {
  const checkbox = createElement("input", { type: "checkbox", name: "labels", value: label });
  return createElement("label", {}, checkbox, formatIdentifier(label));
}

function updateRangeFields() {
  const rangeFields = getElement("permit-range");
  rangeFields.hidden = form.elements.zone.value !== "";
  rangeFields.disabled = rangeFields.hidden;
}

async function submitPermit() {
  const fields = new FormData(form);
  const labels = fields.getAll("labels");
  if (!labels.length) {
    errorElement.textContent = "Select the activities that are permitted";
    return;
  }
  const extent = fields.get("zone")
    ? { zone: fields.get("zone") }
    : { from_m: Number(fields.get("from_m")), to_m: Number(fields.get("to_m")) };
  try {
    await postJson("permits", {
      ...extent,
      labels: labels.length < site.labels.length ? labels : null,
      from: formatUtc(parseInputValue(fields.get("from"))),
      until: formatUtc(parseInputValue(fields.get("until"))),
      reason: fields.get("reason"),
    });
    dialog.close();
  } catch (error) {
    errorElement.textContent = `Not saved: ${error.message}`;
  }
}

getElement("new-permit").onclick = openPermitDialog;
form.elements.zone.onchange = updateRangeFields;
form.onsubmit = createExclusiveHandler(submitPermit);
