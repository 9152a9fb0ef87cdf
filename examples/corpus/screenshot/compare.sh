#!/bin/sh
# compare.sh EXPECTED ACTUAL: at most 1,000 pixels may differ by more than 1%.
[ "$(identify -format %wx%h "$1")" = "$(identify -format %wx%h "$2")" ] || { echo "the sizes differ"; exit 1; }
# It exits 1 if any pixel differs, and 2 on an error.
pixels=$(compare -metric AE -fuzz 1% -precision 12 "$1" "$2" null: 2>&1) || [ $? = 1 ] || { echo "$pixels"; exit 2; }
echo "${pixels%% *} pixels differ from $1"
[ "${pixels%% *}" -le 1000 ]
