-- What the search has learnt about each scenario. Deleting a row only makes it start afresh.
CREATE TABLE memories (
    scenario TEXT PRIMARY KEY, -- TOML, as in `campaigns`
    memory   TEXT NOT NULL     -- JSON
) STRICT;
