// A person at the page, with only the keyboard: page.mjs URL TOKEN WIDTH HEIGHT light|dark
import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [url, token, width, height, colorScheme] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
const page = await browser.newPage({ viewport: { width: +width, height: +height }, colorScheme });
page.setDefaultTimeout(60_000);
const troubles = [];
page.on("pageerror", (error) => troubles.push(error));
page.on("request", (request) => request.url().startsWith(url) || troubles.push(request.url()));
page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : troubles.push(dialog.message())));

async function tabTo(target) {
  await target.waitFor();
  for (let presses = 0; !(await target.evaluate((element) => element === document.activeElement)); presses++) {
    assert.ok(presses < 60, `the keyboard does not reach ${target}`);
    await page.keyboard.press("Tab");
  }
}

async function enter(target, text = "") {
  await tabTo(target);
  await page.keyboard.type(text);
  await page.keyboard.press("Enter");
}

const card = (task) => page.getByRole("article", { name: task });
const button = (name, within = page) => within.getByRole("button", { name });
const dialog = page.getByRole("dialog");

await page.goto(url);
await enter(page.getByLabel("token"), "wrong");
await page.getByText("That token was refused.").waitFor();
await page.getByLabel("token").fill("");
await enter(page.getByLabel("token"), token);

await card("login").getByText("verification failed").waitFor();
await enter(button("login ›"));
await dialog.getByRole("region", { name: "Output" }).getByText("<img src=x onerror=alert(1)>").waitFor();
await dialog.locator("pre").getByText("<script>alert(2)</script>").waitFor();
assert.equal(await page.locator("body img, body script").count(), 0);
assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
await page.keyboard.press("Escape");

await tabTo(page.getByLabel("Reply to login"));
await page.keyboard.type("use port ");
for (const _ of [1, 2]) await page.waitForResponse(/overview/);
await page.keyboard.type("8080\n");
await card("login").waitFor({ state: "detached" });
await enter(button("Approve", card("draft")));
await button(/^draft done/).waitFor();
await enter(button("Acknowledge", card("late")));
await page.getByText("Nothing needs you.").waitFor();

await enter(button(/^login (?!›)/));
await dialog.getByText("A person says: use port 8080").waitFor();
await enter(button("Stop", dialog));
await dialog.getByText("stop was requested").waitFor();
assert.deepEqual(troubles, []);
await browser.close();
