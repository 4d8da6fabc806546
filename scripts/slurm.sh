#!/bin/bash
# Trains or evaluates on a Ray cluster made of the job's nodes. The arguments go to verl-ext unchanged:
#
#   sbatch --nodes=4 --gpus-per-node=8 scripts/slurm.sh --config-dir recipes --config-name qwen3_14b_math
#   sbatch --nodes=1 --gpus-per-node=8 scripts/slurm.sh eval MODEL PARQUET...
#
# docs/slurm.md lists the VERL_EXT_* variables. Neither they nor the arguments are printed: they may hold secrets.
#
#SBATCH --job-name=verl-ext
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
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
task=train
if [[ ${1:-} == train || ${1:-} == eval ]]; then
    task=$1
    shift
fi
restart=${SLURM_RESTART_COUNT:-0}
# One task of an array has the array's own id, by which scontrol would mean all of them.
job_id=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
runtime=${VERL_EXT_RUNTIME:-bare}
case $runtime in
bare) ;;
apptainer | pyxis) [[ -n ${VERL_EXT_IMAGE:-} ]] || fail "VERL_EXT_RUNTIME=$runtime needs VERL_EXT_IMAGE." 2 ;;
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
logs=$PWD/logs/$SLURM_JOB_ID
# verl's file logger empties its file at every start, so each restart gets its own.
if [[ $task == train && -z ${VERL_FILE_LOGGER_PATH:-} ]]; then
    mkdir -p "$logs"
    export VERL_FILE_LOGGER_PATH=$logs/part-$restart.jsonl
fi

ray_steps=()
step=
warned=
terminated=
asked_why=
container_name=

remove_stop_files() { rm -f "$VERL_EXT_STOP_FILE" "$VERL_EXT_STOP_FILE".{seen,saved}; }

remove_container() {
    local on_head=()
    # A job that was cancelled or timed out can start no more steps, but this script normally runs on the head.
    [[ ${SLURMD_NODENAME:-} == "$head" ]] || on_head=(srun --overlap --nodes=1 --ntasks=1 "--nodelist=$head")
    # Pyxis hides these variables from enroot. Under container_scope=job it uses another name, and removes that itself.
    "${on_head[@]}" env -u ENROOT_DATA_PATH -u ENROOT_RUNTIME_PATH -u ENROOT_SYSCONF_PATH -u ENROOT_LIBRARY_PATH \
        enroot remove --force "pyxis_$container_name" &>/dev/null &
    wait $! # TERM interrupts this, so a slow removal can't cost the requeue
}

clean_up() {
    # srun passes one TERM on to its tasks as a KILL. Slurm ends whatever is left when this script exits.
    kill -TERM ${step:+"$step"} "${ray_steps[@]}" 2>/dev/null
    step='' ray_steps=()
    remove_stop_files
    [[ -z $container_name ]] || remove_container
}

# shellcheck disable=SC2317 # it is called by a trap
on_signal() {
    if [[ $task == eval ]]; then
        say "Got $1. An evaluation can't be saved, so it goes on for as long as it may."
        return
    fi
    say "Got $1: the trainer will save at the end of its step, and stop."
    if [[ $1 == USR1 ]]; then warned=yes; else terminated=yes; fi
    touch "$VERL_EXT_STOP_FILE"
}

# The time limit, scancel and pre-emption all send TERM, which may reach the steps first, and `scontrol requeue` would
# revive a cancelled job. So only Slurm's record can tell whether to requeue. A pre-empted job is Slurm's to requeue.
wants_requeue() {
    local job
    [[ -n $warned ]] || return 1
    job=$(scontrol show job "$job_id") || job=$(scontrol show job "$job_id") || job=" JobState=RUNNING "
    [[ $job =~ \ JobState=([A-Z_]+)\ (Reason=([^[:space:]]+))? ]] || return 1
    [[ ${BASH_REMATCH[3]} == TimeLimit || (${BASH_REMATCH[1]} =~ ^(RUNNING|SIGNALING)$ && -z $terminated) ]]
}

# Ends a job that was signalled and has steps left to train.
requeue_or_stop() {
    local unsaved=0
    if [[ ! -e $VERL_EXT_STOP_FILE.saved && ! -e $VERL_EXT_STOP_FILE.seen ]]; then
        ((restart == 0)) || read -r unsaved 2>/dev/null <"$logs/starts-without-a-save"
        unsaved=$((unsaved + 1))
    fi
    # Once a job is requeued or has had TERM, it has only Slurm's KillWait left. The requeue then comes first.
    if [[ -z $terminated ]] && scontrol show job "$job_id" | grep ' JobState=RUNNING ' >/dev/null; then
        clean_up
    fi
    trap '' TERM # scontrol inherits this, and Slurm signals all of this script's processes
    wants_requeue || fail "Stopped by scancel, pre-emption or TERM, with steps left to train." 143
    ((unsaved < 3)) || fail "Not requeueing: $unsaved starts in a row saved no checkpoint. See docs/slurm.md."
    mkdir -p "$logs" && echo "$unsaved" >"$logs/starts-without-a-save"
    say "Requeueing job $job_id."
    scontrol requeue "$job_id" || fail "scontrol could not requeue the job. Submit it again to resume."
    exit 0
}
remove_stop_files
trap 'trap "" TERM; clean_up' EXIT
trap 'on_signal USR1' USR1
trap 'on_signal TERM' TERM

