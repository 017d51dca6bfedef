// Passes OpenCode's calls and dialogs to loopwarden's hook, in the form of Claude Code's events.
// OpenCode refuses a call if a plugin throws, so only a refusal may throw.

/** @type {(event: string, fields: object) => Promise<HookOutput>} */
async function ask(event, fields) {
  try {
    const stdin = new Blob([JSON.stringify({ hook_event_name: event, ...fields })]);
    const hook = Bun.spawn(LOOPWARDEN.hook, { stdin, stderr: "ignore" });
    hook.unref();
    return JSON.parse(await new Response(hook.stdout).text()).hookSpecificOutput ?? {};
  } catch {
    return {};
  }
}

/** @type {(client: Client, request: Dialog) => Promise<unknown>} */
async function passOnPermission(client, { id, permission, patterns, metadata }) {
  const input = { patterns: patterns?.join(" "), ...metadata };
  const { decision } = await ask("PermissionRequest", { request_id: id, tool_name: permission, tool_input: input });
  const body = decision?.behavior === "allow" ? { reply: "once" } : { reply: "reject", message: decision?.message };
  return decision && client._client.post({ url: `/permission/${id}/reply`, body });
}

/** @type {(client: Client, request: Dialog) => Promise<unknown>} */
async function passOnQuestion(client, { id, questions = [] }) {
  const fields = { request_id: id, tool_name: "question", tool_input: { questions } };
  const { decision } = await ask("PermissionRequest", fields);
  const given = decision?.updatedInput?.answers;
  const body = given && { answers: questions.map(({ question }) => [given[question]]) };
  return decision && client._client.post({ url: `/question/${id}/${given ? "reply" : "reject"}`, body });
}

/** @type {(context: { client: Client, directory: string }) => Promise<Hooks>} */
export const Loopwarden = async ({ client, directory: cwd }) => {
  // The variable was set for OpenCode's own start, and its tools must not inherit it.
  const forgetVariable = () => LOOPWARDEN.ownVariable && delete process.env[LOOPWARDEN.ownVariable];
  await ask("SessionStart", {});
  return {
    "tool.execute.before": async ({ tool }, { args }) => {
      forgetVariable();
      const output = await ask("PreToolUse", { cwd, tool_name: tool, tool_input: args });
      if (output.permissionDecision === "deny") throw new Error(output.permissionDecisionReason);
    },
    "tool.execute.after": async ({ tool, args }, result) => {
      const { additionalContext: hint } = await ask("PostToolUse", { cwd, tool_name: tool, tool_input: args });
      if (hint && typeof result?.output === "string") result.output += `\n\n<hook_context>${hint}</hook_context>`;
    },
    event: async ({ event: { type, properties } }) => {
      if (type === "permission.asked") passOnPermission(client, properties).catch(() => {});
      if (type === "question.asked") passOnQuestion(client, properties).catch(() => {});
      if (/^(permission|question)\.(replied|rejected)$/.test(type)) {
        await ask("DialogClosed", { request_id: properties.requestID });
      }
    },
  };
};
