-- A campaign's key is the same in every store that it is merged into.
ALTER TABLE campaigns ADD COLUMN key TEXT NOT NULL DEFAULT '';
UPDATE campaigns SET key = started || ' ' || seed || ' ' || id;
CREATE UNIQUE INDEX campaigns_by_key ON campaigns (key);
-- Each start of a shard is a row here. Those that belong together share a name.
ALTER TABLE campaigns ADD COLUMN name TEXT;
ALTER TABLE campaigns ADD COLUMN shard INTEGER;
ALTER TABLE campaigns ADD COLUMN shards INTEGER;

ALTER TABLE runs ADD COLUMN app_events INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_by_verdict ON runs (verdict);

-- What shards made of each case of `nmz test`, and of each scenario of `nmz run`.
CREATE TABLE cases (
    campaign TEXT NOT NULL, -- A name
    key      TEXT NOT NULL,
    standing INTEGER NOT NULL, -- 1 if it is finished, plus 2 if a test did not pass
    record   TEXT NOT NULL, -- JSON
    PRIMARY KEY (campaign, key)
) STRICT;
