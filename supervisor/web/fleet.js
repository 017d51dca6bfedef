// The front page, and what holds the fleet.

/** @type {(hold: Hold) => HTMLElement} */
function holdCard({ id, kind, summary, until, lifting }) {
  const targets = [{ name: `The ${spaced(kind)}`, path: "holds/lift", done: "lifted" }];
  function lift() {
    const text = kind === "freeze" ? prompt(`${lifting} Why is that needed?`) : confirm(lifting) && "";
    if (typeof text === "string") act(targets, { id, text });
  }
  const end = until ? `until ${dateAndTime(until)}` : "until it is lifted";
  const words = box("words", box("pill", `${spaced(kind)} ${end}`), sentence(summary));
  const properties = { className: "card heading outlined wait", ariaLabel: spaced(kind) };
  return keyed(id, element("article", properties, words, buttonRow(button("Lift", lift))));
}

/** @type {(overview: Overview) => HTMLElement} */
function timeline({ at, since, runs }) {
  if (runs.length === 0) return box("card soft", "No runs in the last 12 hours.");
  const end = Date.parse(at);
  const start = Math.max(Date.parse(since), Math.min(end - 600_000, ...runs.map((run) => Date.parse(run.started_at))));
  /** @type {(time: string) => number} */
  const position = (time) => Math.max(0, (Date.parse(time) - start) / (end - start));
  /** @type {(run: Row) => HTMLElement} */
  function row(run) {
    const marks = run.incidents_at.map((time) => bar(position(time), 0, "mark"));
    const created = element(
      "a",
      { className: `row ${toneOf(run)}`, title: run.news, href: `#/runs/${run.id}` },
      element("span", {}, run.task),
      pill(run),
      element("span", { className: "cost soft" }, run.cost && shortMoney(run.cost)),
      element("span", { className: "track" }, bar(position(run.started_at), position(run.ended_at ?? at)), ...marks),
    );
    return keyed(run.id, created);
  }
  const ticks = [0, 1, 2, 3, 4].map((tick) => box("", clock(start + (tick * (end - start)) / 4)));
  return box(
    "card rows timeline",
    element("div", { className: "axis", ariaHidden: "true" }, ...ticks),
    ...runs.map(row),
  );
}

/** @type {(overview: Overview) => Child} */
function fleetButtons({ runs, signals }) {
  /** @type {(verb: string, done: string) => Target[]} */
  const all = (verb, done) => [{ name: "All runs", path: `fleet/${verb}`, done }];
  return buttonRow(
    action("Pause all", all("pause", "paused"), "Pause every run, and hold new runs until you lift the pause?"),
    runs.some((run) => run.state === "paused") && action("Resume all", all("resume", "resumed")),
    signals.live > 0 &&
      action(
        "Stop all",
        all("stop", "stopped"),
        `Stop ${counted(signals.live, "live run")}? Their files stay as they are.`,
      ),
  );
}

/** @type {() => Promise<View>} */
async function fleetView() {
  /** @type {[Overview, Slo[]]} */
  const [overview, slos] = await Promise.all([call("overview"), call("slos")]);
  const waiting = overview.incidents.length + overview.failures.length;
  const draw = () => [
    box(
      "columns",
      box(
        "",
        section(
          "Needs you",
          ...overview.incidents.map((decision) => decisionCard(decision)),
          ...overview.failures.map(failureCard),
          waiting === 0 &&
            box("card soft", overview.acknowledged.length > 0 ? "Nothing new needs you." : "Nothing needs you."),
        ),
        section("Acknowledged, and still waiting", ...overview.acknowledged.map((decision) => decisionCard(decision))),
        section("Last 12 hours", signalTiles(overview.signals), ...slos.map(sloCard)),
      ),
      section("The night", fleetButtons(overview), timeline(overview)),
    ),
  ];
  return { title: waiting > 0 ? `(${waiting})` : "", draw };
}
