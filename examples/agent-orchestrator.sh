#!/bin/sh
# Has every Claude Code that Agent Orchestrator starts supervised. Its panes get the login shell's PATH,
# and later releases put ~/.ao/bin first.
set -eu
loopwarden shim install --dir ~/.ao/bin --policy overnight claude
# shellcheck disable=SC2016 # The profile expands it.
line='export PATH=~/.ao/bin:$PATH'
profile=~/.profile
test ! -e ~/.bash_profile || profile=~/.bash_profile
grep -qsxF "$line" "$profile" || echo "$line" >>"$profile"
