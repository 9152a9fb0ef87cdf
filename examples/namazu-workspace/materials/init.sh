#!/bin/sh
echo 0 >"$NMZ_MATERIALS_DIR/counter"
