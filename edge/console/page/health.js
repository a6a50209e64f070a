// The health panel: metrics of the feed, the detector, the outputs and this page.
//
// Percentages cover only the last minute, so that a long healthy run cannot hide a current problem.
/** @import { Status } from "./api-types.js" */
import { getAlertCapabilities } from "./alerts.js";
import { createElement, getElement, renderIfChanged } from "./dom.js";
import { formatCount, formatCoverage, formatNumber } from "./format.js";
import { liveState, site } from "./state.js";

/** @typedef {{name: string, value: string, detail: string, isWarning: boolean}} Metric */

/** Display the metrics of `liveState.status`. */
export function renderHealth() {
  const { status } = liveState;
  const metrics = [
    buildFeedMetric(status),
    buildLatencyMetric(status),
    buildCoverageMetric(status),
    buildSensitivityMetric(status),
    ...buildDesensitisedMetrics(status),
    buildDataLossMetric(status),
    buildLoadMetric(status),
    buildOutputsMetric(status),
    buildPageMetric(),
    ...site.models.map(buildModelMetric),
  ];
  renderIfChanged(getElement("health"), metrics, createMetricElement);
}

/** @param {Metric} metric */
function createMetricElement({ name, value, detail, isWarning }) {
  const valueElement = createElement(
    "span",
    { className: isWarning ? "warning" : "" },
    isWarning ? `◆ ${value}` : value,
  );
  return createElement(
    "div",
    {},
    createElement("dt", {}, name),
    createElement("dd", {}, valueElement, createElement("small", {}, detail)),
  );
}

function formatPercentage(numerator, denominator = 1) {
  return denominator ? `${formatNumber((100 * numerator) / denominator, 1)}%` : "–";
}

/** @type {(status: Status) => Metric} */
function buildFeedMetric({ faults, url }) {
  if ("silent_feed" in faults || !site.has_feed) {
    return { name: "Feed", value: "Silent", detail: url, isWarning: true };
  }
  const [scheme] = url.split(":");
  return {
    name: "Feed",
    value: formatCount(site.channels, "channel"),
    detail: `${formatNumber(site.rate_hz)} Hz over ${scheme}`,
    isWarning: false,
  };
}

/** @type {(status: Status) => Metric} */
function buildLatencyMetric({ latency_s: latencyS, faults }) {
  return {
    name: "Latency",
    value: latencyS === null ? "–" : `${formatNumber(Math.max(0, latencyS))} s`,
    detail: "since the latest sample",
    isWarning: "feed_delayed" in faults,
  };
}

/** @type {(status: Status) => Metric} */
function buildCoverageMetric(status) {
  return {
    name: "Watched",
    value: formatCoverage(status.watched_share),
    detail: "of what is armed",
    isWarning: status.watched_share < 1,
  };
}

/** @type {(status: Status) => Metric} */
function buildSensitivityMetric({ commissioned, faults, sensitivity_loss_db: zoneLossesDb }) {
  const [zoneName, lossDb] = Object.entries(zoneLossesDb).reduce(
    (worst, entry) => (entry[1] > worst[1] ? entry : worst),
    ["", 0],
  );
  const reference = commissioned ? "since commissioning" : "the site is not commissioned";
  return {
    name: "Sensitivity lost",
    value: `${formatNumber(lossDb)} dB`,
    detail: zoneName ? `in ${zoneName}; ${reference}` : reference,
    isWarning: "reduced_sensitivity" in faults,
  };
}

/** @type {(status: Status) => Metric[]} */
function buildDesensitisedMetrics({ desensitised }) {
  if (!desensitised.length) return [];
  const descriptions = desensitised.map(({ cause, label, first, stop, from_m, to_m }) => {
    const location =
      from_m === null
        ? `channels ${first} to ${stop - 1}`
        : `${formatNumber(from_m)} to ${formatNumber(to_m)} m`;
    const change = cause === "raised_threshold" ? `higher ${label} threshold` : "learnt nuisance";
    return `${location}: ${change}`;
  });
  return [
    {
      name: "Desensitised",
      value: formatCount(desensitised.length, "range"),
      detail: descriptions.join("; "),
      isWarning: true,
    },
  ];
}

/** @type {(status: Status) => Metric} */
function buildDataLossMetric({ feed, recent, faults }) {
  const missedCount = recent.samples_lost + recent.samples_shed;
  const expectedCount = recent.samples + recent.samples_lost;
  return {
    name: "Lost, last minute",
    value: feed.samples_lost === null ? "Unknown" : formatPercentage(missedCount, expectedCount),
    detail: formatCount(recent.frames_bad ?? 0, "bad frame"),
    isWarning: "data_loss" in faults,
  };
}

/** @type {(status: Status) => Metric} */
function buildLoadMetric({ load, recent, faults }) {
  const gateText = `gate passes ${formatPercentage(recent.windows_passed_gate, recent.windows)}`;
  return {
    name: "Load",
    value: formatPercentage(load),
    detail: site.models.some((model) => model.has_gate) ? gateText : "of the time",
    isWarning: "overload" in faults,
  };
}

/** @type {(status: Status) => Metric} */
function buildOutputsMetric({ outputs }) {
  const outputNames = Object.keys(outputs).filter((name) => name !== "console");
  const failingNames = outputNames.filter((name) => outputs[name]);
  let value = "None";
  if (failingNames.length) value = `${failingNames.join(", ")} failing`;
  else if (outputNames.length) value = "Working";
  return {
    name: "Outputs",
    value,
    detail: outputNames.join(", "),
    isWarning: failingNames.length > 0,
  };
}

/** @returns {Metric} */
function buildPageMetric() {
  const { canPlaySound, canNotify } = getAlertCapabilities();
  return {
    name: "This page",
    value: canPlaySound ? "Sounds" : "Mute",
    detail: canNotify ? "and notifies" : "no notifications",
    isWarning: !canPlaySound,
  };
}

/** @returns {Metric} */
function buildModelMetric(model) {
  return {
    name: model.simulated ? "Model, simulation only" : "Model",
    value: model.name,
    // The id starts with the model's name and a separator, which are omitted here.
    detail: model.id.slice(model.name.length + 1),
    isWarning: false,
  };
}
