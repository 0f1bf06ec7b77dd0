// The entry point: sign-in, and the frame around the page that the address selects.

import { enterAddress, getRoute, restoreScrollPosition } from "./address.js";
import { requestApi } from "./api.js";
import { renderAuditPage, renderChangesPage } from "./audit.js";
import { renderCallPage } from "./call.js";
import { renderCallsPage, renderHistoryPage } from "./calls.js";
import { renderNotice, renderResource, renderTime } from "./components.js";
import { h, updateChildren } from "./dom.js";
import { formatCode, formatCount } from "./format.js";
import { renderInboxPage } from "./inbox.js";
import { renderPipelinePage } from "./pipeline.js";
import {
  clearSessionToken,
  getSessionToken,
  saveReturnAddress,
  setSessionToken,
  takeReturnAddress,
  watchOtherTabs,
} from "./session.js";
import {
  clearFinishedActions,
  getAction,
  getStaleness,
  isPageLoading,
  readResource,
  renderNow,
  runAction,
  startStore,
} from "./store.js";

const PAGES = {
  pipeline: { render: renderPipelinePage },
  inbox: { render: renderInboxPage, role: "approver" },
  history: { render: renderHistoryPage, role: "approver" },
  calls: { render: renderCallsPage },
  call: { render: renderCallPage, parent: "calls" },
  audit: { render: renderAuditPage },
  changes: { render: renderChangesPage, role: "auditor" },
};

let signInMessage = null;
let isSwitchingSession = false;

function renderApplication() {
  const content = isSwitchingSession ? renderHeader() : getSessionToken() ? renderSession() : renderSignedOut();
  updateChildren(document.body, content);
  if (!isPageLoading()) restoreScrollPosition();
}

const renderHeader = (...content) =>
  h("header.top", h("span.brand", h("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }), "Gateline"), content);

function renderSignedOut() {
  document.title = "Sign in · Gateline";
  const methods = readResource("sign-in-methods").data?.methods ?? [];
  const card = h(
    "section.card.sign-in",
    h("h1", "Sign in"),
    signInMessage && h("p.notice.warn", { role: "alert" }, signInMessage),
    methods.map(({ label, url }) => h("a.button.primary", { href: url, onclick: saveReturnAddress }, label)),
    h("p", `${methods.length ? "Or open" : "Open"} a sign-in link. Each works once, within 15 minutes. This command makes one:`),
    h("pre", "gateline console --as YOUR_NAME"),
    location.hash && h("p.muted", "After you sign in, you return to the page that you opened."),
  );
  return [renderHeader(), h("main", { key: "signed-out" }, card)];
}

function renderSession() {
  const [session, status] = [readResource("session"), readResource("status")];
  const user = session.data;
  if (!user) return [renderHeader(), h("main", renderResource(session))];
  const route = getRoute();
  const name = Object.hasOwn(PAGES, route.page) ? route.page : "pipeline";
  const isAllowed = ({ role = user.role }) => role === user.role;
  const content = isAllowed(PAGES[name])
    ? PAGES[name].render(route, user)
    : renderNotice("warn", `This page is for ${PAGES[name].role}s. You are signed in as an ${user.role}.`);

  const openCount = status.data?.open_requests;
  document.title = `${openCount ? `(${formatCount(openCount)}) ` : ""}${formatCode(name)} · ${user.tenant} · Gateline`;
  const renderLink = ([page]) =>
    h(
      "a",
      { href: `#${page}`, "aria-current": page === (PAGES[name].parent ?? name) && "page" },
      formatCode(page),
      page === "inbox" && openCount > 0 && h("span.count", formatCount(openCount)),
    );
  const links = Object.entries(PAGES).filter(([, page]) => isAllowed(page) && !page.parent);
  const [staleness, signOutError] = [getStaleness(), getAction("sign out").error];
  const isLive = !staleness && !status.error;
  return [
    renderHeader(
      h("nav", { "aria-label": "Pages" }, links.map(renderLink)),
      h(
        "div.person",
        h(`span.connection.${isLive ? "ok" : "bad"}`, isLive ? "Live" : "Not live"),
        h("span.who", h("strong", user.display_name ?? user.name), ` · ${user.tenant}`),
        user.has_account_page && h("a", { href: "account" }, "Account"),
        h("button.link", { onclick: signOut }, "Sign out"),
      ),
    ),
    h(
      "div.banners",
      staleness && renderNotice("bad", "Not updated since ", renderTime(staleness.since), `. ${staleness.reason} Retrying.`),
      signOutError && renderNotice("bad", `You are still signed in. ${signOutError.message}`),
    ),
    h("main", { key: name, tabindex: -1 }, content),
  ];
}

function signOut() {
  runAction("sign out", async () => {
    await requestApi("session", { method: "DELETE" });
    endSession(null);
  });
}

function endSession(message) {
  clearSessionToken();
  saveReturnAddress();
  signInMessage = message;
  renderNow();
}

/** `kind` is "sign-in" for the token of a link, or "session" for a token that another sign-in method issued. */
async function startSession(kind, token) {
  history.replaceState(null, "", location.pathname + takeReturnAddress());
  isSwitchingSession = true;
  renderNow(); // Discards the previous user's data.
  try {
    setSessionToken(kind === "session" ? token : (await requestApi("session", { method: "POST", body: { token } })).session);
    signInMessage = null;
  } catch (error) {
    // The previous session may be another person's, so this tab must not continue with it.
    clearSessionToken({ keepShared: true });
    saveReturnAddress();
    signInMessage = error.status === 401 ? "That link has been used or has expired." : error.message;
  }
  isSwitchingSession = false;
}

async function handleAddressChange() {
  const [, kind, token] = location.hash.match(/^#(sign-in|session)=(.*)/) ?? [];
  if (kind) await startSession(kind, token);
  else if (!getSessionToken()) saveReturnAddress();
  const isNewPath = enterAddress();
  clearFinishedActions();
  renderNow();
  if (isNewPath) (document.querySelector("[data-autofocus]") ?? document.querySelector("main"))?.focus({ preventScroll: true });
}

addEventListener("hashchange", handleAddressChange);
addEventListener("signed-out", ({ detail: renewalAddress }) => {
  if (!getSessionToken()) return;
  endSession(renewalAddress ? "Renewing your session." : "Your session has ended.");
  if (renewalAddress) location.replace(renewalAddress);
});
watchOtherTabs(renderNow);
startStore(renderApplication);
handleAddressChange();
