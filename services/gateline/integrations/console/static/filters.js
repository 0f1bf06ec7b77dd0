// Filter controls. Each shows a parameter of the address, and changes it.

import { applyFilters, changeAddress, getRoute } from "./address.js";
import { downloadFile, formatQuery } from "./api.js";
import { renderNotice } from "./components.js";
import { h } from "./dom.js";
import { formatCode, getServerTime, TIME_ZONE } from "./format.js";
import { getAction, runAction } from "./store.js";

const TYPING_DELAY_MS = 250;
const PERIODS = { "1h": "Last hour", today: "Today", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days" };

const getParameter = (name) => getRoute().parameters[name] ?? "";
const typingTimers = new Map();

export function renderTextFilter(name, label, placeholder = label) {
  function applyAfterDelay({ target }) {
    const apply = () =>
      target.isConnected && applyFilters({ [name]: target.value }, { replace: Boolean(getParameter(name)) });
    clearTimeout(typingTimers.get(name));
    typingTimers.set(name, setTimeout(apply, TYPING_DELAY_MS));
  }
  return h(`input.${name === "q" ? "query" : "name"}`, {
    key: name,
    type: "search",
    value: getParameter(name),
    placeholder,
    maxlength: 200,
    autocapitalize: "none",
    "aria-label": label,
    oninput: applyAfterDelay,
  });
}

function renderSelect(label, options, selected, onSelect) {
  const entries = Object.entries(options);
  if (!Object.hasOwn(options, selected)) entries.push([selected, formatCode(selected)]);
  return h(
    "select",
    { key: label, "aria-label": label, onchange: ({ target }) => onSelect(target.value) },
    entries.map(([value, text]) => h("option", { value, selected: value === selected }, text)),
  );
}

export const renderSelectFilter = (name, label, options) =>
  renderSelect(label, options, getParameter(name), (value) => applyFilters({ [name]: value }));

const isTime = (text) => /^\d{4}-/.test(text) && !Number.isNaN(Date.parse(text));

/** The address holds UTC times, so that a link selects the same calls in every time zone. */
function renderTimeFilter(name, label) {
  const time = isTime(getParameter(name)) && new Date(getParameter(name));
  const value = time ? new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 19) : "";
  // While a year is being typed, it has fewer than four digits.
  const applyTime = ({ target }) =>
    target.validity.valid && applyFilters({ [name]: target.value && new Date(target.value).toISOString(), before: "" });
  const limits = { min: "2000-01-01T00:00", max: "9999-01-01T00:00", step: 1 };
  return h("label.time", { key: name }, label, h("input", { type: "datetime-local", value, ...limits, onchange: applyTime }));
}

/** `defaultPeriod` is the value of `since` that the page uses when the address has none. */
export function renderPeriodFilter(defaultPeriod = "") {
  const isCustom = isTime(getParameter("since")) || Boolean(getParameter("until"));
  const options = { ...(!defaultPeriod && { "": "Any time" }), ...PERIODS, custom: "From and to…" };
  function selectPeriod(period) {
    const dayAgo = new Date(Math.floor(getServerTime() / 60_000) * 60_000 - 86_400_000).toISOString();
    applyFilters({ since: period === "custom" ? dayAgo : period, until: "", before: "" });
  }
  return [
    renderSelect("Period", options, isCustom ? "custom" : getParameter("since") || defaultPeriod, selectPeriod),
    isCustom && h("div.range", renderTimeFilter("since", "From"), renderTimeFilter("until", "To"), h("span.muted", TIME_ZONE)),
  ];
}

/** Shows the filters that have no control of their own, which links set. */
export function renderFilterChips(labelByName) {
  return Object.entries(labelByName)
    .filter(([name]) => getParameter(name))
    .map(([name, label]) =>
      h(
        "a.chip",
        { href: changeAddress({ [name]: "", page: "" }), "aria-label": `Remove the filter ${label}` },
        `${label}: `,
        h("strong", getParameter(name)),
        " ×",
      ),
    );
}

export function renderFilterBar(...controls) {
  const { page, parameters } = getRoute();
  const clearLink = Object.keys(parameters).some((name) => name !== "page") && h("a.clear", { href: `#${page}` }, "Clear");
  return h("div.filters", { role: "search" }, controls, clearLink);
}

export function renderExportButton(label, path, parameters, fileName) {
  const { isPending, error } = getAction(label);
  const startExport = () => runAction(label, () => downloadFile(path + formatQuery(parameters), fileName));
  return [
    h("button", { key: label, "aria-disabled": isPending && "true", onclick: startExport }, isPending ? "Exporting…" : label),
    error && renderNotice("bad", `The export failed. ${error.message}`),
  ];
}
