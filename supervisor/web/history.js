// All stored runs. The filters and the page are in the address.

const OUTCOMES = ["error", "live", "verified", "done", "failed", "stopped", "handed_over", "lost"];

/** @type {(filters: URLSearchParams, labels: string[]) => HTMLElement} */
function filterForm(filters, labels) {
  /** @type {(event: Event) => void} */
  function onsubmit(event) {
    event.preventDefault();
    const fields = [...new FormData(/** @type {HTMLFormElement} */ (event.currentTarget))];
    const filled = fields.map(([name, value]) => [name, String(value).trim()]).filter(([, value]) => value);
    location.hash = `/history?${new URLSearchParams(filled)}`;
  }
  /** @type {(title: string, control: HTMLElement) => HTMLElement} */
  const field = (title, control) => element("label", { className: "soft" }, title, control);
  /** @type {(name: string, type: string, placeholder?: string) => HTMLElement} */
  const input = (name, type, placeholder = "") =>
    element("input", { name, type, placeholder, defaultValue: filters.get(name) ?? "" });
  /** @type {(name: string, values: string[], describe: (value: string) => string) => HTMLElement} */
  function choice(name, values, describe) {
    const chosen = filters.get(name) ?? "";
    const option = (/** @type {string} */ value) =>
      element("option", { value, defaultSelected: value === chosen }, value ? describe(value) : "any");
    return element(
      "select",
      { name },
      ...[...new Set(["", ...values, chosen])].map((value) => keyed(value, option(value))),
    );
  }
  return element(
    "form",
    { className: "filters", onsubmit },
    field("Search", input("search", "search", "task, prompt, cause, branch or id")),
    field(
      "Outcome",
      choice("outcome", OUTCOMES, (value) => (value === "error" ? "counts as an error" : spaced(value))),
    ),
    field("Label", choice("label", labels, String)),
    field("From", input("since", "datetime-local")),
    field("To", input("until", "datetime-local")),
    element("button", { className: "primary" }, "Find"),
  );
}

/** @type {(run: Row) => HTMLElement} */
function historyRow(run) {
  const facts = joined(
    " · ",
    dateAndTime(run.started_at),
    runTime(run),
    run.label,
    run.cost && shortMoney(run.cost),
    run.news.replaceAll("`", ""),
  );
  const properties = { className: "row", href: `#/runs/${run.id}` };
  return keyed(run.id, element("a", properties, element("span", {}, run.task), pill(run), box("soft", facts)));
}

/** @type {(filters: URLSearchParams) => Promise<View>} */
async function historyView(filters) {
  /** @type {(entry: [string, string]) => string[]} */
  const inUtc = ([name, value]) => [name, (["since", "until"].includes(name) && new Date(value).toJSON()) || value];
  /** @type {{ runs: Row[], next: string | null, labels: string[] }} */
  const { runs, next, labels } = await call(`history?${new URLSearchParams([...filters].map(inUtc))}`);
  /** @type {(label: string, after: string | null) => HTMLElement} */
  function pageLink(label, after) {
    const kept = [...filters].filter(([name]) => name !== "after");
    return link(`#/history?${new URLSearchParams(after ? [...kept, ["after", after]] : kept)}`, label);
  }
  const draw = () => [
    section(
      "History",
      filterForm(filters, labels),
      runs.length > 0 ? box("card rows", ...runs.map(historyRow)) : box("card soft", "No run fits."),
      box("heading", filters.has("after") ? pageLink("‹ Newest", null) : box(""), next && pageLink("Older ›", next)),
    ),
  ];
  return { title: "History", draw };
}
