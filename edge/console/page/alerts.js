// Alerts the operator with sounds and desktop notifications.
//
// Both repeat until every alert has been acknowledged, because the operator may not be looking at
// the page. If the browser blocks either of them, this module shows a button that enables it.
import { getElement } from "./dom.js";
import { site } from "./state.js";

/**
 * @typedef {object} Alert
 * @property {string} key Identifies the alert from one update to the next.
 * @property {"alarm" | "warning" | "fault"} kind Selects the sequence of tones.
 * @property {string} message The title of the notification.
 */

const SOUND_INTERVAL_MS = 3000;
const NOTIFICATION_INTERVAL_MS = 30000;
const TONES_HZ = { alarm: [880, 1175, 880, 1175], warning: [660, 784, 660], fault: [440, 330] };
const KINDS_BY_PRIORITY = ["alarm", "warning", "fault"];
const TONE_DURATION_S = 0.2;

const audioContext = new AudioContext();
const unmuteButton = getElement("unmute");

let activeKeys = new Set();
let lastSoundMs = -Infinity;
let lastNotificationMs = -Infinity;
let notification = null;
// Browsers support notifications only on HTTPS and localhost, and some phones not at all.
let isNotificationSupported = isSecureContext && "Notification" in window;

/**
 * Replace the active alerts, and play a sound or show a notification if one is due.
 *
 * An alert whose key was absent from the previous call is signalled immediately. This module has no
 * timer, so the caller must call this function periodically for alerts to repeat.
 *
 * @param {Alert[]} alerts All active alerts.
 */
export function updateAlerts(alerts) {
  const newAlert = alerts.find(({ key }) => !activeKeys.has(key));
  activeKeys = new Set(alerts.map(({ key }) => key));
  if (alerts.length) signalAlerts(alerts, newAlert);
  else notification?.close();
  renderUnmuteButton();
}

function signalAlerts(alerts, newAlert) {
  const nowMs = performance.now();
  const getPriority = ({ kind }) => KINDS_BY_PRIORITY.indexOf(kind);
  const [topAlert] = alerts.toSorted((left, right) => getPriority(left) - getPriority(right));
  if (canPlaySound() && (newAlert || nowMs - lastSoundMs > SOUND_INTERVAL_MS)) {
    lastSoundMs = nowMs;
    playTones(TONES_HZ[topAlert.kind]);
  }
  if (newAlert || nowMs - lastNotificationMs > NOTIFICATION_INTERVAL_MS) {
    lastNotificationMs = nowMs;
    showNotification((newAlert ?? topAlert).message, alerts.length - 1);
  }
}

/**
 * Report which kinds of alert the browser currently permits.
 *
 * @returns {{canPlaySound: boolean, canNotify: boolean}}
 */
export function getAlertCapabilities() {
  return { canPlaySound: canPlaySound(), canNotify: canNotify() };
}

function canPlaySound() {
  return audioContext.state === "running";
}

function canNotify() {
  return isNotificationSupported && Notification.permission === "granted";
}

function playTones(frequenciesHz) {
  const oscillator = new OscillatorNode(audioContext, { type: "square" });
  const gainNode = new GainNode(audioContext, { gain: 0.2 });
  for (const [index, frequencyHz] of frequenciesHz.entries()) {
    const toneStartS = audioContext.currentTime + index * TONE_DURATION_S;
    oscillator.frequency.setValueAtTime(frequencyHz, toneStartS);
  }
  oscillator.connect(gainNode).connect(audioContext.destination);
  oscillator.start();
  oscillator.stop(audioContext.currentTime + frequenciesHz.length * TONE_DURATION_S);
}

function showNotification(title, otherAlertCount) {
  if (!canNotify()) return;
  const body = otherAlertCount ? `${site.name}, with ${otherAlertCount} more` : site.name;
  try {
    notification = new Notification(title, {
      body,
      tag: "dasedge",
      renotify: true,
      requireInteraction: true,
    });
    notification.onclick = () => window.focus();
  } catch {
    isNotificationSupported = false;
  }
}

function renderUnmuteButton() {
  const isMuted = !canPlaySound();
  const canRequestPermission = isNotificationSupported && Notification.permission === "default";
  unmuteButton.hidden = !isMuted && !canRequestPermission;
  unmuteButton.className = isMuted ? "blocked" : "warning";
  const text = isMuted ? "SOUND IS BLOCKED. Click to turn it on" : "Click to allow notifications";
  if (unmuteButton.textContent !== text) unmuteButton.textContent = text;
}

// A browser permits audio only after a click or a key press. Audio is resumed on release, because
// hiding the unmute button on the press would shift the layout under the pointer before the click.
for (const eventType of ["click", "keyup"]) {
  addEventListener(eventType, () => audioContext.resume());
}
unmuteButton.onclick = () => {
  if (isNotificationSupported) Notification.requestPermission();
};
// A browser does not freeze a hidden tab that holds a Web Lock, so this lock is never released.
navigator.locks?.request("dasedge", { mode: "shared" }, () => new Promise(() => {}));
