// One request of the inbox: its evidence while it is open, and afterwards who decided it and how the call ended.

import { readCallHistory, renderTimeline, STATUSES } from "./call.js";
import {
  renderBadge,
  renderDefinitionList,
  renderFields,
  renderLongText,
  renderMeter,
  renderNotice,
  renderResource,
  renderTime,
  renderUntrusted,
} from "./components.js";
import { h } from "./dom.js";
import { formatAmount, formatCode, formatDuration, getServerTime } from "./format.js";
import { readResource } from "./store.js";
import { renderVerdictForm, renderVerdictResult } from "./verdict.js";

const CLOSE_REASONS = {
  done: "Recorded as done",
  not_done: "Recorded as not done",
  expired: "Expired before it was approved",
  withdrawn: "Withdrawn by the agent",
  declined: "Declined by the person for whom it was made",
  revoked: "Closed because its grant was revoked",
  tool_changed: "Closed because its tool was changed or removed",
  tool_disabled: "Closed because its tool was disabled",
  role_unavailable: "Closed because too few approvers hold its role",
};
const ENDINGS = {
  OK: "The call ran and succeeded",
  DENIED: "The call was refused and did not run",
  ERROR: "The call failed",
  UNKNOWN: "The call started, and its outcome is unknown",
  APPROVAL_REQUIRED: "How the call ended is not recorded yet",
  PENDING: "The call is running",
};

const renderSection = (title, ...body) => h("section", { key: title }, h("h3", title), body);

/** It never opens the next request by itself: a second click must not decide an unread request. */
export function renderRequest(id, user, nextAddress) {
  const resource = readResource(`inbox/${encodeURIComponent(id)}`);
  const nextLink = nextAddress && h("a.button", { href: nextAddress }, "Next request");
  return renderResource(resource, (request) =>
    request.closed
      ? renderClosedRequest(request.closed, nextLink)
      : [renderEvidence(request), renderVerdictForm(request, user, resource, nextLink)],
  );
}

function renderClosedRequest({ id, kind, call: callId, how, by }, nextLink) {
  const closure = `${CLOSE_REASONS[how] ?? formatCode(how)}${by ? ` by ${by}` : ""}.`;
  // A request has an id of its own if a harness reused the call's id. The history is then another call's.
  const history = (kind === "outcome" || id === callId) && readCallHistory(callId);
  const call = history?.data;
  const ending = call && ` ${ENDINGS[call.status]}${call.code ? `: ${formatCode(call.code).toLowerCase()}` : ""}.`;
  return [
    h("header", { key: "closed" }, h("h2", call?.tool ?? "Closed request"), call && renderBadge(...STATUSES[call.status])),
    h(`p.notice.closure.${call ? STATUSES[call.status][1] : "info"}`, { role: "status" }, closure, ending),
    renderVerdictResult(id),
    h("div.actions", nextLink, h("a.button", { href: `#call/${callId}` }, "Open the call")),
    history && renderResource(history, ({ events }) => renderSection("Records", renderTimeline(events))),
  ];
}

function renderEvidence(request) {
  const isOutcome = request.kind === "outcome";
  const renderFieldSection = (title, fields, source) =>
    fields.length > 0 && renderSection(title, source ? renderUntrusted(source, renderFields(fields)) : renderFields(fields));
  const renderProse = (text) => h("div.prose", renderLongText(text));
  return [
    h("header", h("h2", request.tool), isOutcome ? renderBadge("Unknown outcome", "warn") : renderBadge(request.side_effect)),
    renderRequester(request),
    isOutcome &&
      h(
        "p.notice.warn",
        "The tool started, and nobody knows whether it took effect. Look in the system that it acts on. “It did not” lets a retry run it again.",
      ),
    request.reasons.length > 0 &&
      renderSection(
        isOutcome ? "What happened" : "Why the policy asks",
        renderUntrusted(isOutcome ? "may come from the tool" : "may quote the arguments", request.reasons.map(renderProse)),
      ),
    renderFieldSection("The reconciler's latest answer", request.reconciliation, "from the tool's reconciler"),
    renderFieldSection("Arguments", request.arguments, "written by the model") || renderSection("Arguments", "None."),
    renderFieldSection("As sent, before conversion", request.original_arguments, "written by the model"),
    renderFieldSection("Left out, so the tool's defaults apply", request.defaults),
    renderFieldSection("Resource", request.resource, "from the tool's loader, and may quote others' text"),
    request.rationale &&
      renderSection("The model's rationale", renderUntrusted("a claim, not evidence", renderProse(request.rationale))),
    renderFieldSection("Context, from the harness", request.context),
    request.usage.length > 0 && renderSection("Cost", h("div.columns", request.usage.map(renderUsage))),
    renderSection(
      "Details",
      renderDefinitionList([
        ["Role needed", request.role],
        ["Confirmed by", request.confirmed && request.on_behalf_of],
        ["Delegated through", request.delegators.join(" → ")],
        ["Session", request.session],
        ["Session labels", request.session_labels.length > 0 && request.session_labels.map((name) => renderBadge(name, "warn"))],
        ["Call", h("a", { href: `#call/${request.call}` }, h("code", request.call))],
        ["Caller's key", request.key && h("code", request.key)],
        ["Policy", request.policy && h("code", request.policy.slice(0, 12))],
        ["Digest that you sign", h("code", request.digest)],
      ]),
    ),
    request.needed > 1 && renderSection(`Signatures: ${request.signed.length} of ${request.needed}`, renderSignatures(request)),
  ];
}

function renderRequester({ agent, on_behalf_of: person, opened, expires }) {
  const remainingMs = expires && new Date(expires) - getServerTime();
  return h(
    "p.muted",
    ["Proposed by ", h("strong", agent), person && [" for ", h("strong", person)], " · ", renderTime(opened)],
    expires && [" · ", renderTime(expires, remainingMs > 0 ? `expires in ${formatDuration(remainingMs)}` : "expired")],
  );
}

function renderUsage({ scope, meter, cost, used, max, is_current: isCurrent }) {
  const isViewStale = scope === "tenant" && readResource("stages").data?.is_view_stale;
  const qualifier = !isCurrent ? " when it was parked" : isViewStale ? " when last counted" : "";
  const usage = `${formatAmount(used)} of ${formatAmount(max)} used${qualifier}`;
  return h(
    "div",
    h("p.between", h("strong", `${formatAmount(cost)} ${meter}`), h("span.muted", `${scope === "grant" ? "Grant" : "Cap"}: ${usage}`)),
    renderMeter(used, max, cost),
  );
}

/** `signed` has the signatures that still count. Their times and notes are in the call's records. */
function renderSignatures({ signed, call, digest }) {
  if (!signed.length) return h("p.muted", "Nobody has signed yet.");
  const history = readCallHistory(call);
  const events = history.data?.events.some((event) => event.digest === digest) ? history.data.events : [];
  function renderSignature(name) {
    const verdict = events.findLast(({ type, approver }) => type === "verdict" && approver === name);
    const note = verdict?.content.note;
    return h(
      "li",
      h("p.between", h("span", "Approved by ", h("strong", name)), verdict && h("span.muted", renderTime(verdict.time))),
      note && h("blockquote.prose", typeof note === "string" ? `The note is ${note}.` : verdict.note),
    );
  }
  return [h("ul.signatures", signed.map(renderSignature)), history.error && h("p.muted", `Notes are unavailable. ${history.error.message}`)];
}
