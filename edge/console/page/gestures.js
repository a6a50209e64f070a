// Converts wheel, drag, pinch and keyboard input on a canvas into callbacks.
//
// The waterfall and the map share it. Positions are reported in plot units (see plot.js), so that
// the callbacks can pass them directly to a `Plot`.
import { getPixelsPerUnit } from "./plot.js";

/**
 * A pointer position in plot units, measured from the top left corner of the canvas.
 *
 * @typedef {{x: number, y: number}} Pointer
 */

const WHEEL_ZOOM_FACTOR = 1.3;

/** Get the distance between two pointers, or 1 if they coincide, so that it can be a divisor. */
function getPinchDistance(pointer, otherPointer) {
  return Math.hypot(pointer.x - otherPointer.x, pointer.y - otherPointer.y) || 1;
}

/**
 * Listen for keys while a canvas has the focus.
 *
 * @param {HTMLCanvasElement} canvas
 * @param {Record<string, () => void>} actions By `KeyboardEvent.key`. "=" counts as "+".
 */
export function addKeyActions(canvas, actions) {
  canvas.onkeydown = (event) => {
    const action = actions[event.key === "=" ? "+" : event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  };
}

/**
 * Listen for gestures on a canvas.
 *
 * @param {HTMLCanvasElement} canvas
 * @param {object} handlers
 * @param {(factor: number, anchor: Pointer) => void} handlers.onZoom Called for the wheel and for a
 *   pinch. A factor below 1 zooms in, and `anchor` is the position that must not move.
 * @param {(pointer: Pointer, previous: Pointer, start: Pointer) => void} handlers.onDrag Called for
 *   each movement of a single pressed pointer.
 * @param {(pointer: Pointer, start: Pointer) => void} [handlers.onRelease] Called when a drag or a
 *   click ends.
 */
export function addGestureListeners(canvas, { onZoom, onDrag, onRelease }) {
  // The latest position of each pressed pointer, by pointer id.
  const pressedPointers = new Map();
  // The position at which the drag started. It is null if there is no drag, as during a pinch.
  let dragStart = null;

  function locatePointer(event) {
    const bounds = canvas.getBoundingClientRect();
    const pixelsPerUnit = getPixelsPerUnit();
    return {
      x: (event.clientX - bounds.left) / pixelsPerUnit,
      y: (event.clientY - bounds.top) / pixelsPerUnit,
    };
  }

  function handleWheel(event) {
    event.preventDefault();
    if (event.deltaY) onZoom(WHEEL_ZOOM_FACTOR ** Math.sign(event.deltaY), locatePointer(event));
  }

  canvas.addEventListener("wheel", handleWheel, { passive: false });
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    const pointer = locatePointer(event);
    pressedPointers.set(event.pointerId, pointer);
    dragStart = pressedPointers.size === 1 ? pointer : null;
  };
  canvas.onpointermove = (event) => {
    const previous = pressedPointers.get(event.pointerId);
    if (!previous) return;
    const pointer = locatePointer(event);
    pressedPointers.set(event.pointerId, pointer);
    const anchor = [...pressedPointers.values()].find((candidate) => candidate !== pointer);
    if (anchor) {
      onZoom(getPinchDistance(previous, anchor) / getPinchDistance(pointer, anchor), anchor);
    } else if (dragStart) {
      onDrag(pointer, previous, dragStart);
    }
  };
  canvas.onlostpointercapture = (event) => {
    if (dragStart) onRelease?.(pressedPointers.get(event.pointerId), dragStart);
    pressedPointers.delete(event.pointerId);
    dragStart = null;
  };
}
