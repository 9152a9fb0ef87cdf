#!/bin/bash
# One Redis server and one sentinel. Both rewrite their configuration, so a restart keeps their roles.
set -eu
cd "$NMZ_DATA"

address() { getent ahostsv4 "$1" | awk '{ print $1; exit }'; }
sentinel_id() { printf %s "$1" | sha1sum | cut -d' ' -f1; }

case $1 in
init)
    primary=$(address redis1)
    # A sync through a file starts at once; a diskless one waits for more replicas.
    printf '%s\n' 'protected-mode no' 'repl-diskless-sync no' >redis.conf
    [ "$NMZ_NODE" = redis1 ] || echo "replicaof $primary 6379" >>redis.conf
    {
        echo "sentinel myid $(sentinel_id "$NMZ_NODE")"
        echo "sentinel monitor main $primary 6379 2"
        echo "sentinel failover-timeout main 2000"
        # A sentinel would find the others by itself, but takes up to ten seconds.
        for node in $NMZ_NODES; do
            [ "$node" = redis1 ] || echo "sentinel known-replica main $(address "$node") 6379"
            [ "$node" = "$NMZ_NODE" ] ||
                echo "sentinel known-sentinel main $(address "$node") 26379 $(sentinel_id "$node")"
        done
    } >sentinel.conf
    ;;
start)
    redis-server ./redis.conf &
    redis-server ./sentinel.conf --sentinel &
    wait -n
    ;;
esac
