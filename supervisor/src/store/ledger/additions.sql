-- Tables that ledger format 2 may lack. An earlier release ignores them, so they need no new format.

CREATE TABLE IF NOT EXISTS acknowledgements (incident TEXT PRIMARY KEY, by TEXT NOT NULL) WITHOUT ROWID;

-- The results that Valkey holds, this host's included.
CREATE TABLE IF NOT EXISTS cluster_results (
    run TEXT PRIMARY KEY, ended INTEGER NOT NULL, agent TEXT NOT NULL, label TEXT NOT NULL,
    succeeded INTEGER NOT NULL, rework INTEGER NOT NULL, needed_a_person INTEGER NOT NULL, took REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS cluster_results_by_end ON cluster_results (ended);
