// A small 2D plotting class for canvases, which lets the page work without an external library.
//
// There are two coordinate systems. Data coordinates are the values on the axes, such as channels
// and seconds. Canvas coordinates run right and down from the top left corner, in plot units. One
// plot unit is 1/16 rem, so that plots scale with the rest of the page.
import { COLOURS } from "./colours.js";
import { createCanvas } from "./images.js";
import { clampValue, computeTicks } from "./numeric.js";

/**
 * A position [x, y] in canvas coordinates.
 *
 * @typedef {number[]} Point
 */

/**
 * A rectangle in canvas coordinates, whose top left corner is at `x` and `y`.
 *
 * @typedef {{x: number, y: number, width: number, height: number}} Box
 */

/**
 * @typedef {object} LineStyle
 * @property {string} colour A CSS colour.
 * @property {number} [width] In plot units. The default is 1.
 * @property {number[]} [dashes] Alternating dash and gap lengths. The default is a solid line.
 */

export const UNITS_PER_REM = 16;

// These lengths are in plot units.
const DEFAULT_MARGINS = { left: 62, right: 12, top: 8, bottom: 24 };
const MIN_X_TICK_SPACING = 90;
const MIN_Y_TICK_SPACING = 36;
const TAG_HEIGHT = 20;
const TAG_PADDING = 5;
const HATCH_TILE_SIZE = 10;

const ENVELOPE_FULL_SCALE = 100;
const HATCH_TILE = createHatchTile();

function createHatchTile() {
  const tile = createCanvas(HATCH_TILE_SIZE, HATCH_TILE_SIZE);
  const context = tile.getContext("2d");
  context.fillStyle = "#34373c";
  context.fillRect(0, 0, HATCH_TILE_SIZE, HATCH_TILE_SIZE);
  context.fillStyle = "#6b6446";
  for (let x = 0; x < HATCH_TILE_SIZE; x++) context.fillRect(x, HATCH_TILE_SIZE - 1 - x, 2, 1);
  return tile;
}

/**
 * Test whether a box, extended on each side by `margin`, contains a point.
 *
 * @param {Box} box
 * @param {Point} point
 * @param {number} [margin] In plot units.
 * @returns {boolean}
 */
export function containsPoint(box, [x, y], margin = 0) {
  return hasOverlap(box, { x: x - margin, y: y - margin, width: 2 * margin, height: 2 * margin });
}

/**
 * Test whether two boxes overlap.
 *
 * @param {Box} box
 * @param {Box} otherBox
 * @returns {boolean}
 */
export function hasOverlap(box, otherBox) {
  return (
    box.x < otherBox.x + otherBox.width &&
    otherBox.x < box.x + box.width &&
    box.y < otherBox.y + otherBox.height &&
    otherBox.y < box.y + box.height
  );
}

/**
 * Get the size of one plot unit, which depends on the root font size.
 *
 * @returns {number} The size in CSS pixels.
 */
export function getPixelsPerUnit() {
  return parseFloat(getComputedStyle(document.documentElement).fontSize) / UNITS_PER_REM;
}

/**
 * One drawing of a canvas. Create a new instance for each redraw.
 *
 * `left`, `top`, `width` and `height` describe the data area, which is the canvas without its
 * margins. They are in plot units, as are `canvasWidth` and `canvasHeight`.
 */
export class Plot {
  /** @type {Box[]} */
  #reservedBoxes = [];

  /**
   * Clear a canvas, and match its resolution to its displayed size.
   *
   * @param {HTMLCanvasElement} canvas
   * @param {object} options
   * @param {number[]} options.xRange The data values at the left and right edges of the data area.
   * @param {number[]} options.yRange The data values at its bottom and top edges.
   * @param {Partial<typeof DEFAULT_MARGINS>} [options.margins] In plot units.
   */
  constructor(canvas, { xRange, yRange, margins = {} }) {
    const { left, right, top, bottom } = { ...DEFAULT_MARGINS, ...margins };
    const pixelsPerUnit = getPixelsPerUnit();
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    this.xRange = xRange;
    this.yRange = yRange;
    this.canvasWidth = canvas.clientWidth / pixelsPerUnit;
    this.canvasHeight = canvas.clientHeight / pixelsPerUnit;
    this.left = left;
    this.top = top;
    this.width = this.canvasWidth - left - right;
    this.height = this.canvasHeight - top - bottom;
    /** The size of the data area in whole device pixels, which is the largest useful image. */
    this.pixelWidth = Math.floor(this.width * pixelsPerUnit * devicePixelRatio);
    this.pixelHeight = Math.floor(this.height * pixelsPerUnit * devicePixelRatio);
    this.context = canvas.getContext("2d");
    this.context.scale(pixelsPerUnit * devicePixelRatio, pixelsPerUnit * devicePixelRatio);
    this.context.font = "14px system-ui, sans-serif";
    this.context.textBaseline = "middle";
    this.context.imageSmoothingEnabled = false;
  }

