#!/bin/bash
# limit.sh SECONDS BYTES OWNER LAST PROGRAM...
# Runs a sandbox's program on the host, within limits on time and output. OWNER is the descriptor of a pipe that closes
# when the job dies. Nobody watches the other limits then, so the program is killed, and the shell code LAST is run.
seconds=$1 bytes=$2 owner=$3 last=$4
shift 4
# If the node runs out of memory, the kernel is to take a sandbox rather than the trainer.
{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
{
    timeout --signal=KILL "$seconds" "$@" <&0 2>&1 {owner}<&- &
    leader=$!
    {
        read -r -u "$owner"
        trap '' TERM
        kill -KILL -- $leader -$leader
        eval "$last"
    } >/dev/null 2>&1 &
    wait $leader 2>/dev/null
    status=$?
    kill $! 2>/dev/null
    kill -KILL -- -$leader 2>/dev/null # timeout leads a process group; this ends whatever the command left behind
    exit $status
} | {
    # Keep both ends, and go on reading, so that a talkative command is not killed by a closed pipe.
    head -c "$bytes"
    tail -c "$((bytes + 1))"
}
exit "${PIPESTATUS[0]}"
