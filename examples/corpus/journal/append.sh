#!/bin/sh
# Two writers add a line each. Without the lock, one can overwrite the other's.
cd "$NMZ_DATA" || exit
append() {
    flock 9
    { cat journal; echo "$1"; } >"$1.new"
    mv "$1.new" journal
} 9>lock

echo begin >journal
append first &
sleep 0.05
append second
wait
