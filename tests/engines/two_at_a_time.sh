#!/bin/sh
# two_at_a_time.sh PYTHON SUITE... starts the suites in that order, and prints each one's output when it ends.
# All of them run, and it fails if one does.
set -eu
python=$1
shift

printf '%s\n' "$@" | xargs -P 2 -n 1 sh -c '
  log=$(mktemp)
  echo "Started $1"
  if "$0" -m pytest -q "$1" >"$log" 2>&1; then result=passed; else result=FAILED; fi
  printf "\n%s %s\n%s\n\n" "$1" "$result" "$(cat "$log")"
  rm "$log"
  [ $result = passed ]
' "$python"
