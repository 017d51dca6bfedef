// The parts of Bun and of OpenCode's plugin interface that plugin.js uses.

/** hooks.rs writes this above the plugin. */
declare const LOOPWARDEN: { hook: string[]; ownVariable: string | null };
declare const process: { env: Record<string, string | undefined> };
declare const Bun: {
  spawn(command: string[], options: { stdin: Blob; stderr: "ignore" }): { stdout: ReadableStream; unref(): void };
};

interface HookOutput {
  permissionDecision?: string;
  permissionDecisionReason?: string;
  additionalContext?: string;
  decision?: { behavior: string; message?: string; updatedInput?: { answers: Record<string, string> } };
}

interface Client {
  _client: { post(request: { url: string; body?: object }): Promise<unknown> };
}

interface Dialog {
  id: string;
  requestID?: string;
  permission?: string;
  patterns?: string[];
  metadata?: object;
  questions?: { question: string }[];
}

interface Hooks {
  "tool.execute.before"(call: { tool: string }, output: { args: object }): Promise<void>;
  "tool.execute.after"(call: { tool: string; args: object }, result?: { output?: unknown }): Promise<void>;
  event(message: { event: { type: string; properties: Dialog } }): Promise<void>;
}
