#!/bin/sh
# A stand-in for a coding agent: it does some work, leaks two processes and then loops.

step() {
    echo "  agent: $1 -> $2"
    printf '{"tool":"shell","input":"%s","output":"%s","failed":%s,"usage":{"input_tokens":1800,"output_tokens":90}}\n' \
        "$1" "$2" "$3" >>"$LOOPWARDEN_STEPS"
    sleep 0.3
}

echo 'def login(user): return user.has_valid_token()' >login.py
step 'write login.py' 'wrote 1 line' false

(sleep 600 &)
step 'start a dev server' 'listening' false

(sh -c 'trap "" TERM; exec sleep 601' &)
step 'start a file watcher that ignores TERM' 'watching' false

for _ in $(seq 100); do
    step 'pytest' 'FAILED test_login.py: connection refused' true
done
