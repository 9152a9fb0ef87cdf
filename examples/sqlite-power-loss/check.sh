#!/bin/sh
# The database must be sound, and hold every row whose commit had returned.
set -eu
[ "$(sqlite3 "$NMZ_DATA/db" 'PRAGMA integrity_check')" = ok ] || { echo "the database is corrupt"; exit 1; }
promised=$(grep -c committed "$NMZ_WORKING_DIR/acknowledged") || exit 0
found=$(sqlite3 "$NMZ_DATA/db" 'SELECT count(*) FROM rows')
[ "$found" -ge "$promised" ] || { echo "$promised commits were acknowledged, but $found are left"; exit 1; }
