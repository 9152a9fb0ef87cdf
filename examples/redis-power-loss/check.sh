#!/bin/sh
# Every acknowledged key must still be there.
set -eu
redis-cli -h redis keys '*' >"$NMZ_WORKING_DIR/found"
if gone=$(grep -vxFf "$NMZ_WORKING_DIR/found" "$NMZ_WORKING_DIR/acknowledged"); then
    echo "acknowledged but gone: $(echo "$gone" | xargs)"
    exit 1
fi
