// Formats times, amounts and states.

/** @type {(seconds: number) => string} */
function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.max(0, Math.floor(seconds))}s`;
  if (minutes < 60) return `${minutes}m`;
  const hours = Math.floor(minutes / 60);
  const [large, small] =
    hours < 48 ? [`${hours}h`, `${minutes % 60}m`] : [`${Math.floor(hours / 24)}d`, `${hours % 24}h`];
  return small.startsWith("0") ? large : `${large} ${small}`;
}

/** @type {(run: Row) => string} */
const runTime = (run) =>
  duration(((run.ended_at ? Date.parse(run.ended_at) : Date.now()) - Date.parse(run.started_at)) / 1000);

/** @type {Intl.DateTimeFormatOptions} */
const TIME_OF_DAY = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

/** @type {(time: string | number) => string} */
const clock = (time) => new Date(time).toLocaleTimeString([], TIME_OF_DAY);

/** @type {(time: string) => string} */
function dateAndTime(time) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString([], { year, month: "short", day: "numeric", ...TIME_OF_DAY });
}

/** @type {(count: number) => string} */
const compact = (count) => count.toLocaleString([], { notation: "compact", maximumFractionDigits: 1 });

/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${compact(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(share: number) => string} */
const percent = (share) => `${+(100 * share).toFixed(share > 0.99 ? 2 : 0)}%`;

/** @type {(cost: Cost) => string} */
const shortMoney = (cost) =>
  `${cost.partial ? "≥" : ""}${cost.amount.toFixed(cost.amount < 0.1 ? 4 : 2)} ${cost.currency}`;

/** @type {(cost: Cost) => string} */
const money = (cost) =>
  joined(", ", shortMoney(cost), cost.notional && "notional", cost.assumed && "with an assumed price");

/** @type {(separator: string, ...parts: Child[]) => string} */
const joined = (separator, ...parts) => parts.filter(Boolean).join(separator);

/** @type {(name: string) => string} */
const spaced = (name) => name.replaceAll("_", " ");

/**
 * One of loopwarden's sentences, with its code marked and its times in the reader's zone.
 * @type {(text: string | null | undefined, className?: string) => Child}
 */
function sentence(text, className = "") {
  const local = text?.replace(/(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) UTC/g, (_, day, time) =>
    dateAndTime(`${day}T${time}Z`),
  );
  const parts = local?.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  return text && element("p", { className }, ...(parts ?? []));
}

/** @type {(run: Row) => string} */
function toneOf(run) {
  if (run.failed) return "bad";
  if (run.delivered) return "good";
  if (run.status === "refused") return "wait";
  if (run.outcome === "handed_over" || run.state === "needs_human") return "person";
  if (run.state === "stalled") return "bad";
  if (["throttled", "parked", "paused", "queued"].includes(run.state)) return "wait";
  return ["working", "verifying", "waiting_on_model", "waiting_on_tool"].includes(run.state) ? "busy" : "";
}

/** @type {(run: Row) => HTMLElement} */
const pill = (run) => element("span", { className: `pill ${toneOf(run)}` }, run.status);

/** @type {(run: string, task: string) => HTMLElement} */
const runLink = (run, task) => link(`#/runs/${run}`, task);
