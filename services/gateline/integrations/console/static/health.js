// The parts of the Pipeline page that do not depend on its period: the stages' states, and the alerts.

import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderNotice,
  renderOffsetPager,
  renderResource,
  renderTime,
} from "./components.js";
import { h } from "./dom.js";
import { renderSelectFilter } from "./filters.js";
import { formatCount, formatDateTime, formatDuration, formatQuantity, formatRelativeTime } from "./format.js";
import { readResource } from "./store.js";

const ALERT_PAGE_SIZE = 5;
const STYLE_BY_STATE = { running: "ok", slow: "warn", stopped: "bad", unknown: "" };

/** Names the stopped and slow stages, at the top of the page. */
export function renderStageProblems() {
  const { data } = readResource("stages");
  if (!data) return null;
  const listNames = (state) => data.stages.filter((stage) => stage.state === state).map(({ name }) => name);
  const [stopped, slow] = ["stopped", "slow"].map(listNames);
  return [
    stopped.length > 0 && renderNotice("bad", h("strong", `Stopped: ${stopped.join(", ")}.`)),
    slow.length > 0 && renderNotice("warn", h("strong", `Slow: ${slow.join(", ")}.`)),
    data.is_stale &&
      renderNotice(
        "warn",
        `The views have not reported${data.measured ? ` since ${formatDateTime(data.measured)}` : ""}, so other stages `,
        "may be stopped too. Run gateline status to see.",
      ),
  ];
}

export const renderViewWarning = () =>
  readResource("stages").data?.is_view_stale && renderNotice("warn", "The views are behind, so this may be out of date.");

export function renderStages() {
  function describeStage({ state, members, lag_seconds: lagSeconds }) {
    if (state === "unknown") return "unknown";
    const waiting = lagSeconds >= 1 && state !== "running" && `input waiting ${formatDuration(lagSeconds * 1000)}`;
    return [state, members > 1 && formatQuantity(members, "replica"), waiting].filter(Boolean).join(" · ");
  }
  const renderStage = (stage) =>
    h(`li.stage.${STYLE_BY_STATE[stage.state]}`, { key: stage.name }, h("strong", stage.name), h("span", describeStage(stage)));
  const resource = readResource("stages");
  const measured = resource.data?.measured;
  return renderCard(
    "Stages",
    measured && renderTime(measured, `Measured ${formatRelativeTime(measured)}`),
    renderResource(resource, ({ stages }) => h("ul.stages", stages.map(renderStage))),
  );
}

export function renderAlerts(parameters, user) {
  const offset = Number(parameters.alerts_offset) || 0;
  const resource = readResource("alerts", { state: parameters.alerts, offset, limit: ALERT_PAGE_SIZE });
  // An auditor has no inbox, and sees the same calls in the list of calls.
  const getAddress = (link) =>
    user.role === "approver" ? link : link.replace(/^#inbox$/, "#calls?state=parked").replace("#inbox/", "#call/");
  const renderAlert = ({ id, message, link, time, cleared }) =>
    h(
      "li",
      { key: id },
      cleared ? renderBadge("Cleared") : renderBadge("Firing", "bad"),
      h("a", { href: getAddress(link) }, message),
      h("span.muted", `Fired ${formatRelativeTime(time)}`, cleared && `, cleared ${formatRelativeTime(cleared)}`),
    );
  const options = { "": "All alerts", firing: "Firing", cleared: "Cleared" };
  return renderCard(
    "Alerts",
    [resource.data && `${formatCount(resource.data.firing)} firing`, renderSelectFilter("alerts", "Alert state", options)],
    renderViewWarning(),
    renderResource(resource, ({ alerts, total }) => [
      total ? h("ul.alerts", alerts.map(renderAlert)) : renderEmptyState("No alerts."),
      renderOffsetPager("alerts_offset", offset, ALERT_PAGE_SIZE, total),
    ]),
  );
}
