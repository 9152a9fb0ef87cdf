#!/bin/sh
set -eu
data=$NMZ_WORKING_DIR/data mount=$NMZ_WORKING_DIR/mount
mkdir "$data" "$mount"
cp "$NMZ_MATERIALS_DIR/counter" "$data"

nmz inspectors fs -orchestrator-url http://localhost:10080/api/v3 -entity-id disk \
    -original-dir "$data" -mount-point "$mount" &
until mountpoint -q "$mount"; do
    kill -0 $!
    sleep 0.01
done

add_one() {
    echo $(($(cat "$mount/counter") + 1)) >"$mount/$1"
    sync "$mount/$1"
    mv "$mount/$1" "$mount/counter"
}
add_one first &
sleep 0.1
add_one second
wait $!
