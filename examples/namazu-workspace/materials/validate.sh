#!/bin/sh
[ "$(cat "$NMZ_WORKING_DIR/data/counter")" = 2 ]
