#!/bin/sh
# A step for any CI: ci-job.sh PROMPT CHECK. It passes only if the check does. Upload $ARTIFACTS afterwards, even on failure.
set -eu
export CHECK="${2:?usage: ci-job.sh PROMPT CHECK}"
# shellcheck disable=SC2016 # The check's own shell expands it.
exec loopwarden run --policy ci --artifacts "${ARTIFACTS:-../loopwarden-artifacts}" \
    --set run.deadline=45m --set budget.cost=10 --set restart.retries=2 \
    --set 'verify=[{ command = "sh -c \"$CHECK\"" }]' -- claude --allowedTools=Bash,Edit,Write -p "$1"
