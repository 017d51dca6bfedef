#!/bin/sh
# Waits for the checks of this branch's pull request, and gives a failure's log to the task that made it: pr-checks.sh TASK
set -eu
task=${1:?usage: pr-checks.sh TASK}
gh pr checks --watch && exit
log=$(mktemp)
trap 'rm "$log"' EXIT
for run in $(gh run list --commit "$(git rev-parse HEAD)" --status failure --json databaseId --jq '.[].databaseId'); do
    gh run view "$run" --log-failed >>"$log"
done
test -s "$log" || { echo "no failed workflow run has a log for this commit" >&2; exit 1; }
loopwarden fail "$task" --file "$log"
