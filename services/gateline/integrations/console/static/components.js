// The elements that several pages share.

import { changeAddress, getRoute } from "./address.js";
import { h } from "./dom.js";
import { formatCount, formatDateTime, formatQuantity } from "./format.js";
import { reloadResources } from "./store.js";

const MAX_INLINE_LINES = 20;
const MAX_INLINE_LENGTH = 2000;

export const renderHeading = (title, subtitle, ...controls) =>
  h("div.heading", h("div.title", h("h1", title), subtitle && h("p.muted", subtitle)), controls);

export const renderCard = (title, aside, ...body) =>
  h("section.card", { key: title, "aria-label": title }, h("header", h("h2", title), aside && h("div.aside", aside)), body);

export const renderBadge = (text, style = "") => h(`span.pill.${style}`, text);

export const renderNotice = (style, ...content) =>
  h(`p.notice.${style}`, { role: style === "bad" ? "alert" : "status" }, content);

export const renderEmptyState = (text) => h("p.empty", text);

/** Renders a resource's data, or in its place the loading state or the error. */
export function renderResource({ data, error }, renderData) {
  if (data) return [data.index && renderIndexStatus(data.index), renderData(data)];
  if (!error) return h("div.loading", { role: "progressbar", "aria-label": "Loading" }, h("i"), h("i"), h("i"));
  const isTransient = !error.status || error.status >= 500;
  return renderNotice("bad", error.message, isTransient && h("button.link", { onclick: reloadResources }, "Try again"));
}

function renderIndexStatus({ is_current: isCurrent, progress, damaged_records: damagedCount }) {
  return [
    !isCurrent &&
      renderNotice("warn", `The search index is ${Math.floor(progress * 100)}% built, so the latest calls are missing.`),
    damagedCount > 0 &&
      renderNotice("bad", `Left out: ${formatQuantity(damagedCount, "damaged record")}. Verify the chain in Audit.`),
  ];
}

export function renderTime(timestamp, text = formatDateTime(timestamp)) {
  return h("time", { datetime: new Date(timestamp).toISOString(), title: formatDateTime(timestamp) }, text);
}

export const renderCallLink = (id) =>
  h("a.id", { href: `#call/${id}`, "aria-label": `Call ${id}` }, h("code", id.slice(-8)));

export const renderDefinitionList = (pairs, className = "") =>
  h(
    `dl.facts.${className}`,
    pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

/** A long text gets a scrolling box that states its size, so that it cannot push other values off the page. */
export function renderLongText(text) {
  const lineCount = text.split("\n").length;
  if (lineCount <= MAX_INLINE_LINES && text.length <= MAX_INLINE_LENGTH) return text;
  const size = `${formatQuantity(lineCount, "line")}, ${formatQuantity(text.length, "character")}`;
  return [h("div.scroller", { tabindex: 0 }, text), h("p.overflow", `${size}. Scroll the box to read it all.`)];
}

/** `fields` are pairs of a name and JSON text. */
export const renderFields = (fields) =>
  renderDefinitionList(
    fields.map(([name, value]) => [name, renderLongText(value)]),
    "code",
  );

export const renderUntrusted = (source, ...content) =>
  h("div.untrusted", h("p.label", h("strong", "Untrusted"), ` · ${source}`), content);

export const renderPreview = (fields) =>
  h(
    "span.preview",
    fields.map(([name, value]) => h("span", h("i", `${name}: `), value)),
  );

/** `columns` are `{title, style, sort, render}`. On a phone, a table with the class `stacked` shows rows as cards. */
export function renderTable(className, columns, items, getKey) {
  const renderHeader = ({ title, style = "", sort }) => h(`th.${style}`, { scope: "col", "aria-sort": sort }, title);
  const renderRow = (item) =>
    h(
      "tr",
      { key: getKey(item) },
      columns.map(({ style = "", render }) => h(`td.${style}`, render(item))),
    );
  return h(`table.${className}`, h("thead", h("tr", columns.map(renderHeader))), h("tbody", items.map(renderRow)));
}

/** `previous` and `next` are changes to the address, or false if there is no such page. */
function renderPager(label, previous, next) {
  if (!previous && !next) return null;
  function scrollToListStart(event) {
    const card = event.target.closest(".card");
    if (card.getBoundingClientRect().top < 0) card.scrollIntoView();
  }
  const renderLink = (text, changes) =>
    changes
      ? h("a.button", { href: changeAddress(changes), onclick: scrollToListStart }, text)
      : h("span.button", { "aria-disabled": "true" }, text);
  return h("div.pager", h("span.muted", label), renderLink("Previous", previous), renderLink("Next", next));
}

/** For a list with a known total. `name` is the address parameter that holds the offset. */
export function renderOffsetPager(name, offset, limit, total) {
  const end = Math.min(offset + limit, total);
  return renderPager(
    offset < total ? `${formatCount(offset + 1)}–${formatCount(end)} of ${formatCount(total)}` : "No more rows",
    offset > 0 && { [name]: Math.max(offset - limit, 0) || "" },
    end < total && { [name]: end },
  );
}

const listCursors = () => getRoute().parameters.page?.split(".") ?? [];

/** The `before` value of the current page. The address parameter `page` holds those of all pages up to it. */
export const getCursor = () => listCursors().at(-1) ?? getRoute().parameters.before;

export function renderCursorPager(nextCursor) {
  const cursors = listCursors();
  return renderPager(
    `Page ${cursors.length + 1}`,
    cursors.length > 0 && { page: cursors.slice(0, -1).join(".") },
    nextCursor && { page: [...cursors, nextCursor].join(".") },
  );
}

export function renderMeter(used, limit, added = 0) {
  const getFraction = (value) => (Number(limit) ? Number(value) / Number(limit) : 1);
  const style = getFraction(used) + getFraction(added) >= 0.8 ? "warn" : "";
  return h(
    `div.meter.${style}`,
    { "aria-hidden": "true" },
    h("span", { size: getFraction(used) }),
    Number(added) > 0 && h("span.added", { size: getFraction(added) }),
  );
}
