// The front page: who needs a person, the signals, the error budgets and the timeline.

/** @type {(label: string, path: string, question?: string) => HTMLElement} */
function action(label, path, question) {
  const onclick = () => (!question || confirm(question)) && act(path);
  return element("button", { type: "button", onclick }, label);
}

/** @type {(path: string, task: string) => HTMLElement} */
function replyForm(path, task) {
  const text = element("input", { placeholder: "Tell the agent…", ariaLabel: `Reply to ${task}`, required: true });
  const send = element("button", { className: "primary" }, "Reply");
  /** @type {(event: Event) => Promise<void>} */
  const onsubmit = async (event) => {
    event.preventDefault();
    send.disabled = true;
    if (await act(path, text.value)) text.value = "";
    send.disabled = false;
  };
  return element("form", { className: "actions", onsubmit }, text, send);
}

/** @type {(incident: Incident) => Keyed} */
function incidentCard({ id, run, task, kind, summary, opened_at, runs }) {
  const [path, name] = [`incidents/${id}`, task ?? "The fleet"];
  const needsReview = kind === "approval" || kind === "scope";
  const caption = runs > 1 ? `${name} and ${runs - 1} more` : name;
  const title =
    run === null
      ? element("strong", {}, caption)
      : element("button", { className: "title", onclick: () => openRun(run) }, `${caption} ›`);
  const buttons = box(
    "actions",
    needsReview && action("Approve", `${path}/approve`),
    needsReview && action("Reject", `${path}/reject`, `Reject the work of ${name}?`),
    action("Acknowledge", `${path}/ack`),
  );
  const card = element(
    "article",
    { className: "card stack incident person", ariaLabel: name },
    box("heading", title, box("pill", `${spaced(kind)} · ${clock(opened_at)}`)),
    element("p", {}, ...withCode(summary)),
    run !== null && replyForm(`${path}/reply`, name),
    buttons,
  );
  return [`${id} ${kind}`, card];
}

/** @type {(signals: Totals) => Keyed[]} */
function signalTiles(signals) {
  const { median_delivery_seconds: median, longest_delivery_seconds: longest, quota_used: quota, tokens } = signals;
  const load = [tokens === null ? "unmetered" : `${compact(tokens)} tokens`, `${signals.queued} queued`];
  load.push(
    quota === null ? `${Math.round(signals.memory_bytes / 2 ** 20)} MiB` : `${Math.round(100 * quota)}% of the plan`,
  );
  const tiles = [
    [
      "Latency",
      median === null ? "–" : duration(median),
      longest === null ? "nothing delivered yet" : `median; at most ${duration(longest)}`,
    ],
    ["Traffic", `${signals.live} live`, `${compact(signals.steps)} steps, ${compact(signals.model_calls)} calls`],
    [
      "Errors",
      `${signals.failed} of ${signals.failed + signals.delivered}`,
      `runs, and ${compact(signals.failed_steps)} steps`,
    ],
    ["Saturation", signals.costs.map(money).join(" + ") || "–", load.join(", ")],
  ];
  return tiles.map(([name, figure, note]) => [
    name,
    box("card", box("soft", name), element("strong", {}, figure), box("soft", note)),
  ]);
}

/** @type {(slo: Slo) => Keyed} */
function budgetCard({ name, objective, runs, bad, budget_left, spent, burn }) {
  const [left, isBurning] = [Math.max(0, budget_left ?? 0), burn.some((window) => window.firing)];
  const state =
    budget_left === null ? "no runs" : `${Math.round(100 * left)}% of budget left${isBurning ? ", burning" : ""}`;
  const card = box(
    `card stack ${spent ? "bad" : isBurning || left < 0.25 ? "wait" : "good"}`,
    box(
      "heading",
      element(
        "span",
        {},
        `${name} `,
        element("span", { className: "soft" }, `${+(100 * objective).toFixed(2)}% · ${bad} bad of ${runs}`),
      ),
      box("pill", state),
    ),
    box("track", bar(0, left)),
  );
  return [name, card];
}

/** @type {(overview: Overview) => void} */
function showTimeline({ at, since, runs }) {
  const end = Date.parse(at);
  const start = Math.max(Date.parse(since), Math.min(end - 600_000, ...runs.map((run) => Date.parse(run.started_at))));
  /** @type {(time: string) => number} */
  const position = (time) => Math.max(0, (Date.parse(time) - start) / (end - start));
  /** @type {(run: Row) => Keyed} */
  const row = (run) => {
    const marks = run.incidents_at.map((time) => bar(position(time), 0, "mark"));
    const button = element(
      "button",
      { className: `row ${toneOf(run)}`, title: run.news, onclick: () => openRun(run.id) },
      element("span", {}, run.task),
      pill(run),
      element("span", { className: "cost soft" }, run.cost ? amount(run.cost) : ""),
      element("span", { className: "track" }, bar(position(run.started_at), position(run.ended_at ?? at)), ...marks),
    );
    return [run.id, button];
  };
  show(
    byId("axis"),
    [0, 1, 2, 3, 4].map((tick) => [`${tick}`, box("", clock(start + (tick * (end - start)) / 4))]),
  );
  show(byId("runs"), runs.length > 0 ? runs.map(row) : [["none", box("row soft", "No runs yet.")]]);
}

/** @type {(overview: Overview, slos: Slo[]) => void} */
function showFleet(overview, slos) {
  const { incidents } = overview;
  document.title = incidents.length > 0 ? `(${incidents.length}) loopwarden` : "loopwarden";
  show(
    byId("needs"),
    incidents.length > 0 ? incidents.map(incidentCard) : [["none", box("card soft", "Nothing needs you.")]],
  );
  show(byId("signals"), signalTiles(overview.signals));
  show(byId("budgets"), slos.map(budgetCard));
  showTimeline(overview);
}
