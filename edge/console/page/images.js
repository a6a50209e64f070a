// Converts the API's images into off-screen canvases that a plot can draw.
//
// The daemon sends one byte for each pixel to keep responses small, and the page applies a palette.
/** @import { EncodedImage } from "./api-types.js" */
import { PALETTES } from "./colours.js";

/**
 * Create a transparent canvas that is not attached to the document.
 *
 * @param {number} width In pixels.
 * @param {number} height In pixels.
 * @returns {HTMLCanvasElement}
 */
export function createCanvas(width, height) {
  const canvas = document.createElement("canvas");
  canvas.width = width;
  canvas.height = height;
  return canvas;
}

/**
 * Map pixel values to colours.
 *
 * @param {Uint8Array} pixelValues Shape (height, width), flattened in row-major order.
 * @param {number} width In pixels.
 * @param {Uint32Array} palette One of `PALETTES`.
 * @returns {HTMLCanvasElement}
 */
export function applyPalette(pixelValues, width, palette) {
  const imageData = new ImageData(width, pixelValues.length / width);
  const rgbaPixels = new Uint32Array(imageData.data.buffer);
  for (let i = 0; i < pixelValues.length; i++) rgbaPixels[i] = palette[pixelValues[i]];
  const canvas = createCanvas(width, imageData.height);
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  return canvas;
}

/**
 * Decode the pixel values of an image from the API.
 *
 * @param {EncodedImage} image
 * @returns {Uint8Array} Shape (height, width), flattened in row-major order.
 */
export function decodePixels({ bytes }) {
  return Uint8Array.from(atob(bytes), (character) => character.charCodeAt(0));
}

/**
 * Decode an image from the API, and map its pixel values to colours.
 *
 * @param {EncodedImage} image
 * @param {Uint32Array} [palette] One of `PALETTES`. The default is the level palette.
 * @returns {HTMLCanvasElement}
 */
export function decodeImage(image, palette = PALETTES.image) {
  return applyPalette(decodePixels(image), image.width, palette);
}

/**
 * Reduce an image to at most `maxHeight` rows, each of which is the maximum of those it replaces.
 *
 * @param {Uint8Array} pixelValues Shape (height, width), flattened in row-major order.
 * @param {number} width In pixels.
 * @param {number} maxHeight In pixels, and at least 1.
 * @returns {Uint8Array}
 */
export function poolRows(pixelValues, width, maxHeight) {
  const height = pixelValues.length / width;
  if (height <= maxHeight) return pixelValues;
  const pooledValues = new Uint8Array(width * maxHeight);
  for (let row = 0; row < height; row++) {
    const pooledOffset = width * Math.floor((row * maxHeight) / height);
    for (let column = 0; column < width; column++) {
      const index = pooledOffset + column;
      pooledValues[index] = Math.max(pooledValues[index], pixelValues[row * width + column]);
    }
  }
  return pooledValues;
}
