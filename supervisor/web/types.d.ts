// The parts of the API's answers that the page reads.

interface Cost {
  amount: number;
  currency: string;
  notional: boolean;
  assumed?: boolean;
  partial?: boolean;
}

interface Affected {
  run: string;
  task: string;
  incident: string | null;
  can_retry: boolean;
}

interface Decision {
  id: string;
  run: string | null;
  kind: string;
  state: "open" | "acknowledged" | "resolved";
  summary: string;
  finding: string | null;
  evidence: string | null;
  opened_at: string;
  request: AgentRequest | null;
  affected: Affected[];
}

interface AgentRequest {
  tool: string | null;
  detail: string;
  question: string | null;
  choices: string[];
  is_question: boolean;
}

interface FailureGroup {
  cause: string;
  fix: string | null;
  affected: Affected[];
}

interface Hold {
  id: string;
  kind: string;
  summary: string;
  until: string | null;
  lifting: string;
}

interface Status {
  id: string;
  task: string;
  label: string;
  agent: string;
  state: string;
  outcome: string | null;
  started_at: string;
  ended_at: string | null;
}

interface Row extends Status {
  status: string;
  delivered: boolean;
  failed: boolean;
  news: string;
  steps: number;
  cost: Cost | null;
  incidents_at: string[];
}

interface Results {
  delivered: number;
  failed: number;
  median_delivery_seconds: number | null;
  live: number;
}

interface Interval extends Results {
  since: string;
  tokens: number;
}

interface Totals extends Results {
  longest_delivery_seconds: number | null;
  queued: number;
  steps: number;
  model_calls: number;
  failed_steps: number;
  tokens: number | null;
  costs: Cost[];
  memory_bytes: number;
  quota_used: number | null;
  intervals: Interval[];
}

interface Overview {
  at: string;
  since: string;
  incidents: Decision[];
  acknowledged: Decision[];
  failures: FailureGroup[];
  runs: Row[];
  signals: Totals;
}

interface Slo {
  name: string;
  objective: number;
  window_seconds: number;
  runs: number;
  bad: number;
  budget_left: number | null;
  state: "overridden" | "spent" | "too_few_runs" | "burning" | "ok";
}

interface Summary {
  row: Row;
  successor: string | null;
  reason: string;
  decisions: Decision[];
  has_checkpoints: boolean;
  text: string;
}

interface Agent {
  name: string;
  context: { used: number | null; limit: number | null; compactions: number | null };
}

interface Step {
  at: string;
  tool: string;
  input: string;
  output: string;
  failed: boolean;
}

interface Run extends Status {
  state_reason: string;
  attempts: number;
  attempt_started_at: string | null;
  follows: string | null;
  parent: string | null;
  prompt: string | null;
  last_message: string | null;
  repository: object | null;
  baseline: object | null;
  changes: { files: number; insertions: number; deletions: number } | null;
  branch: string | null;
  checkpoint: string | null;
  checkpoints: { at: string; files: number }[];
  checkpoint_problem: string | null;
  left_out: { path: string; reason: string }[];
  left_out_total: number;
  direct_output: string | null;
  tried: string[];
  blind_spots: string[];
  usage: { cost: Cost | null; input_tokens: number; output_tokens: number } | null;
  model_calls: number;
  committed: { id: string; subject: string }[];
  doubts: { summary: string }[];
  review: string | null;
  failed_outside: boolean;
  findings: { summary: string; basis: string; fix: string | null }[];
  verifications: { command: string; ending: string; output: string; passed: boolean }[];
  agents: Agent[];
  rounds: { source: string; action: string | null; evidence: string[]; unconfirmed: string[] }[];
}

// The page's own types.

/** What is false, null, empty or 0 is left out. */
type Child = Node | string | false | null | undefined | 0;

interface View {
  title: string;
  draw: () => Child[];
  isMissing?: boolean;
}

/** Where an action is posted, whose name the notice shows, and the words for success if not the API's own. */
interface Target {
  name: string;
  path: string;
  done?: string;
}

interface Slow {
  version: string | null;
  isReading: boolean;
  // biome-ignore lint/suspicious/noExplicitAny: each path has its own shape
  value: any;
  problem: string | null;
}
