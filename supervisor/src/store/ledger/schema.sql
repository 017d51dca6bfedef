-- Times are microseconds since 1970. `audience` is who a run's telemetry is for: see `Audience`.

-- `started` is the run's `start_order`, which is its start unless the clock had stepped back.
-- `cursor` is a byte offset in the journal. `seq`, `traces` and `logs` are the last record counted, traced and logged.
CREATE TABLE runs (
    id TEXT PRIMARY KEY, task TEXT NOT NULL, started INTEGER NOT NULL, touched INTEGER NOT NULL, live INTEGER NOT NULL,
    audience TEXT NOT NULL, cursor INTEGER NOT NULL, seq INTEGER NOT NULL,
    traces INTEGER NOT NULL DEFAULT 0, logs INTEGER NOT NULL DEFAULT 0, report TEXT NOT NULL
);
CREATE INDEX runs_by_task ON runs (task, started);
CREATE INDEX runs_by_start ON runs (started);
CREATE INDEX live_runs ON runs (started) WHERE live;
CREATE INDEX ended_runs ON runs (audience, touched) WHERE NOT live;
CREATE INDEX recent_runs ON runs (touched) WHERE NOT live;
CREATE INDEX unsent_traces ON runs (audience, touched) WHERE traces < seq;
CREATE INDEX unsent_logs ON runs (audience, touched) WHERE logs < seq;

-- `totals` and `results` outlive the runs that retention removes.
CREATE TABLE totals (
    audience TEXT, agent TEXT, label TEXT, totals TEXT NOT NULL, PRIMARY KEY (audience, agent, label)
);
CREATE TABLE results (
    run TEXT PRIMARY KEY, audience TEXT NOT NULL, ended INTEGER NOT NULL, agent TEXT NOT NULL, label TEXT NOT NULL,
    succeeded INTEGER NOT NULL, rework INTEGER NOT NULL, needed_a_person INTEGER NOT NULL, took REAL NOT NULL
) WITHOUT ROWID;

-- An incident of the whole fleet has a `topic` and no run. `origin` is the run whose notifiers hear of it.
-- `reached` is when it got to its tier. `same_as` is an earlier incident with the same `cause`.
-- `told` is set once no notifier is owed another message.
CREATE TABLE incidents (
    id TEXT PRIMARY KEY, run TEXT, topic TEXT, origin TEXT, task TEXT, audience TEXT NOT NULL DEFAULT '',
    agent TEXT NOT NULL, label TEXT NOT NULL, kind TEXT NOT NULL, tier INTEGER NOT NULL, summary TEXT NOT NULL,
    opened INTEGER NOT NULL, reached INTEGER NOT NULL, state TEXT NOT NULL DEFAULT 'open',
    cause TEXT, same_as TEXT, told INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX incidents_by_topic ON incidents (topic) WHERE state != 'resolved';
CREATE INDEX incidents_by_cause ON incidents (cause) WHERE cause IS NOT NULL;
CREATE INDEX incidents_alike ON incidents (same_as) WHERE same_as IS NOT NULL;
CREATE INDEX untold_incidents ON incidents (reached) WHERE NOT told;
CREATE INDEX incidents_by_time ON incidents (opened);
CREATE INDEX incidents_by_run ON incidents (run);
CREATE INDEX open_incidents ON incidents (task) WHERE state != 'resolved';

CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, event TEXT NOT NULL);

CREATE TABLE overrides (slo TEXT NOT NULL, at INTEGER NOT NULL, until INTEGER NOT NULL, by TEXT NOT NULL, reason TEXT NOT NULL);

-- What the daemon must remember across its own restarts, as JSON.
CREATE TABLE memos (name TEXT PRIMARY KEY, memo TEXT NOT NULL);

CREATE TABLE outbox (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, incident TEXT NOT NULL, origin TEXT, channel TEXT NOT NULL,
    event TEXT NOT NULL, message TEXT NOT NULL, at INTEGER NOT NULL, due INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'waiting', tries INTEGER NOT NULL DEFAULT 0, failing_since INTEGER, problem TEXT,
    UNIQUE (incident, channel, key)
);
CREATE INDEX waiting_messages ON outbox (origin, channel) WHERE state = 'waiting';

-- For shared budgets, in slots of ten seconds. This host's rows have no `host`. `shared` is the cluster's copy of `calls`.
CREATE TABLE spend (
    at INTEGER, task TEXT, host TEXT, tokens INTEGER NOT NULL, cost REAL NOT NULL, calls INTEGER NOT NULL,
    shared INTEGER NOT NULL, PRIMARY KEY (at, task, host)
) WITHOUT ROWID;
CREATE INDEX unshared_spend ON spend (at) WHERE shared != calls;

CREATE TABLE firings (
    name TEXT, event TEXT, at INTEGER NOT NULL, state TEXT NOT NULL, run TEXT, problem TEXT, PRIMARY KEY (name, event)
);
CREATE INDEX firings_by_time ON firings (name, at);
