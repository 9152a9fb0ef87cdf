-- Seeds are text, because SQLite's integers are signed.
CREATE TABLE campaigns (
    id       INTEGER PRIMARY KEY,
    started  TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    scenario TEXT NOT NULL, -- TOML
    policy   TEXT NOT NULL,
    seed     TEXT NOT NULL
) STRICT;

CREATE TABLE runs (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    campaign    INTEGER NOT NULL REFERENCES campaigns,
    attempt     INTEGER NOT NULL,
    finished    TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    seed        TEXT NOT NULL,
    disturbed   INTEGER NOT NULL,
    verdict     TEXT NOT NULL CHECK (verdict IN ('passed', 'failed', 'error')),
    reason      TEXT,
    seconds     REAL NOT NULL,
    cpu_seconds REAL NOT NULL,
    fs_events   INTEGER NOT NULL,
    net_events  INTEGER NOT NULL,
    proc_events INTEGER NOT NULL,
    rules       TEXT NOT NULL, -- JSON: [{"rule": {"when": ..., "do": ...}, "times": 1}]
    UNIQUE (campaign, attempt)
) STRICT;
