// Signing in and out, and the operator's name, which the daemon records with each change.
//
// One dialog serves both purposes. It asks for the token only while the page is signed out.
import { getJson, postJson } from "./api.js";
import { getElement } from "./dom.js";
import { setProblem } from "./siren.js";
import { liveState } from "./state.js";

const dialog = getElement("login");
const form = dialog.querySelector("form");
const operatorButton = getElement("operator");
let hasLoadedSiteData = false;

/**
 * Test whether the page is waiting for the operator to sign in.
 *
 * @returns {boolean}
 */
export function isSignedOut() {
  return document.body.classList.contains("signed-out");
}

/**
 * Fetch the session, and update the operator's name and the sign-out button in the header.
 *
 * @returns {Promise<void>}
 */
export async function refreshOperator() {
  const session = await getJson("session");
  hasLoadedSiteData = true;
  if (session.signed_in) localStorage.isSignedIn = "true";
  document.body.dataset.role = session.role;
  getElement("sign-out").hidden = !session.signed_in;
  operatorButton.disabled = Boolean(session.operator);
  operatorButton.textContent = session.operator || localStorage.operator || "Your name…";
}

/** Hide the site's data, and ask the operator to sign in. An unexpected sign-out also sounds. */
export function showSignedOut() {
  if (hasLoadedSiteData || localStorage.isSignedIn) {
    setProblem("connection", "SIGNED OUT. Alarms are not being shown.");
  }
  hideSiteData();
}

/**
 * End the session on the daemon, if the operator has signed out and that has not been done yet.
 *
 * The request is stored in the browser, so that the session cannot resume after an outage.
 *
 * @returns {Promise<void>}
 */
export async function completeSignOut() {
  if (!localStorage.isSignOutPending) return;
  if (!isSignedOut()) hideSiteData();
  // An operator who has signed out expects no further alerts.
  liveState.status = null;
  setProblem("connection", "");
  try {
    await postJson("logout");
  } catch {
    return;
  }
  delete localStorage.isSignOutPending;
  // Reloading discards all of the site's data.
  location.reload();
}

function hideSiteData() {
  for (const openDialog of document.querySelectorAll("dialog[open]")) openDialog.close();
  document.body.classList.add("signed-out");
  document.title = "✕ Signed out";
  openLoginDialog("Sign in. Alarms are not shown until you do");
}

function openLoginDialog(title) {
  getElement("login-title").textContent = title;
  getElement("token-field").hidden = !isSignedOut();
  form.elements.operator.value = localStorage.operator ?? "";
  dialog.showModal();
}

async function submitLogin(event) {
  event.preventDefault();
  localStorage.operator = form.elements.operator.value.trim();
  try {
    if (isSignedOut()) await postJson("login", { token: form.elements.token.value });
    delete localStorage.isSignOutPending;
    await refreshOperator();
  } catch (error) {
    form.querySelector("p").textContent = error.message;
    return;
  } finally {
    form.elements.token.value = "";
  }
  document.body.classList.remove("signed-out");
  dialog.close();
}

function signOut() {
  localStorage.isSignOutPending = "true";
  delete localStorage.isSignedIn;
  delete localStorage.operator;
  sessionStorage.clear();
  hideSiteData();
}

form.onsubmit = submitLogin;
dialog.onclose = () => {
  if (isSignedOut() && !dialog.open) dialog.showModal();
};
operatorButton.onclick = () => openLoginDialog("Who is on watch?");
getElement("sign-out").onclick = signOut;
