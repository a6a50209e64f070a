// Tabs, optional panels and generic dialog behaviour.
//
// style.css selects the visible panels from `body[data-tab]`. This module sets that attribute, so
// that other modules can switch panels without knowing the responsive layout.
import { getElement, renderIfChanged } from "./dom.js";

// This must match the media queries in style.css.
const NARROW_SCREEN_QUERY = matchMedia("(width < 900px), (height < 500px)");

const listDialog = getElement("choice");
/** @type {?{listItems: () => any[], createItem: (item: any) => Node}} */
let listSource = null;

const tabButtons = document.querySelectorAll("nav button");

/**
 * Test whether the window is too small to show more than one panel at a time.
 *
 * @returns {boolean}
 */
export function isNarrowScreen() {
  return NARROW_SCREEN_QUERY.matches;
}

/**
 * Select a tab.
 *
 * A narrow screen then shows only that panel. On a wide screen, the tab only chooses between the
 * alarm list and the zone list.
 *
 * @param {string} tabName The `data-tab` value of a navigation button.
 */
export function selectTab(tabName) {
  document.body.dataset.tab = tabName;
  const pressedTabName = tabName === "zones" || isNarrowScreen() ? tabName : "alarms";
  for (const button of tabButtons) button.ariaPressed = button.dataset.tab === pressedTabName;
}

/**
 * Show or hide an optional panel together with its tab.
 *
 * @param {string} tabName The `data-tab` value of the panel's navigation button.
 * @param {boolean} isAvailable Whether the site has the data that the panel displays.
 */
export function setPanelAvailable(tabName, isAvailable) {
  document.querySelector(`nav [data-tab=${tabName}]`).hidden = !isAvailable;
  getElement(`${tabName}-panel`).hidden = !isAvailable;
}

/**
 * Open the modal dialog that lists alarms, faults or labels.
 *
 * @template ItemT
 * @param {string} title
 * @param {() => ItemT[]} listItems Gives the current items, each time that the list is rendered.
 * @param {(item: ItemT) => Node} createItem Creates the `li` element of an item.
 */
export function openListDialog(title, listItems, createItem) {
  listSource = { listItems, createItem };
  getElement("choice-title").textContent = title;
  listDialog.showModal();
  renderListDialog();
}

/** Update the dialog that `openListDialog` opens, if it is open. */
export function renderListDialog() {
  if (!listDialog.open) return;
  renderIfChanged(listDialog.querySelector("ol"), listSource.listItems(), listSource.createItem);
}

/** Close the dialog that `openListDialog` opens, if it is open. */
export function closeListDialog() {
  listDialog.close();
}

for (const button of tabButtons) {
  button.onclick = () => selectTab(button.dataset.tab);
}
for (const button of document.querySelectorAll("[data-close-dialog]")) {
  button.onclick = () => button.closest("dialog").close();
}
selectTab("alarms");
