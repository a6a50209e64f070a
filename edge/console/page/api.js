// The client of the daemon's JSON API, which docs/console.md describes.
//
// Every request has a timeout, so that a daemon that hangs is reported as a lost connection.
import { waitForDelay } from "./timers.js";

const DEFAULT_TIMEOUT_MS = 4000;

/** An error response from the daemon, as opposed to a network failure or a timeout. */
export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status code.
   * @param {string} message The `error` field of the response.
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function sendRequest(path, fetchOptions, timeoutMs = DEFAULT_TIMEOUT_MS) {
  const controller = new AbortController();
  waitForDelay(timeoutMs).then(() => controller.abort(new Error("the daemon does not answer")));
  const response = await fetch(`api/${path}`, { signal: controller.signal, ...fetchOptions });
  const responseBody = await response.json();
  if (!response.ok) throw new ApiError(response.status, responseBody.error);
  return responseBody;
}

/**
 * Send a GET request.
 *
 * @param {string} path The path below `api/`.
 * @param {Record<string, any>} [query] The query parameters.
 * @param {number} [timeoutMs] The timeout in milliseconds.
 * @returns {Promise<any>} The decoded body. Rejects with an `ApiError` for an error response.
 */
export function getJson(path, query = {}, timeoutMs = DEFAULT_TIMEOUT_MS) {
  return sendRequest(`${path}?${new URLSearchParams(query)}`, {}, timeoutMs);
}

/**
 * Send a POST request, and add the operator's name to its body if the browser has stored one.
 *
 * @param {string} path The path below `api/`.
 * @param {object} [body] The fields of the JSON body.
 * @returns {Promise<any>} The decoded body. Rejects with an `ApiError` for an error response.
 */
export function postJson(path, body = {}) {
  const bodyWithOperator = { operator: localStorage.operator || undefined, ...body };
  return sendRequest(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(bodyWithOperator),
  });
}
