#!/bin/bash
# Trains or evaluates on a Ray cluster made of the job's nodes. See --help.
#
#SBATCH --job-name=verl-ext
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@1800
set -uo pipefail

usage() {
    cat <<'END'
Trains or evaluates on a Ray cluster made of a Slurm job's nodes. The arguments go to verl-ext.

  sbatch --nodes=4 --gpus-per-node=8 scripts/slurm.sh --config-dir recipes --config-name qwen3_14b_math [OVERRIDES...]
  sbatch --nodes=1 --gpus-per-node=8 scripts/slurm.sh eval MODEL PARQUET... [OVERRIDES...]
  scripts/slurm.sh --dry-run ARGUMENTS...    print the commands, and run none; this needs no Slurm

trainer.nnodes and trainer.n_gpus_per_node come from the allocation, unless you override them. Training is requeued at
the time limit and after a fault, until three starts in a row have saved no checkpoint.

  VERL_EXT_RUNTIME        bare (the default), apptainer or pyxis
  VERL_EXT_IMAGE          the image, for the last two
  VERL_EXT_MOUNTS         SOURCE:TARGET,... besides the working folder, HF_HOME, HF_HUB_CACHE and TMPDIR
  VERL_EXT_APPTAINER      a shared folder with bin/apptainer, for the SWE agent's sandboxes
  VERL_EXT_HEAD_ADDRESS   where Ray's head listens (the first node's address)
  VERL_EXT_PORT           its port (6379)
  VERL_EXT_RAY_OPTIONS    more options for `ray start`
  VERL_EXT_WAIT_SECONDS   how long to wait for the head, and then for the GPUs (900)
END
}

# A job prints neither its arguments nor its variables: they may hold secrets.
say() { echo "verl-ext: $*" >&2; }
fail() {
    say "$1"
    exit "${2:-1}"
}

dry_run=
arguments=()
for argument; do
    case $argument in
    -h | --help) usage && exit ;;
    --dry-run) dry_run=yes ;;
    *) arguments+=("$argument") ;;
    esac
done
set -- ${arguments[@]+"${arguments[@]}"}
[[ -z $dry_run ]] || SLURM_JOB_ID=JOB_ID
[[ -n ${SLURM_JOB_ID:-} ]] || fail "Submit this script with sbatch, or see --help." 2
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

