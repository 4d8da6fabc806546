"""Submit, signal, requeue and resume under real Slurm, with two nodes and real training. Needs root and --slow."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness.lab import HERE, TRAINING
from harness.settings import ACTOR, MODEL, ROLLOUT

from verl_ext.analysis.logs import read_metrics
from verl_ext.cpu.launch import cpu_arguments, cpu_environment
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
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES
"""


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.5)


@pytest.fixture
def slurm(request):
    """Runs a command in a network namespace of its own, where a Slurm of two nodes is up."""
    if not (request.config.getoption("--slow") and os.geteuid() == 0 and shutil.which("slurmctld")):
        pytest.skip("needs --slow, root, and Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=os.uname().nodename.partition(".")[0]))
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


def test_a_signalled_job_saves_requeues_and_resumes(slurm, tiny_model, tmp_path):
    running_sums.write_parquet(tmp_path / "train.parquet", TRAINING)
    overrides = cpu_arguments(
        [
            *("+ext=both", "ext.replay.warmup_steps=0", "ext.audit=true", "algorithm.adv_estimator=grpo"),
            *("data.train_files=train.parquet", "data.val_files=train.parquet", "data.train_batch_size=8"),
            *("data.max_response_length=12", f"reward.custom_reward_function.path=pkg://{running_sums.__name__}"),
            *(f"{MODEL}.path={tiny_model}", f"{ACTOR}.ppo_mini_batch_size=4", f"{ROLLOUT}.n=8", "trainer.nnodes=2"),
            *("trainer.total_training_steps=5", "trainer.val_before_train=false", "trainer.logger=[file]"),
        ]
    )
    overrides = [each for each in overrides if "ray_init" not in each]  # the launcher's cluster, not one of its own
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or Ray takes no second node; the namespace has only loopback
        "VERL_EXT_HEAD_ADDRESS": "127.0.0.2",
        "VERL_EXT_RAY_OPTIONS": "--node-ip-address=127.0.0.2 --num-gpus=1 --num-cpus=12 "
        "--min-worker-port=0 --max-worker-port=0",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    script = HERE.parents[1] / "scripts" / "slurm.sh"
    job = slurm("sbatch", "--parsable", "--nodes=2", "--output=job.log", script, *overrides, cwd=tmp_path, **variables)
    assert job.isdecimal(), job
    logs = tmp_path / "logs" / job

    def log():
        return (tmp_path / "job.log").read_text()[-4000:]

    def is_over():
        return not slurm("squeue", "-h")

    wait_for(lambda: is_over() or (logs.exists() and read_metrics(logs)), 400, log)
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_for(is_over, 600, log)

    state = slurm("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in state and "Restarts=1" in state and "ExitCode=0:0" in state, log()
    before, after = (read_metrics(logs / f"part-{restart}.jsonl") for restart in (0, 1))
    assert before and after and [*before, *after] == [1, 2, 3, 4, 5]
    assert after[min(after)]["ext/audit/prefixed_share"] > 0 < after[min(after)]["ext/replay/drawn"]
    assert (tmp_path / "job.log").read_text().count("2, all with verl-ext") == 2
