// Runs agents side by side through the vendors' SDKs. Each argument is `claude=URL` or `codex=URL`.

import { execSync } from "node:child_process";
import { appendFileSync, writeFileSync } from "node:fs";
import { query } from "@anthropic-ai/claude-agent-sdk";
import { Codex } from "@openai/codex-sdk";

const pathOf = (program) => execSync(`realpath $(command -v ${program})`, { encoding: "utf8" }).trim();

async function claude(url) {
  const env = { ...process.env, ANTHROPIC_BASE_URL: url };
  const options = {
    env,
    pathToClaudeCodeExecutable: pathOf("claude"),
    allowedTools: ["Bash"],
    permissionMode: "default",
  };
  for await (const message of query({ prompt: "begin", options })) {
    if (message.type === "result") return;
  }
  throw new Error("no result");
}

async function codex(url) {
  const client = new Codex({ codexPathOverride: pathOf("codex"), baseUrl: `${url}/v1` });
  await client.startThread({ sandboxMode: "danger-full-access", approvalPolicy: "never" }).run("begin");
}

async function runAgent(argument) {
  const [name, url] = argument.split("=");
  try {
    await { claude, codex }[name](url);
    appendFileSync("../finished", `${name}\n`);
  } catch {
    writeFileSync(`../stopped-${name}`, "");
  }
}

await Promise.all(process.argv.slice(2).map(runAgent));
