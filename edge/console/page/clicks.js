// Prevents a double click from performing two actions.

/** @type {?Element} The control or element on which the current series of clicks started. */
let firstClickTarget = null;

/**
 * Wrap an asynchronous event handler, so that an event is ignored while an earlier one is handled.
 *
 * @param {(event: Event) => Promise<unknown>} handleEvent
 * @returns {(event: Event) => Promise<void>} It also prevents the event's default action.
 */
export function createExclusiveHandler(handleEvent) {
  let isRunning = false;
  return async (event) => {
    event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    try {
      await handleEvent(event);
    } finally {
      isRunning = false;
    }
  };
}

/** Discard a repeated click on a button that has taken the position of the one first clicked. */
function discardMisdirectedClick(event) {
  const button = event.target.closest?.("button");
  if (event.detail === 1) firstClickTarget = button;
  if (event.detail > 1 && button && button !== firstClickTarget) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", discardMisdirectedClick, { capture: true });
