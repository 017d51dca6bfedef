#!/bin/sh
# Gives the agent PROMPT.md again and again, until it writes a file called DONE.
# A round that fails ends the loop, and so do five quick rounds that bring nothing new.
until test -e DONE; do
    prompt=$(cat PROMPT.md) || exit
    loopwarden run --task "loop-$(basename "$PWD")" --policy overnight -- \
        claude --allowedTools=Bash,Edit,Write -p "$prompt" || exit
done
