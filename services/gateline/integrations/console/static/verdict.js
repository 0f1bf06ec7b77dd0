// The form that signs a verdict. The verdict includes the digest of the evidence that is displayed.

import { delayActivation } from "./activation.js";
import { requestApi } from "./api.js";
import { renderNotice } from "./components.js";
import { h } from "./dom.js";
import { formatQuantity, getServerTime } from "./format.js";
import { getAction, runAction } from "./store.js";

const BUTTONS_BY_KIND = {
  approval: [
    ["approve", "Approve", "primary"],
    ["reject", "Reject", "danger"],
  ],
  outcome: [
    ["done", "It took effect", "primary"],
    ["not_done", "It did not", "danger"],
  ],
};
const firstDigestByResource = new WeakMap();

/** Shows why this tab's verdict on the request `id` failed, if it did. */
export function renderVerdictResult(id) {
  const { error } = getAction(`verdict ${id}`);
  const isRefused = error?.status < 500;
  return error && renderNotice("bad", isRefused ? "Your verdict did not count. " : "Your verdict may not have counted. ", error.message);
}

export function renderVerdictForm(request, user, resource, nextLink) {
  const { id, kind, digest, has_signed: hasSigned } = request;
  if (!firstDigestByResource.has(resource)) firstDigestByResource.set(resource, digest);
  const hasExpired = request.expires && new Date(request.expires) <= getServerTime();
  const obstacle = hasExpired ? "This request has expired." : request.cannot_decide;
  if (obstacle) return h("div.verdict", renderNotice("warn", obstacle), nextLink);

  const noteKey = `gateline-note ${user.tenant} ${user.name} ${id}`;
  const submitVerdict = (decision) =>
    runAction(`verdict ${id}`, async () => {
      await requestApi(`inbox/${id}`, { method: "POST", body: { decision, digest, note: sessionStorage.getItem(noteKey) || null } });
      sessionStorage.removeItem(noteKey);
    });
  const buttons = BUTTONS_BY_KIND[kind].map(([decision, label, style]) =>
    h(`button.${style}`, { disabled: decision === "approve" && hasSigned, onclick: () => submitVerdict(decision) }, label),
  );
  const note = h("input", {
    value: sessionStorage.getItem(noteKey),
    maxlength: 2000,
    placeholder: kind === "approval" ? "Note (sent to the agent if you reject)" : "Note (optional)",
    "aria-label": "Note",
    oninput: ({ target }) => sessionStorage.setItem(noteKey, target.value),
  });
  // A new key replaces the buttons, which restarts their delay.
  const controls = h("div.controls", { key: `${kind} ${digest} ${request.opened} ${hasSigned}`, "data-frozen": true }, note, buttons);
  delayActivation(controls, buttons);
  const missingCount = request.needed - request.signed.length;
  const { isPending } = getAction(`verdict ${id}`);
  return h(
    "fieldset.verdict",
    { "aria-label": "Your verdict", disabled: isPending },
    firstDigestByResource.get(resource) !== digest &&
      renderNotice("warn", "This request has changed since you opened it. Read it again before you decide."),
    hasSigned &&
      renderNotice("info", `You have approved this. It needs ${formatQuantity(missingCount, "more signature")}. You can still reject it.`),
    renderVerdictResult(id),
    controls,
    isPending && h("p.muted", { role: "status" }, "Signing…"),
    hasSigned && nextLink,
  );
}
