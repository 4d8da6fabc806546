#!/bin/bash
# limit.sh SECONDS BYTES PROGRAM...
# Runs a sandbox's program on the host, within limits on time and output that hold even if the job is killed.
seconds=$1 bytes=$2
shift 2
# If the node runs out of memory, the kernel is to take a sandbox rather than the trainer.
{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
{
    timeout --signal=KILL "$seconds" "$@" <&0 2>&1 &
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
