// Formats numbers, times and codes as text.

let clockOffsetMs = 0;

/** Relative times follow the server's clock, since the device's may be wrong. */
export const setServerTime = (time) => (clockOffsetMs = time - Date.now());
export const getServerTime = () => Date.now() + clockOffsetMs;

export const formatCount = (number) => number.toLocaleString("en");

export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Adds thousands separators to a decimal string, without converting it to a number and losing precision. */
export const formatAmount = (text) =>
  text.replace(/^\d+/, (integerPart) => integerPart.replace(/\B(?=(\d{3})+$)/g, ","));

export const formatAmounts = (amountByMeter) =>
  Object.entries(amountByMeter)
    .filter(([meter]) => meter !== "calls")
    .map(([meter, amount]) => `${formatAmount(amount)} ${meter}`)
    .join(", ");

export function formatDuration(milliseconds) {
  const seconds = Math.max(Math.round(milliseconds / 1000), 0);
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3570) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 360) / 10} h` : `${Math.round(seconds / 8640) / 10} days`;
}

export function formatRelativeTime(timestamp) {
  const elapsedMs = getServerTime() - new Date(timestamp);
  return elapsedMs < 60000 ? "just now" : `${formatDuration(elapsedMs)} ago`;
}

function createTimeFormatter(options) {
  const format = new Intl.DateTimeFormat("en", { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...options });
  return (timestamp) => format.format(new Date(timestamp));
}

const DAY_OPTIONS = { month: "short", day: "numeric", timeZoneName: "short" };
export const formatDateTime = createTimeFormatter({ ...DAY_OPTIONS, year: "numeric", second: "2-digit" });
export const formatShortTime = createTimeFormatter(DAY_OPTIONS);
export const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

export const formatCode = (code) => code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");
