#!/bin/sh
# server.sh init | start [OPTION...]
set -eu
# Debian keeps the server's programs off the PATH.
PATH=$PATH:$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -1)
cd "$NMZ_DATA"

# PostgreSQL refuses to run as root.
as_owner=
if [ "$(id -u)" = 0 ]; then
    [ "$1" != init ] || chown nobody .
    as_owner="setpriv --reuid nobody --regid nogroup --clear-groups"
fi

if [ "$1" = init ]; then
    $as_owner initdb --no-sync --no-locale --username postgres --auth trust pg
    echo "host all all all trust" >>pg/pg_hba.conf
else
    shift
    # Shared memory in files would outlive a killed server, in the machine's /dev/shm.
    exec $as_owner postgres -D pg -h "$NMZ_ADDR" -k '' -c dynamic_shared_memory_type=sysv "$@"
fi
