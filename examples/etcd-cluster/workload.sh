#!/bin/sh
# Puts each key through one node, and reads it back through all of them.
set -eu
# shellcheck source=examples/etcd-cluster/etcd.sh
. ./etcd.sh

for round in 1 2; do
    for writer in $NMZ_NODES; do
        key=key-$round-$writer
        value=$NMZ_SEED-$key
        ask "$writer" put "$key" "$value" >/dev/null
        printf '%s\n%s\n' "$key" "$value" >>"$NMZ_WORKING_DIR/acknowledged"
        for reader in $NMZ_NODES; do
            seen=$(ask "$reader" get "$key" --print-value-only)
            if [ "$seen" != "$value" ]; then
                echo "$writer acknowledged $key=$value, but $reader then read '$seen'"
                exit 1
            fi
        done
    done
done
