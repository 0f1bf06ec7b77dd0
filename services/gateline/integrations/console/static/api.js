// The client for the console's JSON API. Every failure becomes an Error whose message can be shown.

import { getSessionToken } from "./session.js";

const READ_TIMEOUT_MS = 20_000;

/** Omits empty parameters. */
export function formatQuery(parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

const createError = (text, status) =>
  Object.assign(new Error(text[0].toUpperCase() + text.slice(1).replace(/\.?$/, ".")), { status });

async function sendRequest(path, { method = "GET", body, signal }, readBody) {
  const token = getSessionToken();
  let response;
  try {
    response = await fetch(`console/api/${path}`, {
      method,
      signal,
      headers: { "x-gateline-session": token, "content-type": "application/json" },
      body: body && JSON.stringify(body),
    });
    if (response.ok) return await readBody(response);
  } catch {
    throw createError("The server did not answer");
  }
  if (response.status === 401 && token === getSessionToken() && method + path !== "POSTsession")
    dispatchEvent(new CustomEvent("signed-out", { detail: response.headers.get("x-gateline-renewal") }));
  const problem = await response.json().catch(() => null);
  const hasMessage = typeof problem?.error === "string" && problem.error;
  throw createError(hasMessage || `The server failed with status ${response.status}`, response.status);
}

export function requestApi(path, options = {}) {
  const signals = [options.signal, !options.method && AbortSignal.timeout(READ_TIMEOUT_MS)].filter(Boolean);
  return sendRequest(path, { ...options, signal: AbortSignal.any(signals) }, (response) => response.json());
}

/** A plain link could not send the session's header. */
export async function downloadFile(path, fileName) {
  const url = URL.createObjectURL(await sendRequest(path, {}, (response) => response.blob()));
  Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
