// Shows the view that the address names, keeps it fresh, and signs in and out.

const REFRESH_EVERY = 2000;
/** The header stops saying "live" when an answer takes this long. */
const LATE_AFTER = 2500;

/** @type {{ address: string, view: View, holds: Hold[] } | null} */
let shown = null;
let refreshes = 0;
/** An answer that an answer to a later refresh has overtaken is dropped. */
let newestAnswered = 0;

/** @type {(address: string) => Promise<View>} */
async function loadView(address) {
  const { pathname, searchParams } = new URL(address.replace(/^#\/*/, ""), "file:///");
  const [, kind, name] = pathname.split("/");
  try {
    if (kind === "runs" && name) return await runView(name);
    if (kind === "incidents" && name) return await incidentView(name);
    return await (kind === "history" ? historyView(searchParams) : fleetView());
  } catch (error) {
    if (statusOf(error) !== 404 && statusOf(error) !== 400) throw error;
    const wasShown = shown?.address === address && !shown.view.isMissing;
    const missing = wasShown ? "It was removed." : "Nothing has this address. It may have been removed.";
    if (shown?.address === address && !wasShown) return shown.view;
    const words = statusOf(error) === 404 ? missing : "This address has a filter that cannot be read.";
    return {
      title: "",
      isMissing: true,
      draw: () => [section("Not found", box("card", words), link("#/", "‹ The whole fleet"))],
    };
  }
}

function redraw() {
  if (!shown) return;
  const { address, view, holds } = shown;
  document.title = joined(" ", view.title, "loopwarden");
  Object.assign(byId("held"), { hidden: holds.length === 0, textContent: counted(holds.length, "hold") });
  update(byId("holds"), holds.map(holdCard));
  update(byId("view"), [keyed(address, box("", ...view.draw()))]);
  fadeInMovedButtons();
}

/** @type {(className: string, textContent: string) => void} */
function showConnection(className, textContent) {
  if (byId("pulse").textContent !== textContent) Object.assign(byId("pulse"), { className, textContent });
}

function showWhetherSignedIn() {
  byId("login").hidden = Boolean(localStorage.token);
  byId("signed-in").hidden = !localStorage.token;
}

function signOut() {
  localStorage.removeItem("token");
  shown = null;
  slowAnswers.clear();
  for (const name of ["holds", "view"]) byId(name).replaceChildren();
  showWhetherSignedIn();
}

/** @type {(token: string) => Promise<void>} */
async function signIn(token) {
  try {
    await call("breakers", { token });
    localStorage.token = token;
    byId("notice").togglePopover(false);
    await refresh();
  } catch (error) {
    notify(messageOf(error), 30);
  }
}

/** @type {() => Promise<void>} */
async function refresh() {
  showWhetherSignedIn();
  if (!localStorage.token) return;
  const [address, number] = [location.hash, ++refreshes];
  const late = setTimeout(() => number > newestAnswered && showConnection("wait", "waiting for an answer"), LATE_AFTER);
  const [loaded] = await Promise.allSettled([Promise.all([loadView(address), call("holds")])]);
  clearTimeout(late);
  if (number < newestAnswered || address !== location.hash || !localStorage.token) return;
  newestAnswered = number;
  if (loaded.status === "fulfilled") {
    const isAnotherView = shown?.address !== address;
    if (isAnotherView) slowAnswers.clear();
    shown = { address, view: loaded.value[0], holds: loaded.value[1] };
    showConnection("good", "live");
    redraw();
    if (isAnotherView) scrollTo(0, history.state?.scrolled ?? 0);
  } else if (statusOf(loaded.reason) === 401) {
    signOut();
    notify(messageOf(loaded.reason), 30);
  } else {
    if (statusOf(loaded.reason) === 0) pendingAction?.abort();
    showConnection("bad", `Out of date: ${messageOf(loaded.reason)}`);
  }
}

/** @type {() => Promise<void>} */
async function followAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token === null) return refresh();
  history.replaceState(null, "", "#/");
  showWhetherSignedIn();
  await signIn(token);
}

/** @type {() => Promise<void>} */
async function poll() {
  try {
    if (!document.hidden) await followAddress();
  } finally {
    setTimeout(poll, REFRESH_EVERY);
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (byId("token"));
  signIn(input.value.trim());
  input.value = "";
};
byId("sign-out").onclick = signOut;
byId("held").onclick = () => scrollTo(0, 0);
byId("notice").onclick = () => byId("notice").togglePopover(false);
document.addEventListener("click", ignoreStrayTap, { capture: true });
// A view is drawn too late for the browser to restore its own place on Back.
history.scrollRestoration = "manual";
document.addEventListener("click", () => history.replaceState({ scrolled: scrollY }, ""));
document.onvisibilitychange = followAddress;
addEventListener("hashchange", followAddress);
poll();
