-- Campaigns of one scenario and of its failure files share a subject.
ALTER TABLE campaigns ADD COLUMN subject TEXT NOT NULL DEFAULT '';
ALTER TABLE campaigns ADD COLUMN title TEXT NOT NULL DEFAULT '';
UPDATE campaigns SET subject = 'campaign ' || id, title = 'campaign ' || id;

ALTER TABLE runs ADD COLUMN origin TEXT NOT NULL DEFAULT 'unknown'; -- A strategy, a policy, 'undisturbed' or 'replay'
ALTER TABLE runs ADD COLUMN signature TEXT;
ALTER TABLE runs ADD COLUMN witness TEXT; -- The log that says most about the verdict
ALTER TABLE runs ADD COLUMN orders INTEGER NOT NULL DEFAULT 0; -- How many the campaign has had so far
UPDATE runs SET signature = reason WHERE verdict = 'failed';

CREATE TABLE trails (
    run   INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    trail BLOB NOT NULL -- Gzipped JSON
) STRICT;
