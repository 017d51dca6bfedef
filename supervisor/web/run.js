// One run: its state, evidence, findings and output.

/** @type {(title: string, lines: (Node | string | null | false)[]) => Keyed[]} */
function section(title, lines) {
  const shown = lines.filter(Boolean).map((line) => (line instanceof Node ? line : element("p", {}, line)));
  return shown.length > 0 ? [[title, box("", element("h3", {}, title), ...shown)]] : [];
}

/** @type {(run: Run, output: string) => void} */
function showRun(run, output) {
  const seconds = (Date.parse(run.ended_at ?? new Date().toISOString()) - Date.parse(run.started_at)) / 1000;
  const facts = [
    run.id,
    run.agent,
    `attempt ${run.attempts}`,
    duration(seconds),
    run.usage?.cost && money(run.usage.cost),
  ];
  const note = run.rounds.findLast((round) => round.source === "note");
  const buttons = box(
    "actions",
    run.outcome === null && action("Stop", `runs/${run.id}/stop`, `Stop ${run.task}? Its work is saved first.`),
  );
  byId("run-title").textContent = run.task;
  show(byId("facts"), [
    [
      "state",
      box(
        "",
        element("p", {}, pill(run)),
        ...withCode(run.state_reason),
        box("soft", facts.filter(Boolean).join(" · ")),
      ),
    ],
    [`actions ${run.id}`, buttons],
    ...section("Asked", [run.prompt]),
    ...section(
      "Findings",
      run.findings.map(({ summary, basis, fix }) => `${summary} (${basis})${fix ? `. Fix: ${fix}` : ""}`),
    ),
    ...section(
      "Verification",
      run.verifications.flatMap((check) => [
        `${check.command} ${check.ending}`,
        !check.passed && element("pre", {}, check.output),
      ]),
    ),
    ...section("Tried", run.tried),
    ...section("Evidence", [
      ...run.agents.map(
        (agent) =>
          `${agent.name}: ${agent.steps} steps, ${agent.failed_steps} failed${agent.last_step ? `; the last was ${agent.last_step}` : ""}`,
      ),
      ...run.committed.map((commit) => `${commit.id.slice(0, 7)} on ${run.branch ?? "no branch"}: ${commit.subject}`),
      run.checkpoint && `Uncommitted work is saved in ${run.checkpoint}`,
    ]),
    ...section(
      "In its own words",
      note ? [note.action, ...note.evidence, ...note.unconfirmed.map((doubt) => `Unconfirmed: ${doubt}`)] : [],
    ),
    ...section("Not seen", run.blind_spots),
  ]);
  const log = byId("output");
  const text = output || (run.direct_output ? `It went straight to ${run.direct_output}.` : "None.");
  if (log.textContent !== text) {
    const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    log.textContent = text;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
}
