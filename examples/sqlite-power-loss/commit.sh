#!/bin/sh
# commit.sh JOURNAL_MODE SYNCHRONOUS: commits ten rows, and notes each once SQLite has returned.
set -eu
{
    echo "PRAGMA journal_mode = $1; PRAGMA synchronous = $2;"
    echo "CREATE TABLE rows (id INTEGER PRIMARY KEY, filler BLOB);"
    for id in $(seq 10); do
        echo "INSERT INTO rows VALUES ($id, printf('%.3000c', 'x'));"
        echo ".print committed $id"
    done
} | sqlite3 -bail "$NMZ_DATA/db" >"$NMZ_WORKING_DIR/acknowledged"
