// Passes pi's calls to loopwarden's hook, in the form of Claude Code's events.
// pi refuses a call if an extension throws, so nothing here may throw.

import { spawn } from "node:child_process";

/** @type {(event: string, fields: object, signal?: AbortSignal) => Promise<HookOutput>} */
async function ask(event, fields, signal) {
  try {
    const hook = spawn(HOOK[0], HOOK.slice(1), { stdio: ["pipe", "pipe", "ignore"], signal });
    hook.on("error", () => {});
    hook.stdin.on("error", () => {});
    hook.stdin.end(JSON.stringify({ hook_event_name: event, ...fields }));
    let printed = "";
    for await (const part of hook.stdout.setEncoding("utf8")) printed += part;
    return JSON.parse(printed).hookSpecificOutput ?? {};
  } catch {
    return {};
  }
}

/** @type {(pi: Pi) => void} */
export default (pi) => {
  pi.on("session_start", async (_, { sessionManager: session }) => {
    await ask("SessionStart", { session_id: session.getSessionId(), transcript_path: session.getSessionFile() });
  });
  pi.on("tool_call", async ({ toolName, input }, { cwd, signal }) => {
    const output = await ask("PreToolUse", { cwd, tool_name: toolName, tool_input: input }, signal);
    return output.permissionDecision === "deny" ? { block: true, reason: output.permissionDecisionReason } : undefined;
  });
  pi.on("tool_result", async ({ toolName, input, content }, { cwd }) => {
    const { additionalContext: hint } = await ask("PostToolUse", { cwd, tool_name: toolName, tool_input: input });
    // pi joins a result's blocks with one line feed.
    return hint && { content: [...content, { type: "text", text: `\n<hook_context>${hint}</hook_context>` }] };
  });
};
