// The parts of Node and of pi's extension interface that extension.js uses.

/** launch.rs writes this above the extension. */
declare const HOOK: string[];

declare module "node:child_process" {
  interface Emitter {
    on(event: "error", listener: () => void): void;
  }
  interface Child extends Emitter {
    stdin: Emitter & { end(text: string): void };
    stdout: { setEncoding(encoding: "utf8"): AsyncIterable<string> };
  }
  export function spawn(program: string, words: string[], options: { stdio: string[]; signal?: AbortSignal }): Child;
}

interface HookOutput {
  permissionDecision?: string;
  permissionDecisionReason?: string;
  additionalContext?: string;
}

interface Context {
  cwd: string;
  signal?: AbortSignal;
  sessionManager: { getSessionId(): string; getSessionFile(): string | undefined };
}

interface Pi {
  on(
    name: "session_start" | "tool_call" | "tool_result",
    handler: (event: { toolName: string; input: object; content: object[] }, context: Context) => Promise<unknown>,
  ): void;
}
