// Sends what a person does, tells how it went, and keeps a tap from landing on what it was not meant for.

/** Buttons that have just appeared, moved or changed take no tap for this long. */
const SETTLE_FOR = 600;

/** @type {WeakMap<Element, string>} */
const placesOfButtons = new WeakMap();
/** @type {AbortController | null} */
let pendingAction = null;
let noticeTimer = 0;

/** @type {(text: string, seconds: number) => void} */
function notify(text, seconds) {
  const notice = byId("notice");
  notice.textContent = text;
  notice.togglePopover(true);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.togglePopover(false), 1000 * seconds);
}

/**
 * Posts to each target in turn, and returns whether all took it.
 * @type {(targets: Target[], body?: object) => Promise<boolean>}
 */
async function act(targets, body = {}) {
  if (pendingAction) return false;
  pendingAction = new AbortController();
  document.body.ariaBusy = "true";
  notify("Sending…", SLOW_WITHIN / 1000);
  const lines = [];
  let isDone = true;
  for (const { name, path, done } of targets) {
    const signal = AbortSignal.any([pendingAction.signal, AbortSignal.timeout(SLOW_WITHIN)]);
    try {
      const { result } = await call(path, { body: { by: "the page", ...body }, signal });
      lines.push(`${name}: ${done ?? result}`);
    } catch (error) {
      isDone = false;
      const isUnanswered = statusOf(error) === 0;
      lines.push(
        `${name}: ${messageOf(error)}${isUnanswered ? " It may still act on this, so look before you repeat it." : ""}`,
      );
      if (isUnanswered) break;
    }
  }
  notify(lines.join("\n"), isDone ? 6 : 30);
  // The old buttons stay off until the page shows what has become of them.
  if (isDone) await refresh();
  pendingAction = null;
  document.body.ariaBusy = null;
  return isDone;
}

/** @type {(label: string, onclick: () => unknown, className?: string) => HTMLElement} */
const button = (label, onclick, className = "") => element("button", { type: "button", onclick, className }, label);

/** @type {(label: string, targets: Target[], question?: string) => HTMLElement} */
const action = (label, targets, question) => button(label, () => (!question || confirm(question)) && act(targets));

/** @type {(...buttons: Child[]) => Child} */
const buttonRow = (...buttons) => buttons.some(Boolean) && box("actions", ...buttons);

/** @type {(field: Partial<HTMLInputElement>, verb: string, send: (text: string) => Promise<boolean>) => HTMLElement} */
function textForm(field, verb, send) {
  /** @type {(event: Event) => Promise<void>} */
  async function onsubmit(event) {
    event.preventDefault();
    const form = /** @type {HTMLFormElement} */ (event.currentTarget);
    if (await send(String(new FormData(form).get("text")))) form.reset();
  }
  const input = element("input", { name: "text", required: true, autocomplete: "off", ...field });
  return keyed(
    `${field.ariaLabel}`,
    element("form", { className: "actions", onsubmit }, input, element("button", {}, verb)),
  );
}

/** Call it after each redraw. The fade both marks the buttons that take no tap, and shows why. */
function fadeInMovedButtons() {
  for (const row of document.querySelectorAll("#signed-in .actions")) {
    const place = `${Math.round(row.getBoundingClientRect().top + scrollY)} ${row.textContent}`;
    if (placesOfButtons.get(row) !== place) row.animate({ opacity: [0.25, 0.6] }, SETTLE_FOR);
    placesOfButtons.set(row, place);
  }
}

/** @type {(event: MouseEvent) => void} */
function ignoreStrayTap(event) {
  const row = event.target instanceof HTMLButtonElement && event.target.closest(".actions");
  // A key press has no `detail`, and goes to the button that has the focus wherever that has moved.
  if (row && (pendingAction || (event.detail > 0 && row.getAnimations().length > 0))) {
    event.stopPropagation();
    event.preventDefault();
  }
}
