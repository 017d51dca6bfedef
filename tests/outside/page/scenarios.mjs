// What a person does at the page: scenarios.mjs NAME
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import {
  assertItFits,
  button,
  card,
  enter,
  json,
  open,
  page,
  play,
  press,
  questions,
  refreshes,
  region,
  row,
  run,
  see,
  settled,
  sh,
  signIn,
  timeZone,
  token,
  url,
} from "./browser.mjs";

const DRAFT = "--set scope.autonomy=draft";
const notice = page.getByRole("alert");

async function signingInAndOut() {
  await page.addInitScript(() => {
    sessionStorage.seeded ??= localStorage.token = "stored’before";
  });
  await page.goto(url);
  await see("That token was refused.");
  for (const wrong of ["abc’def", "wrong"]) {
    await page.reload();
    await enter(page.getByLabel("token"), wrong);
    await see("That token was refused.");
  }
  await enter(page.getByLabel("token"), token);
  await see("Nothing needs you.");
  await enter(button("Sign out"));
  await page.reload();
  await page.getByLabel("token").waitFor();
  await signIn();
  assert.equal(page.url(), `${url}/#/`);
}

async function aHandedOverRunByKeyboard() {
  const task = "a-task-whose-name-is-much-longer-than-eighteen-characters";
  writeFileSync(
    "../p.toml",
    `restart = { retries = 1, backoff = '10ms' }\nverify = ['echo "<script>alert(2)</script>"; false']`,
  );
  const agent = `echo '<img src=x onerror=alert(1)>'; seq -s '' 300; ! grep 'A person' "$LOOPWARDEN_FEEDBACK" || sleep 600`;
  run(`--detach --task ${task} --policy ../p.toml`, agent);
  await signIn();
  await see("verification failed", card(task));
  assert.ok(await row(task).evaluate(({ firstChild: name }) => name.scrollWidth <= name.clientWidth));

  await enter(card(task).getByRole("link", { name: task }));
  await see("<img src=x onerror=alert(1)>", region("Output"));
  await page.reload();
  await see("<script>alert(2)</script>", region("Verification"));
  assert.equal(await page.locator("body img, body script").count(), 0);
  await assertItFits();
  await page.goBack();

  await enter(button("Acknowledge", region("Needs you")));
  await see(`${task}: reminders have ended`, notice);
  assert.deepEqual(json("incidents"), []);
  const reply = region("Acknowledged, and still waiting").getByLabel(`Reply to ${task}`);
  await reply.fill("use port ");
  await refreshes(2);
  await page.keyboard.type("8080\n");
  await card(task).waitFor({ state: "detached" });

  await enter(row(task));
  await see("A person says: use port 8080", region("Screen"));
  // The line with the run's time changes at every refresh.
  await page.getByText(" to now, ").selectText();
  const selected = () => page.evaluate(() => String(getSelection()));
  const before = await selected();
  await refreshes(2);
  assert.equal(await selected(), before);
  await enter(button("Pause"));
  await button("Resume").waitFor();
  assert.equal(json("show last").state, "paused");
  await enter(button("Stop"));
  await see("stop was requested", region("Cause"));
  assert.match(questions.at(-1), /saved first/);
}

async function drafts() {
  for (const task of ["one", "two", "three"]) run(`--task ${task} ${DRAFT}`, `echo 'line of ${task}' >${task}.txt`);
  await signIn();
  for (const task of ["one", "two", "three"]) await see(`+line of ${task}`, card(task));
  await settled();
  const { x, y } = await button("Approve", card("three")).boundingBox();
  await page.mouse.click(x + 9, y + 9);
  await page.mouse.click(x + 9, y + 9);
  // This tap comes in the very instant in which the next card has taken the place.
  const second = await page.evaluateHandle(
    ([x, y]) =>
      new Promise((resolve) => {
        const look = () => {
          const target = document.elementFromPoint(x, y);
          if (document.body.ariaBusy || document.querySelector("[aria-label=three]")) return setTimeout(look);
          target.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 }));
          resolve(target);
        };
        look();
      }),
    [x + 9, y + 9],
  );
  assert.equal(await second.textContent(), "Approve");
  await refreshes(1);
  assert.deepEqual(
    json("ps --all").map((one) => one.review),
    ["approved", null, null],
  );

  await press(button("Acknowledge", card("two")));
  await press(button("Reject", region("Acknowledged, and still waiting")));
  await row("two", "rejected").waitFor();
  await see("1 of 2 runs", region("Errors"));

  await open(`/incidents/${json("show one").incidents[0].id}`);
  await press(card("one").getByRole("link", { name: "one", exact: true }));
  await press(page.getByText("More actions"));
  await press(button("Reject and revert…"));
  await button("Undo the revert").waitFor();
  // The button comes as soon as the revert is recorded, which is before the files are changed.
  await settled();
  assert.match(questions.at(-1), /one\.txt/);
  assert.equal(sh("ls one.txt 2>/dev/null || true"), "");
  await press(button("Undo the revert"));
  await see("put back", notice);
  assert.equal(sh("cat one.txt"), "line of one");
}

