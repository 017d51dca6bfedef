// The cards on which a person decides, each with its evidence.

const REVIEWED_KINDS = ["approval", "scope", "doubt"];

/** @type {(patch: string) => Child[]} */
function colouredPatch(patch) {
  /** @type {(line: string) => string} */
  const toneOfLine = (line) =>
    /^(# |diff |--- [a/]|\+\+\+ [b/])/.test(line) ? "file" : ({ "+": "good", "-": "bad", "@": "busy" }[line[0]] ?? "");
  return patch.split(/(?<=\n)/).map((line) => element("span", { className: toneOfLine(line) }, line));
}

/** @type {(run: string, version: string) => Child} */
function diffOf(run, version) {
  const { value, problem } = readInBackground(`runs/${run}/diff`, version);
  if (problem) return sentence(`There is no diff: ${problem}.`, "soft");
  if (!value?.diff) return sentence(value ? "It has changed no file." : "Reading the diff…", "soft");
  const rest = value.cut && sentence(`This is only the start. \`loopwarden diff ${run}\` prints the whole.`, "soft");
  return box("", scroller("diff", ...colouredPatch(value.diff)), rest);
}

/** @type {(affected: Affected[], verb: string, done?: string) => Target[]} */
const targetsOf = (affected, verb, done) =>
  affected.map(({ run, task, incident }) => {
    return { name: task, path: `${incident ? `incidents/${incident}` : `runs/${run}`}/${verb}`, done };
  });

/** @type {(label: string, affected: Affected[]) => string} */
const forAll = (label, affected) => (affected.length > 1 ? `${label} all ${affected.length}` : label);

/** @type {(affected: Affected[]) => string} */
const namesOf = (affected) => affected.map(({ task }) => task).join(", ") || "The fleet";

/** @type {(key: string, tone: string, affected: Affected[], note: HTMLElement, ...children: Child[]) => HTMLElement} */
function card(key, tone, affected, note, ...children) {
  const links = affected.flatMap(({ run, task }, index) => [index > 0 && ", ", runLink(run, task)]);
  const title = element("h3", {}, ...(links.length > 0 ? links : [namesOf(affected)]));
  const properties = { className: `card stack outlined ${tone}`, ariaLabel: namesOf(affected) };
  return keyed(key, element("article", properties, box("heading", title, note), ...children));
}

/** @type {(request: AgentRequest, affected: Affected[]) => Child[]} */
function requestControls({ tool, detail, question, choices, is_question }, affected) {
  const reply = targetsOf(affected, "reply");
  const answers = choices.map((choice, index) =>
    button(`${index + 1}. ${choice}`, () => act(reply, { text: `${index + 1}` }), "choice"),
  );
  return [
    detail && scroller("", joined(": ", !is_question && tool, detail)),
    question && element("p", {}, question),
    is_question ? buttonRow(...answers) : choices.length > 0 && box("soft", `On its screen: ${choices.join(" · ")}`),
  ];
}

/** @type {(decision: Decision) => Child[]} */
function answerControls({ id, run, kind, state, request, affected }) {
  const names = namesOf(affected);
  const needsReview = REVIEWED_KINDS.includes(kind);
  const canRetry = !needsReview && !request && run !== null && affected.every((one) => one.can_retry);
  const placeholder = request
    ? request.is_question
      ? "Or answer in words…"
      : "Or deny it with words…"
    : "Tell the agent…";
  const reply = (/** @type {string} */ text) =>
    act(targetsOf(affected, "reply", request ? undefined : "it has your reply"), { text });
  return [
    buttonRow(
      request?.is_question === false && button("Allow once", () => act(targetsOf(affected, "approve")), "primary"),
      request && action("Deny", targetsOf(affected, "reject")),
      needsReview &&
        button(forAll("Approve", affected), () => act(targetsOf(affected, "approve", "approved")), "primary"),
      needsReview &&
        action(forAll("Reject", affected), targetsOf(affected, "reject", "rejected"), `Reject the work of ${names}?`),
      canRetry && kind !== "budget" && action(forAll("Retry", affected), targetsOf(affected, "retry", "started again")),
      // A doubt that is only reported has its run's id, and no reminders to end.
      id !== run &&
        state === "open" &&
        action("Acknowledge", [{ name: names, path: `incidents/${id}/ack`, done: "reminders have ended" }]),
    ),
    canRetry &&
      kind === "budget" &&
      textForm({ placeholder: "More: budget.cost=40", ariaLabel: `A higher budget for ${names}` }, "Retry", (text) =>
        act(targetsOf(affected, "retry", "started again"), { set: [text] }),
      ),
    run !== null &&
      kind !== "budget" &&
      textForm(
        { placeholder, ariaLabel: `Reply to ${names}` },
        forAll("Reply", affected).replace("all", "to all"),
        reply,
      ),
  ];
}

/** @type {(decision: Decision, withDiff?: boolean) => HTMLElement} */
function decisionCard(decision, withDiff = true) {
  const { id, kind, state, summary, finding, opened_at, request, affected } = decision;
  const note = element(
    "a",
    { className: "pill", href: `#/incidents/${id}` },
    joined(" · ", spaced(kind), state !== "open" && state, dateAndTime(opened_at)),
  );
  const diffs = affected
    .filter(() => withDiff && REVIEWED_KINDS.includes(kind))
    .map(({ run }) => diffOf(run, `${id} ${summary}`));
  return card(
    `${id} ${kind}`,
    state === "open" ? "person" : "",
    affected,
    note,
    !(request && state !== "resolved") && sentence(summary),
    finding && !summary.includes(finding.slice(0, 40)) && sentence(finding, "soft"),
    decision.evidence && scroller("at-end", decision.evidence),
    ...diffs,
    ...(state === "resolved"
      ? []
      : [...(request ? requestControls(request, affected) : []), ...answerControls(decision)]),
  );
}

/** @type {(group: FailureGroup) => HTMLElement} */
function failureCard({ cause, fix, affected }) {
  const buttons = buttonRow(
    action(forAll("Retry", affected), targetsOf(affected, "retry", "started again")),
    action("Dismiss", targetsOf(affected, "dismiss")),
  );
  return card(
    cause,
    "bad",
    affected,
    box("pill", "failed"),
    sentence(cause),
    sentence(fix && `Fix: ${fix}`, "soft"),
    buttons,
  );
}

/** @type {(id: string) => Promise<View>} */
async function incidentView(id) {
  const decision = await call(`incidents/${id}`);
  return {
    title: namesOf(decision.affected),
    draw: () => [section("Incident", decisionCard(decision), link("#/", "‹ The whole fleet"))],
  };
}