  /** Convert a value on the x axis to a canvas coordinate. */
  toCanvasX(value) {
    const [leftValue, rightValue] = this.xRange;
    return this.left + (this.width * (value - leftValue)) / (rightValue - leftValue);
  }

  /** Convert a value on the y axis to a canvas coordinate. */
  toCanvasY(value) {
    const [bottomValue, topValue] = this.yRange;
    return this.top + (this.height * (topValue - value)) / (topValue - bottomValue);
  }

  /** Convert a canvas coordinate to a value on the x axis. */
  toDataX(x) {
    const [leftValue, rightValue] = this.xRange;
    return leftValue + ((x - this.left) / this.width) * (rightValue - leftValue);
  }

  /** Convert a canvas coordinate to a value on the y axis. */
  toDataY(y) {
    const [bottomValue, topValue] = this.yRange;
    return topValue - ((y - this.top) / this.height) * (topValue - bottomValue);
  }

  /** Get the width of a text in plot units. */
  measureText(text) {
    return this.context.measureText(text).width;
  }

  /**
   * Convert a region in data coordinates to a box that is at least one plot unit wide and high.
   *
   * @param {number[]} xRange The values at the left and right edges.
   * @param {number[]} yRange The values at the bottom and top edges.
   * @returns {Box}
   */
  getBox([leftValue, rightValue], [bottomValue, topValue]) {
    const x = this.toCanvasX(leftValue);
    const y = this.toCanvasY(topValue);
    const width = Math.max(1, this.toCanvasX(rightValue) - x);
    const height = Math.max(1, this.toCanvasY(bottomValue) - y);
    return { x, y, width, height };
  }

  /** Get the box that covers the whole data area. */
  getDataAreaBox() {
    return this.getBox(this.xRange, this.yRange);
  }

  /**
   * Reserve a box for a label, unless it overlaps a box that is already reserved.
   *
   * @param {Box} box
   * @returns {boolean} Whether the box was reserved.
   */
  reserveBox(box) {
    const isFree = !this.#reservedBoxes.some((reservedBox) => hasOverlap(box, reservedBox));
    if (isFree) this.#reservedBoxes.push(box);
    return isFree;
  }

  /**
   * Fill a box with a colour or a pattern.
   *
   * @param {Box} box
   * @param {string | CanvasPattern} fillStyle
   */
  fillBox({ x, y, width, height }, fillStyle) {
    this.context.fillStyle = fillStyle;
    this.context.fillRect(x, y, width, height);
  }

  /**
   * Fill a box with hatching, which marks an unmonitored region in every plot.
   *
   * @param {Box} box
   */
  hatchBox(box) {
    this.fillBox(box, this.context.createPattern(HATCH_TILE, "repeat"));
  }

  /**
   * Draw the outline of a box.
   *
   * @param {Box} box
   * @param {LineStyle} style
   */
  strokeBox({ x, y, width, height }, style) {
    const corners = [
      [x, y],
      [x + width, y],
      [x + width, y + height],
      [x, y + height],
    ];
    this.drawLine([...corners, corners[0]], style);
  }

  /** Call `drawContent`, and clip everything that it draws to the data area. */
  drawClipped(drawContent) {
    this.context.save();
    this.context.beginPath();
    this.context.rect(this.left, this.top, this.width, this.height);
    this.context.clip();
    drawContent();
    this.context.restore();
  }

  /** Draw an off-screen canvas, scaled to fill the data area. */
  drawImage(image) {
    this.context.drawImage(image, this.left, this.top, this.width, this.height);
  }

  /**
   * Draw one line of text.
   *
   * @param {string} text
   * @param {Point} point The anchor, on which the text is centred vertically.
   * @param {{align?: CanvasTextAlign, colour?: string}} [style]
   */
  drawText(text, [x, y], { align = "left", colour = COLOURS.muted } = {}) {
    this.context.textAlign = align;
    this.context.fillStyle = colour;
    this.context.fillText(text, x, y);
  }