async function anEndedRun() {
  const step = `echo '{"tool":"shell","input":"make","output":"no rule","failed":true}' >>$LOOPWARDEN_STEPS`;
  run("--task late --set run.deadline=2s", `${step}; echo new >new.txt; echo K=v >.env; test -e ../go || sleep 600`);
  await signIn();
  await see("1 step,", region("Traffic"));
  await press(row("late", "stopped by policy").and(page.locator(".bad")));
  await see("deadline", region("Cause"));
  await see("shell make → no rule", region("Steps"));
  await see("+new", region("Diff"));
  await see("Not saved: .env", region("Saved work"));
  await press(page.getByText("More actions"));
  sh("rm new.txt; touch ../go");
  await press(button("Restore"));
  await see("1 change restored", notice);
  assert.equal(sh("cat new.txt"), "new");
  const [download] = await Promise.all([page.waitForEvent("download"), press(button("Download a bug report"))]);
  assert.equal(JSON.parse(readFileSync(await download.path())).report.task, "late");
  await enter(page.getByLabel("A setting"), "run.deadlin=1h");
  await see("did you mean", notice);
  await page.getByLabel("A setting").fill("");
  await enter(page.getByLabel("A setting"), "run.deadline=1h");
  await see("late: started again", notice);
  assert.equal(json("wait late").outcome, "done");
  await press(page.getByRole("link", { name: "a later run" }));
  await see("# The earlier run", region("Diff"));

  run("--task ci", "true");
  await open(`/runs/${json("show ci").id}`);
  await see("ci", page.getByRole("heading"));
  await press(page.getByText("More actions"));
  await enter(page.getByLabel("What failed elsewhere"), "the lint step failed");
  await see("failed later");
  assert.equal(json("wait ci").follows_failure, true);

  sh("mkdir ../plain; cd ../plain; loopwarden run --detach --task plain -- sleep 600");
  await open(`/runs/${json("show plain").id}`);
  await press(button("Stop"));
  await see("stop was requested", region("Cause"));
  assert.match(questions.at(-1), /outside git, so no checkpoint/);
  sh("loopwarden prune --set retention.age=1ms");
  await see("It was removed.");
  await see("live", page.getByRole("status"));
}

async function holdsAndHistory() {
  writeFileSync("../slo.toml", "[[slo]]\nobjective = '50%'\nwindow = '7d'\nmin_runs = 2\nwhen_spent = 'freeze'");
  run("--task first --label shop --policy ../slo.toml", "exit 1");
  await signIn();
  await see("too few runs", region("success"));
  await see("over 7d", region("success"));
  run("--task second --policy ../slo.toml", "exit 2");
  sh("loopwarden breakers trip task:x --for 3h");
  await press(button("Pause all"));

  await press(page.getByRole("link", { name: "History" }));
  const format = { timeZone, hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  await see(new Date(json("breakers")[0].until).toLocaleTimeString("en-US", format), card("breaker"));
  for (const kind of ["freeze", "breaker", "pause"]) {
    await press(button("Lift", card(kind)));
    await card(kind).waitFor({ state: "detached" });
  }
  assert.equal(json("slo --policy ../slo.toml")[0].overrides[0].reason, "it is mended");
  sh("loopwarden run --task x --policy ../slo.toml -- true");

  await page.getByLabel("Label").selectOption("shop");
  await page.getByLabel("From").fill("2020-01-01T00:00");
  await press(button("Find"));
  await row("second").waitFor({ state: "detached" });
  await page.reload();
  await row("first", "failed").waitFor();
  assert.equal(await page.getByLabel("Label").inputValue(), "shop");
  await open("/history?limit=2");
  await press(page.getByRole("link", { name: "Older" }));
  await row("x").waitFor({ state: "detached" });
  assert.equal(await row("").count(), 1);
}

async function serveHangs() {
  run(`--task draft ${DRAFT}`, "true");
  await signIn();
  await see("It has changed no file.");
  const { pid } = JSON.parse(readFileSync("../state/daemon.json"));
  process.kill(pid, "SIGSTOP");
  await press(button("Approve"));
  await see("Sending…", notice);
  await see("did not answer in time. It may still act", notice);
  await see(/waiting|Out of date/, page.getByRole("status"));
  process.kill(pid, "SIGKILL");
  await see("loopwarden cannot be reached", page.getByRole("status"));
}

async function oneCauseOfFiveFailures() {
  await signIn();
  await see("/secret", card("a"));
  assert.equal(await page.getByRole("article").count(), 1);
  assert.deepEqual((await page.getByRole("article").getByRole("heading").innerText()).split(", ").sort(), [..."abcde"]);
  sh("chmod 644 secret");
  await press(button("Retry all 5"));
  await see("5 of 10 runs", region("Errors"));
  await see("Nothing needs you.");
}

async function aDialog() {
  await signIn();
  await see("touch allowed", card("ask"));
  await press(button("Allow once"));
  await see("Which colour?", card("ask"));
  await press(button("2. Blue"));
  await see("ask: answered", notice);
  await press(row("ask"));
  await see("All finished.", region("Screen"));
  await see("tokens of context", region("Cost and context"));
  await see("All finished.", region("Last words"));
  await press(page.getByText("More actions"));
  await enter(page.getByLabel("A message for its prompt"), "--one-more-thing");
  await see("it has your message", notice);
}

const scenarios = {
  signingInAndOut,
  aHandedOverRunByKeyboard,
  drafts,
  anEndedRun,
  holdsAndHistory,
  serveHangs,
  oneCauseOfFiveFailures,
  aDialog,
};
await play(scenarios[process.argv[2]]);
