#!/bin/sh
# Waits for the checks of this branch's pull request, and gives a failure's log to the task that made it: pr-checks.sh TASK
set -eu
gh pr checks --watch && exit
log=$(mktemp)
trap 'rm "$log"' EXIT
for run in $(gh run list --commit "$(git rev-parse HEAD)" --status failure --json databaseId --jq '.[].databaseId'); do
    gh run view "$run" --log-failed >>"$log"
done
loopwarden fail "$1" --file "$log"
