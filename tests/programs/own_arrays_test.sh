#!/usr/bin/env bash
# own_arrays_test.sh EXAMPLE: the loss falls, and four ranks have the losses of one.
set -euo pipefail
"$1" | awk '
  { print }
  $2 == 1 { alone[$4] = $6 }
  $2 == 4 && ($6 - alone[$4]) ^ 2 < 4e-10 { ++agreeing }
  END { exit !(agreeing == 5 && alone[100] < 0.05 * alone[0]) }'
