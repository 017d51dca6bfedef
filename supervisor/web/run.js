// One run: what became of it, the evidence, and all that can be done to it.

/** A working agent's diff is read again this often. */
const DIFF_EVERY = 15_000;

/** @type {(run: Run, verb: string, done?: string) => Target[]} */
const onRun = (run, verb, done) => [{ name: run.task, path: `runs/${run.id}/${verb}`, done }];

/** @type {(run: Run, summary: Summary) => string | null} */
function whyNothingIsSaved(run, { has_checkpoints }) {
  if (!run.repository) return "It is outside git, so no checkpoint is made. Its files stay as they are.";
  return has_checkpoints ? null : "Its policy makes no checkpoint. Its files stay as they are.";
}

/** @type {(run: Run) => Promise<void>} */
async function revertAfterPreview(run) {
  try {
    const signal = AbortSignal.timeout(SLOW_WITHIN);
    const { result } = await call(`runs/${run.id}/reject`, { body: { revert: true, dry_run: true }, signal });
    if (confirm(`Reject ${run.task}, and revert its work?\n\n${result}`))
      await act(onRun(run, "reject"), { revert: true });
  } catch (error) {
    notify(`${run.task}: ${messageOf(error)}`, 30);
  }
}

/** @type {(run: Run) => Promise<void>} */
async function downloadBundle(run) {
  try {
    const bundle = await call(`runs/${run.id}/bundle`, { signal: AbortSignal.timeout(SLOW_WITHIN) });
    const href = URL.createObjectURL(new Blob([JSON.stringify(bundle, null, 2)], { type: "application/json" }));
    element("a", { href, download: `loopwarden-${run.id}.json` }).click();
  } catch (error) {
    notify(`${run.task}: ${messageOf(error)}`, 30);
  }
}

/** @type {(run: Run, summary: Summary) => Child} */
function mainButtons(run, summary) {
  const isLive = run.outcome === null;
  const isHeld = run.state === "paused" || run.state === "parked";
  const saving =
    whyNothingIsSaved(run, summary) ??
    (run.checkpoint_problem
      ? `Its last checkpoint failed: ${run.checkpoint_problem}.`
      : "Its uncommitted work is saved first.");
  return buttonRow(
    isHeld && action("Resume", onRun(run, "resume", "resumed")),
    isLive && !isHeld && run.attempts > 0 && action("Pause", onRun(run, "pause", "paused")),
    isLive && action("Stop", onRun(run, "stop", "it is being stopped"), `Stop ${run.task}? ${saving}`),
    !isLive && !summary.successor && action("Retry", onRun(run, "retry", "started again"), `Start ${run.task} again?`),
  );
}

/** @type {(run: Run, hasCard: boolean) => HTMLElement} */
function otherActions(run, hasCard) {
  const isLive = run.outcome === null;
  const isAtWork = isLive && run.attempt_started_at !== null;
  const canReview = run.review === null && !hasCard && !isLive;
  /** @type {(placeholder: string, verb: string, targets: Target[], field?: string) => HTMLElement} */
  const form = (placeholder, verb, targets, field = "text") =>
    textForm({ placeholder, ariaLabel: placeholder }, verb, (text) =>
      act(targets, { [field]: field === "set" ? [text] : text }),
    );
  return folded(
    "More actions",
    isAtWork && form("A message for its prompt", "Send", onRun(run, "send", "it has your message")),
    !isAtWork && form("What to tell the agent", "Retry", onRun(run, "retry", "started again")),
    !isLive && form("A setting: budget.cost=40", "Retry", onRun(run, "retry", "started again"), "set"),
    form("What failed elsewhere, as in CI", "Report", onRun(run, "fail", "it has the failure")),
    buttonRow(
      canReview && action("Approve", onRun(run, "approve", "approved")),
      canReview && action("Reject", onRun(run, "reject", "rejected"), `Reject the work of ${run.task}?`),
      run.baseline && run.review !== "approved" && button("Reject and revert…", () => revertAfterPreview(run)),
      run.baseline && run.review === "rejected" && action("Undo the revert", onRun(run, "undo-revert")),
      run.checkpoint &&
        action("Restore", onRun(run, "restore"), "Bring its saved files back into its worktree? Newer files are kept."),
      button("Download a bug report", () => downloadBundle(run)),
    ),
  );
}

/** @type {(agent: Agent) => Child} */
function contextOf({ name, context: { used, limit, compactions } }) {
  const share = used !== null && limit ? used / limit : null;
  const tokens = used !== null && `${compact(used)}${limit ? ` of ${compact(limit)}` : ""} tokens of context`;
  const words = joined(", ", tokens, compactions && counted(compactions, "compaction"));
  return words && box("stack busy", `${name}: ${words}`, share !== null && box("track", bar(0, Math.min(1, share))));
}

/** @type {(run: Run, summary: Summary) => Child[]} */
function savedWork(run, summary) {
  const newest = run.checkpoints.at(-1);
  const none =
    run.outcome === null ? "Nothing has been saved yet." : "It left no uncommitted work that could be saved.";
  const unlisted = run.left_out_total - run.left_out.length;
  return [
    ...run.committed.map(({ id, subject }) =>
      sentence(`\`${id.slice(0, 7)}\` on ${run.branch ?? "no branch"}: ${subject}`),
    ),
    newest && run.checkpoint
      ? sentence(
          `${counted(newest.files, "uncommitted file")} in \`${run.checkpoint}\`, from ${dateAndTime(newest.at)}`,
        )
      : sentence(whyNothingIsSaved(run, summary) ?? (run.checkpoint_problem ? null : none)),
    sentence(run.repository && run.checkpoint_problem && `A checkpoint failed: ${run.checkpoint_problem}`, "toned bad"),
    ...run.left_out.map(({ path, reason }) => sentence(`Not saved: \`${path}\` (${reason})`, "toned wait")),
    unlisted > 0 && sentence(`Not saved: ${counted(unlisted, "more file")}`, "toned wait"),
  ];
}

