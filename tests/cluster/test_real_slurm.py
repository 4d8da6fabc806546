"""The launcher under real Slurm, with two nodes. Needs root and --slow."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness.cluster.hosts import wait_for
from harness.lab import HERE, TRAINING, VALIDATION
from harness.settings import ACTOR, MODEL, ROLLOUT

from verl_ext.cpu.launch import cpu_arguments, cpu_environment
from verl_ext.io.logs import read_metrics
from verl_ext.tasks import running_sums

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2 RealMemory=8000 Gres=gpu:1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2 RealMemory=8000 Gres=gpu:1
PartitionName=all Nodes=n1,n2 Default=YES
"""


@pytest.fixture
def slurm(request):
    """Runs a command in a network namespace of its own, where a Slurm of two nodes is up."""
    if not (request.config.getoption("--slow") and os.geteuid() == 0 and shutil.which("slurmctld")):
        pytest.skip("needs --slow, root, and Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=os.uname().nodename.partition(".")[0]))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\n")  # it names no vendor, as on many sites
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        environment = {**stack.enter_context(cpu_environment()), "SLURM_CONF": str(folder / "slurm.conf")}

        def daemon(*command):
            process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        # Slurm's getaddrinfo finds no IPv4 on a host whose only address is 127.0.0.1.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
        holder = daemon("unshare", "--net", "sh", "-c", f"{network} && touch {folder}/up && exec sleep 3600")
        wait_for((folder / "up").exists, 10, lambda: "no network namespace")
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

        def run(*command, cwd=None, **variables):
            result = subprocess.run([*inside, *command], env={**environment, **variables}, cwd=cwd, capture_output=True)
            return (result.stdout + result.stderr).decode().strip()

        files = [f"--{name}={folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        daemon(*inside, "munged", "--foreground", "--force", f"--key-file={folder}/key", *files)
        wait_for((folder / "munge.socket").exists, 10, lambda: "munged did not start")
        daemon(*inside, "slurmctld", "-D")
        for node in ("n1", "n2"):
            (folder / f"spool-{node}").mkdir()
            daemon(*inside, "slurmd", "-D", "-N", node)
        logs = lambda: "".join(path.read_text() for path in folder.glob("*.log"))  # noqa: E731
        wait_for(lambda: run("sinfo", "-h", "-o", "%D %T") == "2 idle", 60, logs)
        stack.callback(wait_for, lambda: not run("squeue", "-h"), 60, logs)
        stack.callback(run, "scancel", "--partition=all")
        yield run


class Job:
    def __init__(self, slurm, folder, arguments, path=Path(sys.executable).parent):
        self.slurm, self.folder = slurm, folder
        variables = {
            "PATH": f"{path}:{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or Ray takes no second node; the namespace has only loopback
            "VERL_EXT_HEAD_ADDRESS": "127.0.0.2",
            "VERL_EXT_RAY_OPTIONS": "--node-ip-address=127.0.0.2 --num-gpus=1 --num-cpus=12 "
            "--min-worker-port=0 --max-worker-port=0",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        options = ["--parsable", "--nodes=2", "--gpus-per-node=1", "--time=120", "--output=job.log"]
        script = HERE.parents[1] / "scripts" / "slurm.sh"
        self.id = slurm("sbatch", *options, script, *arguments, cwd=folder, **variables)
        assert self.id.isdecimal(), self.id

    @property
    def log(self):
        return (self.folder / "job.log").read_text() if (self.folder / "job.log").exists() else ""

    @property
    def state(self):
        return set(self.slurm("scontrol", "show", "job", self.id).split())

    def is_over(self):
        return not self.slurm("squeue", "-h")

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.is_over(), 900, lambda: self.log[-4000:])
        assert condition(), self.log[-4000:]

    def set_time_limit(self, minutes):
        self.slurm("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def warn(self):
        warnings = self.log.count("Got USR1")
        self.slurm("scancel", "--batch", "--signal=USR1", self.id)
        self.wait_until(lambda: self.log.count("Got USR1") > warnings)


def test_steps_get_all_memory_and_one_vendors_variable_and_scancel_after_the_warning_is_final(slurm, tmp_path):
    """Ray and the trainer are stand-ins here."""
    listen = "import socket, time; server = socket.create_server(('127.0.0.2', 6379)); time.sleep(600)"
    programs = {
        "ray": f'case "$*" in *--head*) exec {sys.executable} -c "{listen}";; esac; exec sleep 600',
        "verl-ext": '[ "$1" = check ] || { env >draft; mv draft variables; exec sleep 600; }',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    assert "ROCR_VISIBLE_DEVICES=0" in slurm("srun", "--gpus-per-node=1", "env")
    job = Job(slurm, tmp_path, [], path=tmp_path)
    job.wait_until((tmp_path / "variables").exists)
    variables = (tmp_path / "variables").read_text()
    assert "CUDA_VISIBLE_DEVICES=0" in variables and "ROCR_VISIBLE_DEVICES" not in variables
    assert "AllocMem=8000" in slurm("scontrol", "show", "node", "n2")
    job.warn()
    slurm("scancel", job.id)
    job.wait_until(job.is_over)
    assert {"JobState=CANCELLED", "Restarts=0"} <= job.state and "Stopped by scancel" in job.log, job.log


GATED_REWARD = """
import time
from pathlib import Path

from verl_ext.io.logs import read_metrics
from verl_ext.tasks import running_sums

FOLDER = Path(__file__).parent


def compute_score(*args, **kwargs):
    '''Holds the step that the file "hold" names, for as long as it does.'''
    step = max(read_metrics(FOLDER / "logs"), default=0) + 1
    while (FOLDER / "hold").read_text() == str(step):
        (FOLDER / "held").touch()
        time.sleep(0.5)
    return running_sums.compute_score(*args, **kwargs)
"""


def on_two_nodes(*overrides):
    """The CPU settings, on the launcher's cluster rather than on one of the run's own."""
    return [each for each in cpu_arguments([*overrides, "trainer.nnodes=2"]) if "ray_init" not in each]


def test_a_job_outlasts_its_warning_restarts_three_times_and_is_evaluated(slurm, tiny_model, tmp_path):
    """Ray starts five times, so this takes many minutes."""
    running_sums.write_parquet(tmp_path / "train.parquet", TRAINING)
    running_sums.write_parquet(tmp_path / "val.parquet", VALIDATION)
    (tmp_path / "reward.py").write_text(GATED_REWARD)
    hold, held, checkpoints = tmp_path / "hold", tmp_path / "held", tmp_path / "checkpoints"
    hold.write_text("3")
    overrides = on_two_nodes(
        *("+ext=both", "ext.replay.warmup_steps=0", "ext.audit=true", "algorithm.adv_estimator=grpo"),
        *("data.train_files=train.parquet", "data.val_files=val.parquet", "data.train_batch_size=8"),
        *("data.max_response_length=12", f"reward.custom_reward_function.path={tmp_path / 'reward.py'}"),
        *(f"{MODEL}.path={tiny_model}", f"{ACTOR}.ppo_mini_batch_size=4", f"{ROLLOUT}.n=8", "trainer.logger=[file]"),
        *("trainer.total_training_steps=5", "trainer.save_freq=2", "trainer.test_freq=4"),
        *(
            "trainer.max_actor_ckpt_to_keep=2",
            "trainer.resume_mode=disable",
            f"trainer.default_local_dir={checkpoints}",
        ),
    )
    job = Job(slurm, tmp_path, overrides)

    # Step 3 outlasts Slurm's own warning, and then the time limit.
    job.wait_until(held.exists)
    job.set_time_limit(29)
    job.wait_until(lambda: "Got USR1" in job.log)
    job.set_time_limit(1)
    job.wait_until(lambda: "Restarts=1" in job.state)
    job.set_time_limit(120)
    job.wait_until(lambda: "(restart 1)" in job.log)
    assert "DUE TO TIME LIMIT" in job.log
    # Two warnings come in time: in step 3, which verl would not save, and in step 4, which it saves and validates.
    for restart, next_hold in ((2, "4"), (3, "none")):
        held.unlink()
        job.wait_until(held.exists)
        job.warn()
        hold.write_text(next_hold)
        job.wait_until(lambda: f"(restart {restart})" in job.log)  # noqa: B023
    job.wait_until(job.is_over)

    assert {"JobState=COMPLETED", "Restarts=3", "ExitCode=0:0"} <= job.state, job.log[-4000:]
    parts = [read_metrics(tmp_path / "logs" / job.id / f"part-{restart}.jsonl") for restart in range(4)]

    def steps_with(prefix):
        return [[step for step in part if any(name.startswith(prefix) for name in part[step])] for part in parts]

    assert steps_with("training/global_step") == [[1, 2], [3], [4], [5]]
    assert steps_with("val-") == [[0], [], [], [4, 5]]
    assert sorted(path.name for path in checkpoints.glob("global_step_*")) == ["global_step_4", "global_step_5"]
    assert parts[1][3]["ext/audit/prefixed_share"] > 0 < parts[1][3]["ext/replay/drawn"]
    assert job.log.count("2, all with verl-ext") == 4

    overrides = on_two_nodes(
        f"{MODEL}.path={tiny_model}",
        "data.max_response_length=12",
        f"reward.custom_reward_function.path=pkg://{running_sums.__name__}",
    )
    job = Job(slurm, tmp_path, ["eval", checkpoints, "val.parquet", "-k", "2", *overrides])
    job.wait_until(job.is_over)
    assert "JobState=COMPLETED" in job.state, job.log[-4000:]
    (scores,) = json.loads((tmp_path / "verl-ext-eval" / "scores.json").read_text()).values()
    assert (scores["problems"], scores["crashed"]) == (len(VALIDATION), 0)
