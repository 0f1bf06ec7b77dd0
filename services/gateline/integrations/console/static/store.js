// Loads and refreshes the data of all pages. A page is a function that reads resources and returns nodes.
//
// A resource is identified by its URL, so a new filter is a new resource and cannot show the old one's rows.
// It is loaded when a render first reads it, and discarded when a render no longer does.

import { formatQuery, requestApi } from "./api.js";
import { getServerTime, setServerTime } from "./format.js";

const POLL_INTERVAL_MS = 1000;
const MAX_AGE_MS = 5000; // Calls leave a period, and measurements age, without a new version.
const DELAYED_AFTER_MS = 5000;

const resources = new Map();
const actions = new Map();
let [readUrls, renderApplication, version, isRenderQueued] = [new Set(), null, null, false];

export function startStore(render) {
  renderApplication = render;
  setInterval(pollStatus, POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", pollStatus);
}

export function renderNow() {
  readUrls = new Set();
  renderApplication();
  for (const [url, resource] of resources) {
    if (readUrls.has(url)) continue;
    resource.controller?.abort();
    resources.delete(url);
  }
}

export function queueRender() {
  if (isRenderQueued) return;
  isRenderQueued = true;
  queueMicrotask(() => {
    isRenderQueued = false;
    renderNow();
  });
}

/** Returns `{data, error, loadedAt}`. After a failed refresh it has both the last data and the error. */
export function readResource(path, parameters) {
  const url = path + formatQuery(parameters);
  readUrls.add(url);
  if (!resources.has(url)) {
    resources.set(url, { url });
    loadResource(resources.get(url));
  }
  return resources.get(url);
}

async function loadResource(resource) {
  resource.controller?.abort();
  const controller = new AbortController();
  Object.assign(resource, { controller, version, startedAt: performance.now() });
  const result = await requestApi(resource.url, { signal: controller.signal }).then(
    (data) => ({ data, error: null, loadedAt: getServerTime() }),
    (error) => ({ error }),
  );
  if (controller.signal.aborted) return;
  Object.assign(resource, result, { controller: null, durationMs: performance.now() - resource.startedAt });
  if (resource.url === "status" && !result.error) applyStatus(result.data);
  queueRender();
}

function applyStatus(status) {
  setServerTime(status.time);
  version = status.version;
  for (const resource of resources.values()) {
    if (resource.url === "status" || resource.controller) continue;
    const ageMs = performance.now() - resource.startedAt;
    const isOutdated = resource.error || resource.version !== version || ageMs > MAX_AGE_MS;
    // An expensive query may use at most a third of the time.
    if (isOutdated && ageMs > Math.min(3 * resource.durationMs, 30_000)) loadResource(resource);
  }
}

function pollStatus() {
  const status = resources.get("status");
  if (!status) return;
  // A hidden tab polls rarely, to keep the count in its title current.
  const isDue = !document.hidden || performance.now() - status.startedAt > 15_000;
  if (isDue && !status.controller) loadResource(status);
  if (!document.hidden) queueRender();
}

export const reloadResources = () => Promise.all([...resources.values()].map(loadResource));

const listReadResources = () => [...readUrls].map((url) => resources.get(url));

export const isPageLoading = () => listReadResources().some(({ data, error }) => !data && !error);

/** Returns why and since when the data on the page is not current, or null if it is. */
export function getStaleness() {
  const isDelayed = ({ controller, startedAt }) => controller && performance.now() - startedAt > DELAYED_AFTER_MS;
  const stale = listReadResources().filter((item) => item.data && (item.error || isDelayed(item)));
  if (!stale.length) return null;
  return {
    reason: stale.find(({ error }) => error)?.error.message ?? "The server is slow to answer.",
    since: Math.min(...stale.map(({ loadedAt }) => loadedAt)),
  };
}

/** Returns `{isPending, error, result}` for the latest run of the action `name`. */
export const getAction = (name) => actions.get(name) ?? {};

/** Runs `perform`, unless it is already running. It stays pending until the page's data has been reloaded. */
export async function runAction(name, perform) {
  if (getAction(name).isPending) return;
  actions.set(name, { isPending: true });
  queueRender();
  const outcome = await perform().then(
    (result) => ({ result }),
    (error) => ({ error }),
  );
  await reloadResources();
  actions.set(name, outcome);
  queueRender();
}

export function clearFinishedActions() {
  for (const [name, { isPending }] of actions) if (!isPending) actions.delete(name);
}
