// The session's token, and the address to return to after signing in.

const TOKEN_KEY = `gateline-session ${location.pathname}`;
const RETURN_KEY = `gateline-return ${location.pathname}`;
const RETURN_LIFETIME_MS = 30 * 60_000;

// A tab keeps its own session. A new tab starts with the browser's latest one.
let token = sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY) ?? "";
if (token) sessionStorage.setItem(TOKEN_KEY, token);

export const getSessionToken = () => token;

export function setSessionToken(value) {
  token = value;
  for (const storage of [sessionStorage, localStorage]) storage.setItem(TOKEN_KEY, value);
}

/** With `keepShared`, new tabs can still use the session. */
export function clearSessionToken({ keepShared = false } = {}) {
  if (!keepShared && localStorage.getItem(TOKEN_KEY) === token) localStorage.removeItem(TOKEN_KEY);
  sessionStorage.removeItem(TOKEN_KEY);
  token = "";
}

/** Calls `listener` when this tab has no session and adopts one that was started in another tab. */
export function watchOtherTabs(listener) {
  addEventListener("storage", ({ key, newValue }) => {
    if (key !== TOKEN_KEY || !newValue || token) return;
    setSessionToken(newValue);
    listener();
  });
}

/** A sign-in link usually opens in a new tab, so the address is in localStorage too. A tab prefers its own. */
export function saveReturnAddress() {
  if (!location.hash) return;
  const saved = JSON.stringify({ hash: location.hash, time: Date.now() });
  for (const storage of [sessionStorage, localStorage]) storage.setItem(RETURN_KEY, saved);
}

export function takeReturnAddress() {
  const saved = JSON.parse(sessionStorage.getItem(RETURN_KEY) ?? localStorage.getItem(RETURN_KEY));
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(RETURN_KEY);
  return saved && Date.now() - saved.time < RETURN_LIFETIME_MS ? saved.hash : "";
}
