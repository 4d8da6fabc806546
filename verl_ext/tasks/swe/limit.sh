#!/bin/bash
# Runs a sandbox's program on the host, within limits that nothing inside the sandbox can lift.
# It is called through a link in the sandbox's folder, and reads its limits and input from files beside that link.
# shellcheck disable=SC2154
# shellcheck source=/dev/null
source "${0%/*}/limits"
if [[ $keep_stdin == 1 && $1 == exec ]]; then
    set -- exec --interactive "${@:2}"
fi
{
    env -i "${variables[@]}" timeout --signal=KILL "$seconds" "$program" "$@" <"${0%/*}/input" 2>&1 &
    wait $! 2>/dev/null
    status=$?
    kill -KILL -- -$! 2>/dev/null # timeout leads a process group; this ends whatever the command left behind
    exit $status
} | {
    # Keep both ends, and go on reading, so that a talkative command is not killed by a closed pipe.
    head -c "$bytes"
    tail -c "$((bytes + 1))"
}
exit "${PIPESTATUS[0]}"
