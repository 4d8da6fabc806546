#!/bin/bash
# Trains on a Ray cluster made of the job's nodes. Every argument goes to main_ppo unchanged:
#
#   sbatch --nodes=4 --gpus-per-node=8 scripts/slurm.sh --config-dir recipes --config-name qwen3_14b_math
#
# docs/cluster.md lists the VERL_EXT_* variables. Neither they nor the arguments are printed: they may hold secrets.
#
#SBATCH --job-name=verl-ext
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@1800
set -uo pipefail

say() { echo "verl-ext: $*" >&2; }
fail() {
    say "$1"
    exit "${2:-1}"
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "Submit this script with sbatch." 2
runtime=${VERL_EXT_RUNTIME:-bare}
mounts=$PWD:$PWD${VERL_EXT_MOUNTS:+,$VERL_EXT_MOUNTS}
[[ $runtime == bare || -n ${VERL_EXT_IMAGE:-} ]] || fail "VERL_EXT_RUNTIME=$runtime needs VERL_EXT_IMAGE." 2
container=()
case $runtime in
bare) ;;
# One Ray node's processes share /tmp and /dev/shm: Apptainer mounts the host's, and Pyxis reuses a named container.
apptainer) container=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$VERL_EXT_IMAGE") ;;
pyxis) container=("--container-image=$VERL_EXT_IMAGE" "--container-name=verl-ext-$SLURM_JOB_ID"
    "--container-mounts=$mounts" "--container-workdir=$PWD") ;;
*) fail "VERL_EXT_RUNTIME=$runtime is none of bare, apptainer and pyxis." 2 ;;
esac
read -ra ray_options <<<"${VERL_EXT_RAY_OPTIONS:-}"

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
((${#hosts[@]})) || fail "scontrol listed no hosts."
head=${hosts[0]}
address=${VERL_EXT_HEAD_ADDRESS:-}
if [[ -z $address ]]; then
    [[ $(scontrol show node "$head") =~ NodeAddr=([^[:space:]]+) ]] || fail "scontrol gave no address for $head."
    read -r address _ < <(getent ahostsv4 "${BASH_REMATCH[1]}") || fail "Can't resolve $head. Set VERL_EXT_HEAD_ADDRESS."
fi
port=${VERL_EXT_PORT:-6379}

export RAY_ADDRESS=$address:$port RAY_USAGE_STATS_ENABLED=0 VERL_USE_UV=0 PYTHONUNBUFFERED=1
# Ray's ports run code for whoever reaches them, and recent versions refuse to start a head without a token.
export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token}
if [[ -z ${RAY_AUTH_TOKEN:-}${RAY_AUTH_TOKEN_PATH:-} ]]; then
    RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RAY_AUTH_TOKEN
fi
export VERL_EXT_WAIT_SECONDS=${VERL_EXT_WAIT_SECONDS:-900}
export VERL_EXT_STOP_FILE=$PWD/.verl-ext-stop-$SLURM_JOB_ID
# verl's file logger empties its file at every start, so each restart gets its own.
if [[ -z ${VERL_FILE_LOGGER_PATH:-} ]]; then
    mkdir -p "logs/$SLURM_JOB_ID"
    export VERL_FILE_LOGGER_PATH=$PWD/logs/$SLURM_JOB_ID/part-${SLURM_RESTART_COUNT:-0}.jsonl
fi

ray_steps=()
step=
signalled=
clean_up() {
    # srun passes one TERM on to its tasks as a KILL. Slurm ends whatever is left when this script exits.
    kill -TERM ${step:+"$step"} "${ray_steps[@]}" 2>/dev/null
    rm -f "$VERL_EXT_STOP_FILE" "$VERL_EXT_STOP_FILE.seen"
}
# shellcheck disable=SC2317 # it is called by a trap
on_signal() {
    say "Got $1: the trainer will save at the end of its step, and stop."
    [[ $signalled == TERM ]] || signalled=$1
    touch "$VERL_EXT_STOP_FILE"
}
requeue() {
    # TERM comes from scancel, which must end the job for good, or from a pre-emption, which Slurm requeues itself.
    [[ $signalled == USR1 ]] || fail "Stopped by TERM, with steps left to train." 143
    clean_up
    say "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID" || fail "scontrol could not requeue the job. Submit it again to resume."
    exit 0
}
rm -f "$VERL_EXT_STOP_FILE" "$VERL_EXT_STOP_FILE.seen"
trap clean_up EXIT
trap 'on_signal USR1' USR1
trap 'on_signal TERM' TERM

start_on() {
    local host=$1
    shift
    srun --overlap --nodes=1 --ntasks=1 --cpu-bind=none "--nodelist=$host" "${container[@]}" "$@" &
}

# Sleeps a moment, and then ends the job if a Ray node has died. In that order, because a step that has only just been
# forked can lose clean_up's TERM.
watch_ray() {
    local index
    sleep 1 &
    wait $!
    for index in "${!ray_steps[@]}"; do
        if ! kill -0 "${ray_steps[index]}" 2>/dev/null; then
            [[ -z $signalled ]] || requeue
            fail "Ray ended on ${hosts[index]}."
        fi
    done
}

# Runs a command on the head node, and returns its status.
run_on_head() {
    start_on "$head" "$@"
    step=$!
    while kill -0 "$step" 2>/dev/null; do watch_ray; done
    wait "$step"
}

say "Starting Ray on ${#hosts[@]} nodes, with its head on $head (restart ${SLURM_RESTART_COUNT:-0})."
start_on "$head" ray start --block --head "--node-ip-address=$address" "--port=$port" \
    --include-dashboard=false --disable-usage-stats "${ray_options[@]}"
ray_steps+=($!)
deadline=$((SECONDS + VERL_EXT_WAIT_SECONDS))
until timeout 5 bash -c ": </dev/tcp/\$0/\$1" "$address" "$port" 2>/dev/null; do
    ((SECONDS < deadline)) || fail "Ray's head did not open $RAY_ADDRESS in $VERL_EXT_WAIT_SECONDS seconds."
    watch_ray
done
for host in "${hosts[@]:1}"; do
    start_on "$host" ray start --block "--address=$RAY_ADDRESS" "${ray_options[@]}"
    ray_steps+=($!)
done

# This waits until Ray has the job's GPUs, and compares the plugin's version on every node.
run_on_head verl-ext check "$@" && run_on_head verl-ext train "$@"
status=$?
# A run that reached its last step is done, signalled or not.
if [[ -n $signalled && (-e $VERL_EXT_STOP_FILE.seen || $status != 0) ]]; then
    requeue
fi
say "The job ends with status $status."
exit "$status"