/** @type {(run: Run, row: Row) => Child} */
function stepsOf(run, row) {
  if (row.steps === 0) return null;
  const { value, problem } = readInBackground(`runs/${run.id}/steps`, `${row.steps}`);
  /** @type {(step: Step) => HTMLElement} */
  const line = ({ at, tool, input, output, failed }) =>
    element(
      "span",
      { className: failed ? "bad" : "" },
      `${clock(at)} ${tool} ${input}${failed ? ` → ${output}` : ""}\n`,
    );
  if (!value) return sentence(problem ?? "Reading the steps…", "soft");
  return scroller(
    "at-end",
    value.earlier > 0 && `… ${counted(value.earlier, "earlier step")}\n`,
    ...value.steps.map(line),
  );
}

/** @type {(run: Run) => Child[]} */
function usageOf({ usage, model_calls, agents }) {
  const tokens = usage && `${compact(usage.input_tokens)} tokens in, ${compact(usage.output_tokens)} out`;
  const words = usage
    ? joined(" · ", usage.cost && money(usage.cost), tokens, counted(model_calls, "call"))
    : "Unmetered.";
  return [sentence(words), ...agents.map(contextOf)];
}

/** @type {(run: Run, summary: Summary) => HTMLElement} */
function runHeading(run, { row, successor }) {
  const times = `${dateAndTime(run.started_at)} to ${run.ended_at ? dateAndTime(run.ended_at) : "now"}, ${runTime(row)}`;
  return box(
    "stack title",
    box("heading", element("h2", {}, run.task), pill(row)),
    box("soft", joined(" · ", times, run.agent, run.label, counted(run.attempts, "attempt"), run.id)),
    successor && box("", "It was started again as ", runLink(successor, "a later run"), "."),
    run.follows && box("soft", "It carries on ", runLink(run.follows, "an earlier run"), "."),
    run.parent && box("soft", "It is part of ", runLink(run.parent, "another run"), "."),
  );
}

/** @type {(name: string) => Promise<View>} */
async function runView(name) {
  /** @type {Run} */
  const run = await call(`runs/${name}`);
  /** @type {[Summary, { output: string }]} */
  const [summary, { output }] = await Promise.all([call(`runs/${run.id}/summary`), call(`runs/${run.id}/output`)]);
  const { row, decisions } = summary;
  const isAtWork = run.outcome === null && run.attempt_started_at !== null;
  const readAt = Date.now();
  const note = run.rounds.findLast((round) => round.source === "note");
  function draw() {
    // A keeper that hangs must not keep the rest of the page from showing.
    const liveScreen = isAtWork && readInBackground(`runs/${run.id}/screen`, `${readAt}`).value?.screen;
    const diffVersion = isAtWork ? `${Math.floor(readAt / DIFF_EVERY)}` : `${run.attempts} ${run.outcome}`;
    const changes =
      run.changes && `${counted(run.changes.files, "file")}, +${run.changes.insertions} −${run.changes.deletions}`;
    const verdict = box(
      "",
      ...decisions.map((decision) => section("Needs you", decisionCard(decision, false))),
      section(
        run.outcome ? "Cause" : "State",
        sentence(run.state === "working" ? row.news : run.state_reason),
        (run.review || run.failed_outside) && sentence(`Afterwards: ${summary.reason}`),
      ),
      section("Doubts", ...run.doubts.map((doubt) => sentence(doubt.summary))),
      section(
        "Findings",
        ...run.findings.map((one) => sentence(`${one.summary} (${one.basis})${one.fix ? `. Fix: ${one.fix}` : ""}`)),
      ),
      section("Asked", run.prompt && element("p", {}, run.prompt)),
      section("Last words", run.last_message && element("p", { className: "lines" }, run.last_message)),
      section(
        "Verification",
        ...run.verifications.flatMap((check) => [
          sentence(`\`${check.command}\` ${check.ending}`, `toned ${check.passed ? "good" : "bad"}`),
          !check.passed && check.output && scroller("at-end", check.output),
        ]),
      ),
      section("Tried", ...run.tried.map((tried) => sentence(tried))),
      section(
        "Its own note",
        ...(note
          ? [note.action, ...note.evidence, ...note.unconfirmed.map((doubt) => `Unconfirmed: ${doubt}`)]
          : []
        ).map((line) => sentence(line)),
      ),
      section("Cost and context", ...usageOf(run)),
      section("Saved work", ...savedWork(run, summary)),
      section("Not seen", ...run.blind_spots.map((spot) => sentence(spot))),
    );
    const evidence = box(
      "",
      section("Screen", liveScreen && scroller("terminal at-end", liveScreen)),
      section("Diff", !isAtWork && sentence(changes, "soft"), run.repository && diffOf(run.id, diffVersion)),
      section("Steps", stepsOf(run, row)),
      section(
        "Output",
        output
          ? scroller("at-end", output)
          : sentence(run.direct_output ? `It went straight to ${run.direct_output}.` : "None.", "soft"),
      ),
      section("The record", folded("Every fact, as on the command line", scroller("terminal", summary.text))),
    );
    return [
      runHeading(run, summary),
      box("stack", mainButtons(run, summary), otherActions(run, decisions.length > 0)),
      box("columns", verdict, evidence),
    ];
  }
  return { title: run.task, draw };
}
