// Stores the view in the URL's fragment, so that it survives a reload and can be sent as a link.
import { site } from "./state.js";
import { formatUtc, parseUtc } from "./time.js";
import { DURATIONS_S, addViewListener, updateView, view } from "./view.js";

// Browsers limit the rate of changes to the URL.
const MIN_WRITE_INTERVAL_MS = 350;
const DEFAULT_DURATION_S = view.durationS;

let isRestored = false;
let writeTimerId = null;

/** Apply the URL's view. Only the first call at which the site has channels has an effect. */
export function restoreViewFromUrl() {
  if (isRestored || !site.channels) return;
  isRestored = true;
  applyFragment();
}

function applyFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const readNumber = (name) => Number(parameters.get(name));
  const hasRange = readNumber("first") < readNumber("stop") && readNumber("first") >= 0;
  updateView({
    firstChannel: hasRange ? Math.min(readNumber("first"), site.channels) : 0,
    stopChannel: hasRange ? Math.min(readNumber("stop"), site.channels) : site.channels,
    durationS: DURATIONS_S.find((value) => value === readNumber("seconds")) ?? DEFAULT_DURATION_S,
    untilS: parseUtc(parameters.get("until")) || null,
    layer: parameters.get("layer") === "scores" ? "scores" : "image",
  });
}

function buildFragment() {
  const parameters = new URLSearchParams();
  if (view.stopChannel - view.firstChannel < site.channels) {
    parameters.set("first", view.firstChannel.toFixed(1));
    parameters.set("stop", view.stopChannel.toFixed(1));
  }
  if (view.durationS !== DEFAULT_DURATION_S) parameters.set("seconds", view.durationS);
  if (view.untilS !== null) parameters.set("until", formatUtc(view.untilS));
  if (view.layer !== "image") parameters.set("layer", view.layer);
  return parameters.size ? `#${parameters}` : "";
}

/** Write the view now, or else at the end of the interval that the previous write started. */
function writeFragment() {
  if (!isRestored || writeTimerId !== null || buildFragment() === location.hash) return;
  history.replaceState(null, "", `${location.pathname}${location.search}${buildFragment()}`);
  writeTimerId = setTimeout(() => {
    writeTimerId = null;
    writeFragment();
  }, MIN_WRITE_INTERVAL_MS);
}

addViewListener(writeFragment);
addEventListener("hashchange", applyFragment);
