// Talks to the API. The token is kept in localStorage, since a cookie would also go to the host's other ports.

const REFRESH_EVERY = 2000;
const dialog = /** @type {HTMLDialogElement} */ (byId("run"));
let openedRun = "";
let noticeTimer = 0;

/** @type {(path: string, body?: object) => Promise<any>} */
async function call(path, body) {
  const headers = { authorization: `Bearer ${localStorage.token}` };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(10_000) };
  const answer = await fetch(`api/v1/${path}`, { headers, ...request });
  const content = await answer.json();
  if (answer.status === 401) localStorage.removeItem("token");
  if (!answer.ok) throw new Error(answer.status === 401 ? "That token was refused." : content.error);
  return content;
}

/** @type {(result: unknown) => void} */
function notify(result) {
  const notice = byId("notice");
  notice.textContent = result instanceof Error ? result.message : String(result);
  notice.togglePopover(false);
  notice.togglePopover(true);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => notice.togglePopover(false), 6000);
}

/** @type {(path: string, text?: string) => Promise<boolean>} */
async function act(path, text) {
  try {
    notify((await call(path, { text, by: "the page" })).result ?? "Done.");
    return true;
  } catch (error) {
    notify(error);
    return false;
  } finally {
    refresh();
  }
}

/** @type {(id: string) => Promise<void>} */
async function readRun(id) {
  const [run, { output }] = await Promise.all([call(`runs/${id}`), call(`runs/${id}/output`)]);
  if (id === openedRun) showRun(run, output);
}

/** @type {(id: string) => void} */
function openRun(id) {
  openedRun = id;
  byId("run-title").textContent = "…";
  for (const name of ["facts", "output"]) byId(name).replaceChildren();
  dialog.showModal();
  readRun(id).catch(notify);
}

/** @type {() => Promise<void>} */
async function refresh() {
  const pulse = byId("pulse");
  try {
    if (localStorage.token) {
      const [overview, slos] = await Promise.all([call("overview"), call("slos"), dialog.open && readRun(openedRun)]);
      showFleet(overview, slos);
      Object.assign(pulse, { className: "good", textContent: "live" });
    }
  } catch (error) {
    Object.assign(pulse, { className: "bad", textContent: "no connection; this may be stale" });
    if (!localStorage.token) notify(error);
  }
  byId("login").hidden = Boolean(localStorage.token);
  byId("fleet").hidden = pulse.hidden = !localStorage.token;
}

/** @type {() => Promise<void>} */
async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, REFRESH_EVERY);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.token = /** @type {HTMLInputElement} */ (byId("token")).value.trim();
  refresh();
};
byId("close").onclick = () => dialog.close();
document.onvisibilitychange = refresh;
poll();