address=${VERL_EXT_HEAD_ADDRESS:-}
if [[ -n $dry_run ]]; then
    nodes=${SLURM_JOB_NUM_NODES:-2} gpus=${SLURM_GPUS_ON_NODE:-8} address=${address:-HEAD_ADDRESS}
    [[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "SLURM_JOB_NUM_NODES=$nodes is not a number of nodes." 2
    mapfile -t hosts < <(seq -f NODE%g "$nodes")
    echo "# For an allocation with SLURM_JOB_NUM_NODES=$nodes and SLURM_GPUS_ON_NODE=$gpus. Set these to see another."
else
    mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    ((${#hosts[@]})) || fail "scontrol listed no hosts."
fi
head=${hosts[0]}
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
# Every rank takes one lock of Megatron-Bridge's to read the model's config, and waits a minute at most. By default it
# lies in the home folder, which may be read-only, lack locks, or have all the nodes' ranks queue for it.
export MEGATRON_CONFIG_LOCK_DIR=${MEGATRON_CONFIG_LOCK_DIR:-/tmp/verl-ext-locks-$UID}
logs=$PWD/logs/$SLURM_JOB_ID
# Without an ext choice, verl's file logger empties its file at every start, so each restart gets its own.
[[ $task == eval ]] || export VERL_FILE_LOGGER_PATH=${VERL_FILE_LOGGER_PATH:-$logs/part-$restart.jsonl}

ray_steps=()
step=
warned=
terminated=
asked_why=
container_name=
refused=
unsaved=0 # the starts in a row, before this one, that saved no checkpoint

# Prints a command so that a shell would read it back.
show() {
    local word words=() quote="'\\''"
    for word; do
        [[ $word =~ ^[[:alnum:]_./:=,+@%-]+$ ]] || word="'${word//\'/"$quote"}'"
        words+=("$word")
    done
    echo "${words[*]}"
}

has_saved() { [[ -e $VERL_EXT_STOP_FILE.saved || -e $VERL_EXT_STOP_FILE.seen ]]; }

record_unsaved() { mkdir -p "$logs" && echo "$1" >"$logs/starts-without-a-save"; }

stop_at_three_unsaved() {
    (($1 >= 3)) || return 0
    record_unsaved 0 # for whoever mends the cause, and requeues the job by hand
    fail "Giving up: $1 starts in a row saved no checkpoint. See docs/cluster.md."
}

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
# revive a cancelled job. So only Slurm's record can tell whether to requeue. Slurm itself requeues a job that it
# pre-empts, or whose node it finds down.
wants_requeue() {
    local job
    job=$(scontrol show job "$job_id") || job=$(scontrol show job "$job_id") || job=" JobState=RUNNING "
    [[ $job =~ \ JobState=([A-Z_]+)\ (Reason=([^[:space:]]+))? ]] || return 1
    if [[ ${BASH_REMATCH[3]} == TimeLimit ]]; then
        [[ -n $warned ]]
    else
        [[ ${BASH_REMATCH[1]} =~ ^(RUNNING|SIGNALING)$ && -z $terminated$refused ]]
    fi
}

# Ends a job that has steps left to train. If the requeue is refused, its status is the argument.
requeue_or_stop() {
    local count=$((unsaved + 1))
    ! has_saved || count=0 unsaved=0
    record_unsaved "$count"
    # Once a job is requeued or has had TERM, it has only Slurm's KillWait left. The requeue then comes first.
    if [[ -z $terminated ]] && scontrol show job "$job_id" | grep ' JobState=RUNNING ' >/dev/null; then
        clean_up
    fi
    trap '' TERM # scontrol inherits this, and Slurm signals all of this script's processes
    if ! wants_requeue; then
        if scontrol show node "$SLURM_JOB_NODELIST" | grep ' State=DOWN' >/dev/null; then
            fail "A node is down. Slurm requeues the job itself, unless it was cancelled or has --no-requeue."
        fi
        record_unsaved "$unsaved" # to be pre-empted is no fault of the job's
        fail "Stopped by scancel, pre-emption or TERM, with steps left to train." 143
    fi
    stop_at_three_unsaved "$count"
    say "Requeueing job $job_id."
    scontrol requeue "$job_id" || fail "Slurm did not requeue the job. Submit it again to resume." "${1:-1}"
    exit 0
}

on_fault() {
    [[ $task == train ]] || fail "$@"
    say "$1"
    requeue_or_stop "${2:-1}"
}

if [[ -z $dry_run ]]; then
    trap 'trap "" TERM; clean_up' EXIT
    # A start counts as unsaved until it ends: if this node is lost, Slurm requeues the job, without limit, and all
    # that is left of the start is its files.
    if [[ $task == train ]]; then
        ((restart == 0)) || has_saved || read -r unsaved 2>/dev/null <"$logs/starts-without-a-save"
        stop_at_three_unsaved "${unsaved:=0}"
        record_unsaved $((unsaved + 1))
    fi
    remove_stop_files
    trap 'on_signal USR1' USR1
    trap 'on_signal TERM' TERM
    # A step is asked, because this script sees all the GPUs of a whole node, and a step may get only those asked for.
    # shellcheck disable=SC2016 # the step's own shell expands it
    gpus=$(srun --overlap --nodes=1 --ntasks=1 "--nodelist=$head" sh -c 'echo "gpus=${SLURM_GPUS_ON_NODE:-}."') ||
        on_fault "No step starts on $head."
    [[ $gpus =~ gpus=([0-9]*)\. ]] # a site's task prolog may print as well
    gpus=${BASH_REMATCH[1]:-}
fi
# The user's overrides come later, and win. Only the config knows how many nodes its rollout or reward servers take.
set -- "trainer.nnodes=\${verl_ext_trainer_share:${#hosts[@]}${gpus:+,$gpus}}" ${gpus:+"trainer.n_gpus_per_node=$gpus"} "$@"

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
    ${dry_run:+show} srun --overlap "--nodes=${#hosts[@]}" "--ntasks=${#hosts[@]}" mkdir -p -- "$1" || return 1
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
# Slurm also gives a step the login node's limit on open files, often 1,024, and Ray needs several for each worker.
# shellcheck disable=SC2016 # the step's own shell expands it
in_step=(sh -c '[ -z "${CUDA_VISIBLE_DEVICES:-}" ] || unset ROCR_VISIBLE_DEVICES; ulimit -Sn "$(ulimit -Hn)"; '\
'PATH=$PATH${VERL_EXT_APPTAINER:+:$VERL_EXT_APPTAINER/bin}; exec "$@"' sh)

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
    set -- srun --overlap --nodes=1 --ntasks=1 --cpu-bind=none "--nodelist=$host" "${container[@]}" "${in_step[@]}" "$@"
    if [[ -n $dry_run ]]; then show "$@"; else "$@" & fi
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
        kill -0 "${ray_steps[index]}" 2>/dev/null || on_fault "Ray ended on ${hosts[index]}."
    done
}

# Runs a command on the head node, and returns its status.
run_on_head() {
    start_on "$head" "$@"
    step=$!
    while kill -0 "$step" 2>/dev/null; do watch_ray; done
    wait "$step"
}

ray_head=(ray start --block --head "--node-ip-address=$address" "--port=$port" --include-dashboard=false
    --disable-usage-stats "${ray_options[@]}")
ray_node=(ray start --block "--address=$RAY_ADDRESS" "${ray_options[@]}")

if [[ -n $dry_run ]]; then
    for variable in RAY_{ADDRESS,AUTH_MODE,TMPDIR,USAGE_STATS_ENABLED} VERL_{USE_UV,FILE_LOGGER_PATH} PYTHONUNBUFFERED \
        VERL_EXT_{WAIT_SECONDS,STOP_FILE} MEGATRON_CONFIG_LOCK_DIR HF_HOME; do
        [[ -z ${!variable:-} ]] || show export "$variable=${!variable}"
    done
    start_on "$head" "${ray_head[@]}"
    for host in "${hosts[@]:1}"; do start_on "$host" "${ray_node[@]}"; done
    [[ $task == eval ]] || start_on "$head" verl-ext check "$@"
    start_on "$head" verl-ext "$task" "$@"
    exit 0
fi

say "Starting Ray on ${#hosts[@]} nodes${gpus:+ of $gpus GPUs}, with its head on $head (restart $restart)."
start_on "$head" "${ray_head[@]}"
ray_steps+=($!)
deadline=$((SECONDS + VERL_EXT_WAIT_SECONDS))
until timeout 5 bash -c ": </dev/tcp/\$0/\$1" "$address" "$port" 2>/dev/null; do
    ((SECONDS < deadline)) || on_fault "Ray's head did not open $RAY_ADDRESS in $VERL_EXT_WAIT_SECONDS seconds."
    watch_ray
done
for host in "${hosts[@]:1}"; do
    start_on "$host" "${ray_node[@]}"
    ray_steps+=($!)
done

if [[ $task == eval ]]; then
    run_on_head verl-ext eval "$@" # it runs the same check itself
    status=$?
# This waits until Ray has the job's GPUs, and compares the plugin's version on every node.
elif run_on_head verl-ext check "$@"; then
    run_on_head verl-ext train "$@"
    status=$?
    ((status == 0)) || on_fault "The trainer ended with status $status." "$status"
    # A run that reached its last step is done, signalled or not.
    [[ -z $warned$terminated || ! -e $VERL_EXT_STOP_FILE.seen ]] || requeue_or_stop
else
    # Another start would be refused as well, unless it was Slurm that ended the check.
    status=$? refused=yes
    if [[ -n $terminated ]] || wants_requeue; then requeue_or_stop; fi
fi
say "The job ends with status $status."
exit "$status"
