// The page of one call: its path through the gates, and each record with its content.

import { formatAddress } from "./address.js";
import {
  renderBadge,
  renderCallLink,
  renderCard,
  renderDefinitionList,
  renderFields,
  renderHeading,
  renderNotice,
  renderResource,
  renderTime,
  renderUntrusted,
} from "./components.js";
import { h } from "./dom.js";
import { formatCode, formatDateTime, formatQuantity } from "./format.js";
import { describeRecord, renderRecordBadge } from "./records.js";
import { readResource } from "./store.js";

export const STATUSES = {
  OK: ["Succeeded", "ok"],
  DENIED: ["Refused", "bad"],
  ERROR: ["Failed", "bad"],
  UNKNOWN: ["Unknown outcome", "warn"],
  APPROVAL_REQUIRED: ["Waiting for approval", "warn"],
  PENDING: ["Running", "info"],
};
const STYLE_BY_RESULT = {
  passed: "ok",
  done: "ok",
  refused: "bad",
  failed: "bad",
  not_done: "bad",
  waiting: "warn",
  unknown: "warn",
};
const SOURCE_BY_PAYLOAD = {
  request: "the request, as model and harness wrote it",
  decision: "the policy's reasons, which may quote the arguments",
  detail: "may quote the arguments",
  outcome: "from the tool",
  note: "the approver's note",
};
const ISO_TIME = /\d{4}-\d\d-\d\dT[\d:.]+Z/g;
const INLINE_RETRY_COUNT = 10;

export const readCallHistory = (id) => readResource(`calls/${encodeURIComponent(id)}`);

export const renderCallPage = ({ id }, user) => renderResource(readCallHistory(id), (call) => renderCall(call, user));

function renderCall(call, user) {
  const renderFilterLink = (name, value, content = value) =>
    value && h("a", { href: formatAddress("calls", { [name]: value }) }, content);
  const originalId = call.events.find((event) => event.of)?.of;
  const isOpen = ["APPROVAL_REQUIRED", "UNKNOWN"].includes(call.status);
  const summary = renderDefinitionList([
    ["Call", h("code", call.call)],
    ["Reason", call.code && formatCode(call.code)],
    ["Agent", renderFilterLink("agent", call.agent)],
    ["On behalf of", renderFilterLink("person", call.on_behalf_of)],
    ["Grant", renderFilterLink("q", call.grant, h("code", call.grant))],
    ["Retry of", originalId && renderCallLink(originalId)],
    ["Retries", call.retries.length > 0 && renderRetries(call.retries)],
  ]);
  return [
    renderHeading(
      [call.tool ?? "Unverified tool", renderBadge(...STATUSES[call.status]), call.erased && renderBadge("Erased", "warn")],
      renderTime(call.time),
      isOpen && user.role === "approver" && h("a.button.primary", { href: `#inbox/${call.call}` }, "Open in Inbox"),
    ),
    h(
      "div.sidebar-layout",
      h("div.stack", renderCard("Summary", null, summary), renderCard("Records", null, renderTimeline(call.events))),
      renderCard("Path through the gates", null, h("ol.path", call.path.map(renderPathStep))),
    ),
  ];
}

function renderRetries(ids) {
  const renderLinks = (part) => h("div.links", part.map(renderCallLink));
  const remaining = ids.slice(INLINE_RETRY_COUNT);
  return [
    renderLinks(ids.slice(0, INLINE_RETRY_COUNT)),
    remaining.length > 0 && h("details", h("summary", formatQuantity(remaining.length, "more call")), renderLinks(remaining)),
  ];
}

const renderPathStep = ({ gate, result, note }) =>
  h(
    "li",
    h("p.between", h("strong", formatCode(gate)), renderBadge(formatCode(result), STYLE_BY_RESULT[result])),
    note && h("p.muted", note.replace(ISO_TIME, (time) => formatDateTime(time))),
  );

export function renderTimeline(events) {
  const renderPayload = ([name, content]) =>
    typeof content === "string"
      ? renderNotice(content === "erased" ? "warn" : "bad", `Its ${name} is ${content}.`)
      : content.length > 0 && renderUntrusted(SOURCE_BY_PAYLOAD[name] ?? name, renderFields(content));
  // Several records can refer to one payload. It is shown at the first.
  const shownDigests = new Set();
  const listNewPayloads = ({ content, payloads }) =>
    Object.entries(content).filter(([name]) => !shownDigests.has(payloads[name]) && shownDigests.add(payloads[name]));
  const renderEvent = (event) =>
    h(
      "li",
      { key: event.seq },
      h("div.between", h("span", renderRecordBadge(event), " ", describeRecord(event)), h("span.muted", renderTime(event.time))),
      listNewPayloads(event).toReversed().map(renderPayload),
      h("details", h("summary", `Record ${event.seq}`), h("pre", event.record)),
    );
  return h("ol.events", events.map(renderEvent));
}