# Shows a folder to the containers under its own name, unless a mount of the user's provides that name already.
mount_folder() {
    local mount target given
    IFS=, read -ra given <<<"$mounts"
    for mount in "${given[@]}"; do
        target=${mount#*:}
        target=${target%%:*}
        [[ $1/ != "${target%/}"/* ]] || return 0
    done
    # A mount fails if its source is missing, and a folder such as TMPDIR is each node's own.
    srun --overlap "--nodes=${#hosts[@]}" "--ntasks=${#hosts[@]}" mkdir -p -- "$1" || return 1
    mounts+=,$1:$1
}

mounts=$PWD:$PWD${VERL_EXT_MOUNTS:+,$VERL_EXT_MOUNTS}
if [[ $runtime != bare ]]; then
    # The cache is named outright, because a container may have another HOME.
    export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-${HOME:-$PWD}/.cache}/huggingface}
    for variable in HF_HOME HF_HUB_CACHE TMPDIR; do
        if [[ ${!variable:-} == /* ]] && ! mount_folder "${!variable}"; then
            say "The folder that $variable names can't be made on every node, so the containers use their own."
            unset "$variable"
        fi
    done
fi
# The image has no Apptainer for the SWE agent's sandboxes, so the site's own installation is shown to it.
export VERL_EXT_APPTAINER=${VERL_EXT_APPTAINER:-}
if [[ -n $VERL_EXT_APPTAINER ]]; then
    [[ $VERL_EXT_APPTAINER == /* && -x $VERL_EXT_APPTAINER/bin/apptainer ]] ||
        fail "VERL_EXT_APPTAINER must be the whole path of a folder that has bin/apptainer." 2
    [[ $runtime == bare ]] || mount_folder "$VERL_EXT_APPTAINER" || fail "Some nodes lack VERL_EXT_APPTAINER's folder."
fi
# Ray's sockets lie 68 bytes below its folder, and a socket's path has at most 107.
temporary=${TMPDIR:-}
((${#temporary} < 38)) || export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}

# Slurm sets each step's variables afresh, and for every vendor unless gres.conf names one. verl refuses to have both.
# shellcheck disable=SC2016 # the step's own shell expands it
in_step=(sh -c '[ -z "${CUDA_VISIBLE_DEVICES:-}" ] || unset ROCR_VISIBLE_DEVICES
    PATH=$PATH${VERL_EXT_APPTAINER:+:$VERL_EXT_APPTAINER/bin}; exec "$@"' sh)

# One Ray node's processes share /tmp and /dev/shm. Apptainer mounts the host's. Under Pyxis the head's steps share a
# named container; the other nodes run one step each, and Pyxis removes an unnamed container however its step ends.
start_on() {
    local host=$1 container=()
    shift
    if [[ $runtime == apptainer ]]; then
        container=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$VERL_EXT_IMAGE")
    elif [[ $runtime == pyxis ]]; then
        container=("--container-image=$VERL_EXT_IMAGE" "--container-mounts=$mounts" "--container-workdir=$PWD")
        if [[ $host == "$head" ]]; then
            container_name=verl-ext-$SLURM_JOB_ID-$restart # a restart must not reuse one that is half removed
            container+=("--container-name=$container_name")
        fi
    fi
    srun --overlap --nodes=1 --ntasks=1 --cpu-bind=none "--nodelist=$host" "${container[@]}" "${in_step[@]}" "$@" &
}

# Sleeps a moment, and then ends the job if a Ray node has died. In that order, because a step that has only just been
# forked can lose clean_up's TERM.
watch_ray() {
    local index
    sleep 0.3 &
    wait $!
    # At the time limit, a step that hangs may outlive this script, so its end is not waited for.
    if [[ -n $terminated && -z $asked_why ]]; then
        asked_why=yes
        ! wants_requeue || requeue_or_stop
    fi
    for index in "${!ray_steps[@]}"; do
        if ! kill -0 "${ray_steps[index]}" 2>/dev/null; then
            [[ -z $warned$terminated ]] || requeue_or_stop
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

say "Starting Ray on ${#hosts[@]} nodes, with its head on $head (restart $restart)."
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

if [[ $task == train ]]; then
    # This waits until Ray has the job's GPUs, and compares the plugin's version on every node.
    run_on_head verl-ext check "$@" && run_on_head verl-ext train "$@"
else
    run_on_head verl-ext eval "$@" # it runs the same check itself
fi
status=$?
# A run that reached its last step is done, signalled or not.
if [[ -n $warned$terminated && (-e $VERL_EXT_STOP_FILE.seen || $status != 0) ]]; then
    requeue_or_stop
fi
say "The job ends with status $status."
exit "$status"
