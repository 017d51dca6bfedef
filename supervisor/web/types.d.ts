// The parts of the API's answers that the page reads.

interface Cost {
  amount: number;
  currency: string;
  notional: boolean;
}

interface Incident {
  id: string;
  run: string | null;
  task: string | null;
  kind: string;
  summary: string;
  opened_at: string;
  runs: number;
}

interface Status {
  id: string;
  task: string;
  agent: string;
  state: string;
  outcome: string | null;
  started_at: string;
  ended_at: string | null;
}

interface Row extends Status {
  news: string;
  cost: Cost | null;
  incidents_at: string[];
}

interface Totals {
  median_delivery_seconds: number | null;
  longest_delivery_seconds: number | null;
  live: number;
  queued: number;
  steps: number;
  model_calls: number;
  delivered: number;
  failed: number;
  failed_steps: number;
  tokens: number | null;
  costs: Cost[];
  memory_bytes: number;
  quota_used: number | null;
}

interface Overview {
  at: string;
  since: string;
  incidents: Incident[];
  runs: Row[];
  signals: Totals;
}

interface Slo {
  name: string;
  objective: number;
  runs: number;
  bad: number;
  budget_left: number | null;
  spent: boolean;
  burn: { firing: boolean }[];
}

interface Run extends Status {
  state_reason: string;
  attempts: number;
  prompt: string | null;
  branch: string | null;
  checkpoint: string | null;
  direct_output: string | null;
  tried: string[];
  blind_spots: string[];
  usage: { cost: Cost | null } | null;
  committed: { id: string; subject: string }[];
  findings: { summary: string; basis: string; fix: string | null }[];
  verifications: { command: string; ending: string; output: string; passed: boolean }[];
  agents: { name: string; steps: number; failed_steps: number; last_step: string | null }[];
  rounds: { source: string; action: string | null; evidence: string[]; unconfirmed: string[] }[];
}

/** An element to show, with a key that identifies it across refreshes. */
type Keyed = [key: string, element: HTMLElement];
