#!/bin/sh
# Sets twenty keys, and notes each that Redis acknowledged. While it is down, a request is repeated.
set -eu
for number in $(seq 20); do
    until [ "$(redis-cli -h redis set "key-$number" "$(printf %0700d "$number")")" = OK ]; do sleep 0.02; done
    echo "key-$number" >>"$NMZ_WORKING_DIR/acknowledged"
done
