#!/bin/sh
# Starts an agent for each issue number, in a worktree and a tmux session of its own: tmux-worktrees.sh 12 15 31
set -eu
project=$(basename "$PWD")
for issue; do
    git worktree add -q -b "issue-$issue" "../$project-$issue"
    tmux new-session -d -s "issue-$issue" -c "$PWD/../$project-$issue" \
        loopwarden run --task "issue-$issue" --label "$project" --policy overnight -- \
        claude --allowedTools=Bash,Edit,Write "Fix issue $issue, and commit your work."
done
