// Opens the page in Chromium, and gives a scenario the page and the command line.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";

const { chromium } = createRequire(new URL("../../../target/outside/", import.meta.url))("playwright-core");
const [device, colorScheme] = process.env.SCREEN.split(" ");
const hasTouch = device === "phone";
const viewport = hasTouch ? { width: 360, height: 740 } : { width: 1440, height: 900 };
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });

export const { PAGE: url, TOKEN: token } = process.env;
// A zone that differs from UTC even in its minutes.
export const timeZone = "Asia/Kathmandu";
export const page = await browser.newPage({ viewport, hasTouch, colorScheme, locale: "en-US", timezoneId: timeZone });
/** What each `confirm` and `prompt` has asked. All are accepted. */
export const questions = [];

const troubles = [];
page.setDefaultTimeout(60_000);
page.on("pageerror", (error) => troubles.push(error));
page.on("request", (request) => request.url().startsWith(url) || troubles.push(request.url()));
page.on("dialog", (dialog) => {
  (dialog.type() === "alert" ? troubles : questions).push(dialog.message());
  dialog.accept("it is mended");
});

export const sh = (script) => execFileSync("sh", ["-c", script], { encoding: "utf8" }).trim();
export const json = (command) => JSON.parse(sh(`loopwarden ${command} --json`));
export const run = (options, agent) =>
  execFileSync("sh", ["-c", `loopwarden run ${options} -- sh -c "$0" >/dev/null 2>&1 || true`, agent]);

export const card = (name) => page.getByRole("article", { name });
export const region = (name) => page.getByRole("region", { name, exact: true });
export const row = (task, status = "") => page.locator("a.row").filter({ hasText: new RegExp(`^${task}${status}`) });
export const button = (name, within = page) => within.getByRole("button", { name, exact: true });
export const see = (text, within = page) => within.getByText(text).first().waitFor();
export const open = (address) => page.goto(`${url}/#${address}`);

export async function signIn() {
  await open(`token=${token}`);
  await see("live", page.getByRole("status"));
}

export async function refreshes(count) {
  for (let done = 0; done < count; done++) await page.waitForResponse(/holds$/);
}

export async function settled() {
  await page.waitForFunction(() => !document.body.ariaBusy && document.getAnimations().length === 0);
}

/** Taps until the tap is taken, since a button that has just moved takes none. */
export async function press(target) {
  await target.waitFor();
  await page.evaluate(() => {
    window.wasTaken = false;
    addEventListener("click", () => Object.assign(window, { wasTaken: true }), { once: true });
  });
  while (!(await page.evaluate(() => window.wasTaken))) {
    await settled();
    await (hasTouch ? target.tap() : target.click());
  }
}

export async function enter(target, text = "") {
  await target.waitFor();
  await settled();
  for (let presses = 0; !(await target.evaluate((element) => element === document.activeElement)); presses++) {
    assert.ok(presses < 80, `the keyboard does not reach ${target}`);
    await page.keyboard.press("Tab");
  }
  await page.keyboard.type(text);
  await page.keyboard.press("Enter");
}

export async function assertItFits() {
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
}

export async function play(scenario) {
  try {
    await scenario();
    await assertItFits();
    assert.deepEqual(troubles, []);
  } catch (error) {
    console.error(troubles, await page.locator("body").innerText());
    throw error;
  } finally {
    await browser.close();
  }
}
