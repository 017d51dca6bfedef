// Drives Agent Orchestrator's own libraries: orchestrator.mjs spawn ISSUE | send SESSION TEXT | kill SESSION | list
import { createPluginRegistry, createSessionManager, loadConfig } from "@composio/ao-core";

const [deed, first, second] = process.argv.slice(2);
const config = loadConfig();
const registry = createPluginRegistry();
await registry.loadBuiltins(config);
const sessions = createSessionManager({ config, registry });
const deeds = {
  spawn: () => sessions.spawn({ projectId: "shop", issueId: first }),
  send: () => sessions.send(first, second),
  kill: () => sessions.kill(first),
  list: async () => console.log(JSON.stringify((await sessions.list()).sort((a, b) => a.id.localeCompare(b.id)))),
};
await deeds[deed]();
