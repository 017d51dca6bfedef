// Builds elements and formats values. Strings only ever become text nodes, so an agent's text is never markup.

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string | null | false)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function element(tag, properties, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children.filter((child) => child !== null && child !== false));
  return created;
}

/** @type {(className: string, ...children: (Node | string | null | false)[]) => HTMLElement} */
const box = (className, ...children) => element("div", { className }, ...children);

/**
 * Changes only what differs, so that focus, scrolling and half-typed text outlast a refresh.
 * @type {(parent: HTMLElement, children: Keyed[]) => void}
 */
function show(parent, children) {
  const focused = document.activeElement;
  const known = new Map([...parent.children].map((child) => [child.getAttribute("data-key"), child]));
  const wanted = children.map(([key, fresh]) => {
    fresh.dataset.key = key;
    return update(known.get(key), fresh);
  });
  if (wanted.length !== parent.children.length || wanted.some((child, index) => child !== parent.children[index])) {
    parent.replaceChildren(...wanted);
    if (focused instanceof HTMLElement) focused.focus({ preventScroll: true });
  }
}

/** @type {(old: Node | undefined, fresh: Node) => Node} */
function update(old, fresh) {
  if (old?.isEqualNode(fresh)) return old;
  const isAlike =
    old instanceof HTMLElement && old.tagName === fresh.nodeName && old.childNodes.length === fresh.childNodes.length;
  if (!isAlike || !(fresh instanceof HTMLElement)) return fresh;
  Object.assign(old, { className: fresh.className, title: fresh.title, onclick: fresh.onclick });
  old.style.cssText = fresh.style.cssText;
  for (const [index, child] of [...fresh.childNodes].entries()) {
    const updated = update(old.childNodes[index], child);
    if (updated === child) old.childNodes[index].replaceWith(updated);
  }
  return old;
}

/** @type {(from: number, to: number, className?: string) => HTMLElement} */
function bar(from, to, className = "") {
  const created = element("span", { className });
  created.style.left = `${100 * from}%`;
  if (!className) created.style.width = `${100 * (to - from)}%`;
  return created;
}

/** @type {(seconds: number) => string} */
function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.max(0, Math.round(seconds))}s`;
  return minutes < 60 ? `${minutes}m` : `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

/** @type {(time: string | number) => string} */
const clock = (time) => new Date(time).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

/** @type {(count: number) => string} */
const compact = (count) => count.toLocaleString([], { notation: "compact", maximumFractionDigits: 1 });

/** @type {(cost: Cost) => string} */
const amount = (cost) => `${cost.amount.toFixed(cost.amount < 1 ? 4 : 2)} ${cost.currency}`;

/** @type {(cost: Cost) => string} */
const money = (cost) => `${amount(cost)}${cost.notional ? ", notional" : ""}`;

/** @type {(name: string) => string} */
const spaced = (name) => name.replaceAll("_", " ");

const TONES = {
  person: ["needs_human", "handed_over"],
  bad: ["stalled", "failed", "lost"],
  wait: ["throttled", "parked", "paused", "queued", "stopped"],
  good: ["verified", "done"],
  busy: ["working", "verifying", "waiting_on_model", "waiting_on_tool"],
};

/** @type {(run: Status) => string} */
const toneOf = (run) =>
  Object.entries(TONES).find(([, states]) => states.includes(run.outcome ?? run.state))?.[0] ?? "";

/** @type {(run: Status) => HTMLElement} */
const pill = (run) => element("span", { className: `pill ${toneOf(run)}` }, spaced(run.outcome ?? run.state));

/** @type {(text: string) => (Node | string)[]} */
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