  /**
   * Draw a text on a filled box, unless that would overlap a reserved box.
   *
   * @param {string} text
   * @param {Point} point The middle of the left edge, which is shifted to fit in the data area.
   * @param {string} [backgroundColour]
   * @returns {?Box} The tag's box, or null if it was not drawn.
   */
  drawTag(text, [x, y], backgroundColour = COLOURS.alarm) {
    const width = this.measureText(text) + 2 * TAG_PADDING;
    const leftX = clampValue(x, this.left, this.left + this.width - width);
    const box = { x: leftX, y: y - TAG_HEIGHT / 2, width, height: TAG_HEIGHT };
    if (!this.reserveBox(box)) return null;
    this.fillBox(box, backgroundColour);
    this.drawText(text, [leftX + TAG_PADDING, y], { colour: COLOURS.background });
    return box;
  }

  /**
   * Draw a polyline.
   *
   * @param {Point[]} points
   * @param {LineStyle} style
   */
  drawLine(points, { colour, width = 1, dashes = [] }) {
    this.context.strokeStyle = colour;
    this.context.lineWidth = width;
    this.context.lineJoin = "round";
    this.context.setLineDash(dashes);
    this.context.beginPath();
    for (const [x, y] of points) this.context.lineTo(x, y);
    this.context.stroke();
    this.context.setLineDash([]);
  }

  /**
   * Draw a straight line between two points.
   *
   * @param {Point} start
   * @param {Point} end
   * @param {LineStyle} style
   */
  drawSegment(start, end, style) {
    this.drawLine([start, end], style);
  }

  /**
   * Draw a vertical line across the data area.
   *
   * @param {number} value The value on the x axis.
   * @param {LineStyle} style
   */
  drawVerticalLine(value, style) {
    const x = this.toCanvasX(value);
    this.drawSegment([x, this.top], [x, this.top + this.height], style);
  }

  /**
   * Draw ticks and their labels below the data area. A tick whose label would overlap is omitted.
   *
   * @param {(value: number) => string} formatTick
   * @param {number[]} [tickValues] In data coordinates.
   */
  drawXAxis(formatTick, tickValues = computeTicks(this.xRange, this.width / MIN_X_TICK_SPACING)) {
    const axisY = this.top + this.height;
    for (const value of tickValues) {
      const text = formatTick(value);
      const tickX = this.toCanvasX(value);
      const halfWidth = this.measureText(text) / 2;
      const textX = clampValue(tickX, halfWidth, this.canvasWidth - halfWidth);
      const box = { x: textX - halfWidth - 5, y: axisY + 6, width: 2 * halfWidth + 10, height: 16 };
      if (!this.reserveBox(box)) continue;
      this.drawSegment([tickX, axisY], [tickX, axisY + 5], { colour: COLOURS.muted });
      this.drawText(text, [textX, axisY + 15], { align: "center" });
    }
  }

  /**
   * Draw tick labels to the left of the data area.
   *
   * @param {(value: number) => string} formatTick
   * @param {number[]} [tickValues] In data coordinates.
   */
  drawYAxis(formatTick, tickValues = computeTicks(this.yRange, this.height / MIN_Y_TICK_SPACING)) {
    for (const value of tickValues) {
      this.drawText(formatTick(value), [this.left - 7, this.toCanvasY(value)], { align: "right" });
    }
  }

  /**
   * Draw a waveform's filled envelope across the whole width of the data area.
   *
   * @param {number[][]} envelope Shape (2, point): the maxima and the minima, from -100 to 100.
   * @param {object} options
   * @param {number} options.centreY The canvas coordinate of the value 0.
   * @param {number} options.halfHeight The height of the value 100, in plot units.
   * @param {string} [options.colour]
   */
  drawEnvelope([maxima, minima], { centreY, halfHeight, colour = COLOURS.accent }) {
    const toPoint = (value, index) => [
      this.left + (this.width * index) / (maxima.length - 1),
      centreY - (halfHeight * value) / ENVELOPE_FULL_SCALE,
    ];
    this.drawLine([...maxima.map(toPoint), ...minima.map(toPoint).reverse()], { colour });
    this.context.fillStyle = colour;
    this.context.fill();
  }
}
