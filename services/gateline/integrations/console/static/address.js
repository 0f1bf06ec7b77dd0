// The address, `#PAGE/ID?PARAMETERS`. It holds all filters, sorting and paging.

import { formatQuery } from "./api.js";

export function getRoute() {
  const [, page, id, query] = location.hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)/);
  return { page, id, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

export const formatAddress = (path, parameters) => `#${path}${formatQuery(parameters)}`;

/** Returns the current address with `changes` applied to its parameters. An empty value removes one. */
export function changeAddress(changes) {
  const { page, id, parameters } = getRoute();
  return formatAddress(id ? `${page}/${id}` : page || "pipeline", { ...parameters, ...changes });
}

export const pickParameters = (parameters, names) =>
  Object.fromEntries(names.filter((name) => parameters[name]).map((name) => [name, parameters[name]]));

/** A changed filter returns every list to its first page. With `replace`, it adds no history entry. */
export function applyFilters(changes, { replace = false } = {}) {
  const pagingNames = Object.keys(getRoute().parameters).filter((name) => /(^page|offset)$/.test(name));
  const address = changeAddress({ ...Object.fromEntries(pagingNames.map((name) => [name, ""])), ...changes });
  if (replace) location.replace(address);
  else location.assign(address);
}

// The browser restores a scroll position before the page's data has loaded, so it is restored here instead.
history.scrollRestoration = "manual";
const scrollPositions = new Map();
let [entryId, previousPath, pendingScrollY] = [null, null, null];

/** Call it after the address has changed, before rendering. Returns whether the page or its id changed. */
export function enterAddress() {
  if (entryId) scrollPositions.set(entryId, pendingScrollY ?? scrollY);
  entryId = history.state?.entryId ?? String(Math.random());
  history.replaceState({ entryId }, "");
  const path = location.hash.split("?")[0];
  const isNewPath = path !== previousPath;
  previousPath = path;
  pendingScrollY = scrollPositions.get(entryId) ?? (isNewPath ? 0 : scrollY);
  if (isNewPath) scrollTo(0, 0);
  return isNewPath;
}

/** Call it when all of the page's data has been rendered. */
export function restoreScrollPosition() {
  if (pendingScrollY) scrollTo(0, pendingScrollY);
  pendingScrollY = null;
}

// Once the person acts, the current position is the one to keep, even if some data is still loading.
for (const type of ["wheel", "touchmove", "pointerdown", "keydown"]) {
  addEventListener(type, () => (pendingScrollY = null), { passive: true });
}
