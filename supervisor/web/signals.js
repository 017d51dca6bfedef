// The golden signals and the error budgets.

/** @type {(from: number, to: number, className?: string) => HTMLElement} */
function bar(from, to, className = "") {
  const created = element("span", { className });
  created.style.left = `${100 * from}%`;
  if (!className) created.style.width = `${100 * (to - from)}%`;
  return created;
}

/** @type {(intervals: Interval[], pick: (interval: Interval) => number | null, format: (value: number) => string) => HTMLElement} */
function chart(intervals, pick, format) {
  const highest = Math.max(...intervals.map((interval) => pick(interval) ?? 0));
  const columns = intervals.map((interval) => {
    const value = pick(interval);
    const column = element("span", { title: `${clock(interval.since)}: ${value === null ? "none" : format(value)}` });
    column.style.height = value ? `${Math.max(6, (100 * value) / highest)}%` : "";
    return column;
  });
  const ariaLabel = `By the half hour; at most ${format(highest)}`;
  return element("div", { className: "chart", role: "img", ariaLabel }, ...columns);
}

/** @type {(signals: Totals) => HTMLElement} */
function signalTiles(signals) {
  const {
    median_delivery_seconds: median,
    longest_delivery_seconds: longest,
    quota_used: quota,
    tokens,
    intervals,
  } = signals;
  /** @type {(name: string, tone: string, figure: Child, note: string, overTime: HTMLElement) => HTMLElement} */
  const tile = (name, tone, figure, note, overTime) =>
    element(
      "section",
      { className: `card tile ${tone}`, ariaLabel: name },
      box("soft", name),
      element("strong", {}, figure),
      box("soft", note),
      overTime,
    );
  const load = quota === null ? `${Math.round(signals.memory_bytes / 2 ** 20)} MiB` : `${percent(quota)} of the plan`;
  const errors = `${signals.failed} of ${counted(signals.failed + signals.delivered, "run")}`;
  return box(
    "tiles",
    tile(
      "Latency",
      "good",
      median === null ? "–" : duration(median),
      longest === null ? "nothing delivered yet" : `median; at most ${duration(longest)}`,
      chart(intervals, (interval) => interval.median_delivery_seconds, duration),
    ),
    tile(
      "Traffic",
      "busy",
      `${signals.live} live`,
      `${counted(signals.steps, "step")}, ${counted(signals.model_calls, "call")}`,
      chart(
        intervals,
        (interval) => interval.live,
        (count) => counted(count, "run"),
      ),
    ),
    tile(
      "Errors",
      "bad",
      link("#/history?outcome=error", errors),
      `and ${counted(signals.failed_steps, "failed step")}`,
      chart(
        intervals,
        (interval) => interval.failed,
        (count) => counted(count, "failed run"),
      ),
    ),
    tile(
      "Saturation",
      "wait",
      signals.costs.map(shortMoney).join(" + ") || "–",
      joined(
        ", ",
        signals.costs.some((cost) => cost.notional) && "notional",
        signals.costs.some((cost) => cost.assumed) && "an assumed price",
        tokens === null ? "unmetered" : counted(tokens, "token"),
        `${signals.queued} queued`,
        load,
      ),
      chart(
        intervals,
        (interval) => interval.tokens,
        (count) => counted(count, "token"),
      ),
    ),
  );
}

/** @type {(slo: Slo) => HTMLElement} */
function sloCard({ name, objective, window_seconds, runs, bad, budget_left, state }) {
  const left = Math.max(0, budget_left ?? 0);
  const tone = { overridden: "wait", spent: "bad", too_few_runs: "", burning: "wait", ok: "good" }[state];
  const hasBudget = state === "ok" || state === "burning";
  const standing = joined(", ", hasBudget && `${percent(left)} of budget left`, state !== "ok" && spaced(state));
  const facts = `${+(100 * objective).toFixed(2)}% over ${duration(window_seconds)} · ${bad} bad of ${runs}`;
  const title = element("span", {}, `${name} `, element("span", { className: "soft" }, facts));
  const properties = { className: `card stack ${tone}`, ariaLabel: name };
  return keyed(
    name,
    element(
      "section",
      properties,
      box("heading", title, box("pill", standing)),
      hasBudget && box("track", bar(0, left)),
    ),
  );
}
