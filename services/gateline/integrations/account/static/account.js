// A signed-in person's own page, and the choice between several tenants or roles after single sign-on.

import { clearSessionToken, getSessionToken, setSessionToken } from "./session.js";

const LINK_KEY = "gateline-consent-link";

const main = document.querySelector("main");

/** String children become text nodes. */
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const renderCard = (className, title, ...content) =>
  createElement("section", { className: `card ${className}` }, createElement("h1", {}, title), ...content);

const renderSignInLink = (label, parameters) =>
  createElement("a", { className: "button primary", href: `console/oidc/start?${new URLSearchParams(parameters)}` }, label);

const renderButton = (label, ariaLabel, action) =>
  createElement("button", { type: "button", ariaLabel, onclick: () => updatePage(action) }, label);

async function requestApi(path, method = "GET", content = undefined) {
  const headers = { "x-gateline-session": getSessionToken(), "content-type": "application/json" };
  const response = await fetch(`account/api/${path}`, { method, headers, body: JSON.stringify(content) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function renderSessionRow({ id, name, started, renewed }) {
  const resetButton = renderButton("Reset", `Reset ${name}`, () => requestApi(`sessions/${id}/reset`, "POST"));
  const cells = [name, new Date(started).toLocaleString(), new Date(renewed).toLocaleString(), resetButton];
  return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell)));
}

const renderTable = (headings, rows) =>
  createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, ...headings.map((text) => createElement("th", { scope: "col" }, text)))),
    createElement("tbody", {}, ...rows),
  );

const postToConnection = (toolset, action, content) =>
  requestApi(`connections/${encodeURIComponent(toolset)}/${action}`, "POST", content);

async function startConsent(toolset, person) {
  const { url } = await postToConnection(toolset, "start", { person });
  sessionStorage.removeItem(LINK_KEY);
  location.assign(url);
}

async function finishConsent(parameters) {
  const { callback: toolset, code, state, iss } = Object.fromEntries(parameters);
  // Anybody can write this fragment, so none of its text is shown.
  if (!code) throw new Error("The service gave no consent, so nothing was connected.");
  await postToConnection(toolset, "finish", { code, state: state ?? "", iss });
  return "Connected. Your assistant can make its call again.";
}

/** Returns the consent link that this tab opened last. It is kept across a sign-in. */
function getConsentLink() {
  const [tenant, toolset, person] = sessionStorage.getItem(LINK_KEY)?.split(":") ?? [];
  return tenant && { tenant, toolset, person };
}

function renderConnectionRow({ toolset, host, connected }, link) {
  const person = link?.toolset === toolset ? link.person : undefined;
  const connectLabel = connected ? "Reconnect" : "Connect";
  const connectButton = renderButton(connectLabel, `${connectLabel} ${toolset}`, () => startConsent(toolset, person));
  if (person) connectButton.className = "primary";
  const disconnectButton = renderButton("Disconnect", `Disconnect ${toolset}`, () => postToConnection(toolset, "disconnect"));
  const cells = [
    [toolset],
    [host],
    [connected ? new Date(connected).toLocaleString() : "Not connected"],
    connected ? [connectButton, " ", disconnectButton] : [connectButton],
  ];
  return createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, ...cell)));
}

const renderConnections = (connections, link) =>
  renderCard(
    "",
    "Your connections",
    createElement("p", {}, "Your assistants use a connected service as you, within your company's policy. They never see your tokens."),
    renderTable(
      ["Service", "Address", "Connected", "Action"],
      connections.map((connection) => renderConnectionRow(connection, link)),
    ),
  );

function renderAccount({ name, display_name: displayName, tenant, sessions }) {
  const table = renderTable(["Client or conversation", "Started", "Last active, about", "Action"], sessions.map(renderSessionRow));
  return renderCard(
    "",
    "Your sessions",
    createElement(
      "p",
      { className: "muted" },
      `${displayName} in ${tenant}, recorded as ${name} `,
      renderButton("Sign out", null, () => requestApi("sign-out", "POST")),
    ),
    createElement(
      "p",
      {},
      "A session remembers what your assistant has read, and the policy may refuse actions because of it. " +
        "Start a new conversation first, then reset its session here. " +
        "A reset is recorded, and can end the session's calls that wait for approval.",
    ),
    sessions.length ? table : createElement("p", { className: "empty" }, "You have no sessions."),
  );
}

const renderError = (error) => createElement("p", { className: "notice bad", role: "alert" }, error.message);

function showSignIn(link) {
  const parameters = { role: "person", ...(link && { tenant: link.tenant }) };
  main.replaceChildren(renderCard("sign-in", "Your account", renderSignInLink("Sign in with single sign-on", parameters)));
}

/** `action` may return a message to show. */
async function updatePage(action) {
  const notices = [];
  try {
    const message = await action?.();
    if (typeof message === "string") notices.push(createElement("p", { className: "notice ok", role: "status" }, message));
  } catch (error) {
    notices.push(renderError(error));
  }
  const link = getConsentLink();
  try {
    const account = await requestApi("sessions");
    if (link && link.tenant !== account.tenant) return showSignIn(link);
    const { connections } = await requestApi("connections");
    main.replaceChildren(...notices, ...(connections.length ? [renderConnections(connections, link)] : []), renderAccount(account));
  } catch (error) {
    if (error.status !== 401) return main.replaceChildren(renderError(error));
    clearSessionToken();
    showSignIn(link);
  }
}

function renderChoice(choice) {
  const [tenant, role] = choice.split(":");
  return createElement("p", {}, renderSignInLink(`${tenant}, as ${role}`, { tenant, role }));
}

function openPage() {
  const [, kind, value] = location.hash.match(/^#(session|choose|connect)=([\w.:,=-]*)$/) ?? [];
  if (kind === "choose") return main.replaceChildren(renderCard("sign-in", "Continue in", ...value.split(",").map(renderChoice)));
  const parameters = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  if (kind === "session") setSessionToken(value);
  if (kind === "connect") sessionStorage.setItem(LINK_KEY, value);
  return updatePage(parameters.has("callback") ? () => finishConsent(parameters) : undefined);
}

addEventListener("hashchange", openPage);
openPage();
