// The banners that report a lost daemon, a failed page and a failed action.
//
// A modal dialog covers the rest of the page and makes it inert, so the banners move into the
// dialog that is on top. Errors are shown here because `alert()` would stop the script.
import { getElement } from "./dom.js";
import { getProblemMessage, silenceProblems } from "./siren.js";

const container = getElement("banners");
const problemBanner = getElement("lost");
const errorBanner = getElement("action-error");

/** Display the current problem, if there is one, and show that the script is running. */
export function renderBanners() {
  const message = getProblemMessage();
  const textElement = problemBanner.querySelector("span");
  problemBanner.hidden = !message;
  if (textElement.textContent !== message) textElement.textContent = message;
  document.body.classList.toggle("state-unknown", Boolean(message));
  moveBannersToFront();
}

/** Restart the CSS animation that reveals the watchdog banner if the page stops polling. */
export function resetWatchdog() {
  for (const animation of getElement("watchdog").getAnimations()) animation.currentTime = 0;
}

/**
 * Wait for an operator's request, and display its error until that is dismissed or one succeeds.
 *
 * @param {string} failureText The start of the message, such as "Not lifted".
 * @param {Promise<unknown>} pendingRequest
 * @returns {Promise<void>}
 */
export async function reportActionError(failureText, pendingRequest) {
  try {
    await pendingRequest;
    errorBanner.hidden = true;
  } catch (error) {
    errorBanner.querySelector("span").textContent = `${failureText}: ${error.message}`;
    errorBanner.hidden = false;
  }
}

function moveBannersToFront() {
  // A dialog that opens over another follows it in index.html.
  const parent = [...document.querySelectorAll("dialog[open]")].at(-1) ?? document.body;
  if (container.parentElement !== parent) parent.prepend(container);
}

addEventListener("close", moveBannersToFront, { capture: true });
getElement("silence-alerts").onclick = silenceProblems;
errorBanner.querySelector("button").onclick = () => {
  errorBanner.hidden = true;
};
