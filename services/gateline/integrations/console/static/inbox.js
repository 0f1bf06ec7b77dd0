// The Inbox page: the list of open requests, beside the selected one.

import { formatAddress, pickParameters } from "./address.js";
import { renderBadge, renderEmptyState, renderHeading, renderOffsetPager, renderPreview, renderResource } from "./components.js";
import { h } from "./dom.js";
import { renderSelectFilter, renderTextFilter } from "./filters.js";
import { formatAmounts, formatDuration, formatRelativeTime, getServerTime } from "./format.js";
import { renderRequest } from "./request.js";
import { readResource } from "./store.js";

const SHOW_OPTIONS = { "": "All requests", unsigned: "Not signed by me", approval: "Approvals", outcome: "Unknown outcomes" };
const SORT_OPTIONS = { "": "Oldest first", newest: "Newest first", expiring: "Expiring first" };
const EXPIRY_WARNING_MS = 15 * 60_000;

export function renderInboxPage({ id: selectedId, parameters }, user) {
  const filters = pickParameters(parameters, ["q", "show", "sort", "offset"]);
  const list = readResource("inbox", filters);
  const getAddress = (request) => formatAddress(`inbox/${request.id}`, filters);
  const renderList = ({ requests, offset, limit, total }) => [
    total
      ? h(
          "ul.requests",
          { key: offset, "aria-label": "Open requests", onkeydown: handleArrowKey },
          requests.map((request) => renderRequestRow(request, getAddress(request), request.id === selectedId)),
        )
      : renderEmptyState(filters.q || filters.show ? "No open request matches." : "Nothing is waiting for you."),
    renderOffsetPager("offset", offset, limit, total),
  ];
  const needsVerdict = ({ kind, signed }) => kind === "outcome" || !signed.includes(user.name);
  const nextRequest = list.data?.requests.find((request) => request.id !== selectedId && needsVerdict(request));
  return [
    renderHeading("Inbox", `Verdicts are signed as ${user.name}.`),
    h(
      `div.panes.${selectedId ? "open" : ""}`,
      h(
        "section.card.list",
        { key: "list" },
        h(
          "div.filters",
          { role: "search" },
          renderTextFilter("q", "Search", "Search anything in a request"),
          renderSelectFilter("show", "Show", SHOW_OPTIONS),
          renderSelectFilter("sort", "Sort", SORT_OPTIONS),
        ),
        renderResource(list, renderList),
      ),
      h(
        "section.card.request",
        { key: `request ${selectedId}`, tabindex: -1, "aria-label": "Evidence", "data-autofocus": Boolean(selectedId) },
        selectedId
          ? [
              h("a.back", { href: formatAddress("inbox", filters) }, "← All requests"),
              renderRequest(selectedId, user, nextRequest && getAddress(nextRequest)),
            ]
          : renderEmptyState("Choose a request to see its evidence."),
      ),
    ),
  ];
}

function handleArrowKey(event) {
  const item = event.target.closest("li");
  const adjacentItem = { ArrowDown: item?.nextElementSibling, ArrowUp: item?.previousElementSibling }[event.key];
  if (!adjacentItem) return;
  event.preventDefault();
  adjacentItem.querySelector("a").focus();
}

function renderRequestRow(request, href, isSelected) {
  const remainingMs = request.expires ? new Date(request.expires) - getServerTime() : Infinity;
  const requester = request.on_behalf_of ? `${request.agent} for ${request.on_behalf_of}` : request.agent;
  return h(
    "li",
    { key: request.id },
    h(
      "a",
      { href, "aria-current": isSelected && "true" },
      h("span.between", h("strong", request.tool), h("strong.number", formatAmounts(request.cost))),
      renderPreview(request.preview),
      h("span.muted", `${requester} · ${formatRelativeTime(request.opened)}`),
      h(
        "span.badges",
        request.kind === "outcome" && renderBadge("Unknown outcome", "warn"),
        request.needed > 1 && renderBadge(`${request.signed.length} of ${request.needed} signed`),
        request.role && renderBadge(request.role, "info"),
        remainingMs < EXPIRY_WARNING_MS && renderBadge(`Expires in ${formatDuration(remainingMs)}`, "warn"),
      ),
    ),
  );
}
