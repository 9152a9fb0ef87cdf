#!/bin/sh
# Each replica must hold exactly the acknowledged puts.
set -eu
# shellcheck source=examples/etcd-cluster/etcd.sh
. ./etcd.sh

for node in $NMZ_NODES; do
    # A linearizable read waits until the node has caught up, and is then served from its own copy.
    ask "$node" get --prefix key- >"$NMZ_WORKING_DIR/$node"
    if ! diff "$NMZ_WORKING_DIR/acknowledged" "$NMZ_WORKING_DIR/$node"; then
        echo "$node differs from the acknowledged puts"
        exit 1
    fi
done
