#!/bin/sh
# client.sh setup | commit | check
set -eu
sql() {
    # A server that loses power closes no connection, so only a probe ends the wait for its answer.
    psql --no-psqlrc --quiet --tuples-only --no-align --command "$1" "host=db user=postgres keepalives_idle=1"
}

case $1 in
setup)
    sql "CREATE TABLE rows (id int PRIMARY KEY, filler text)"
    ;;
commit)
    for id in $(seq 20); do
        # While the server is down, the request is repeated.
        until sql "INSERT INTO rows VALUES ($id, repeat('x', 1500)) ON CONFLICT DO NOTHING"; do sleep 0.05; done
    done
    ;;
check)
    found=$(sql "SELECT count(*) FROM rows")
    [ "$found" = 20 ] || { echo "20 commits were acknowledged, but $found are left"; exit 1; }
    ;;
esac
