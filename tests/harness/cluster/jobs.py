"""Submits the shipped launcher and recipe to the two hosts, and reads what a job left behind."""

import os
import shutil
import subprocess

from omegaconf import OmegaConf

from harness.cluster.hosts import HOME, ROOT, wait_for
from harness.engines import NO_FUSIONS
from harness.records import Run
from harness.settings import ACTOR, MODEL, ROLLOUT
from verl_ext.cpu.launch import SCRATCH_VARIABLE, cpu_environment

STACK = ROOT / "build" / "megatron"
RECIPE = ["--config-dir", "recipes", "--config-name", "qwen3_14b_math", "layout=megatron"]
WITHOUT_A_GPU = [
    "trainer.device=cpu",
    "data.dataloader_num_workers=0",
    "reward.num_workers=1",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=2",
    "parallel.rollout=1",
    f"{ROLLOUT}.name=transformers",
    f"{ROLLOUT}.agent.num_workers=1",
    f"+{MODEL}.override_config.attn_implementation=sdpa",
    f"{ACTOR}.megatron.dtype=float32",
    *(f"++{ACTOR}.megatron.override_transformer_config.{name}=false" for name in NO_FUSIONS),
]


def install_stack():
    subprocess.run([ROOT / "scripts" / "megatron_env.sh", STACK], check=True)


def _variables(hosts):
    """Those of ``train --cpu``, with each host's own folders, and the cable in place of loopback."""
    with cpu_environment() as local:
        variables = {name: value for name, value in local.items() if os.environ.get(name) != value}
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_TMPDIR", "XDG_CACHE_HOME", SCRATCH_VARIABLE):
        variables.pop(name, None)
    return variables | {
        "HOME": HOME,
        "PATH": f"{STACK / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'scripts'}",
        "HF_HOME": str(hosts.shared / "hf"),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "cable",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "RAY_DEDUP_LOGS": "0",
        "RAY_worker_niceness": "0",
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_USE_EXTERNAL_MODULES": "verl_ext.cpu.register,harness.cluster.stand_ins,harness.cluster.probe",
        "VERL_EXT_RAY_OPTIONS": f"--num-gpus=1 --num-cpus=12 --object-store-memory={3 << 29}",
    }


class Job:
    """One Slurm job, in a folder that ``verl-ext init`` has filled. Under --keep-runs, a finished one is reused."""

    def __init__(self, hosts, name):
        self.hosts, self.folder, self._variables = hosts, hosts.shared / name, _variables(hosts)
        self.is_done = (self.folder / "state").exists()

    def command(self, *arguments, **variables):
        return self.hosts.run(*arguments, cwd=self.folder, **self._variables | variables)

    def verl_ext(self, *arguments):
        """As on a login node, without the stand-ins."""
        return self.hosts.run(STACK / "bin" / "verl-ext", *arguments, cwd=self.folder)

    def submit(self, arguments, hang=""):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.verl_ext("init", ".")
        options = ["--parsable", "--nodes=2", "--gpus-per-node=1", "--time=120", "--output=job.log"]
        variables = {"PROBE_JOB": str(self.folder), "PROBE_HANG": hang}
        self._id = self.command("sbatch", *options, "scripts/slurm.sh", *arguments, **variables)
        assert self._id.isdecimal(), self._id

    @property
    def log(self):
        path = self.folder / "job.log"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def state(self):
        return set((self.folder / "state").read_text().split())

    def _wait(self, condition, restarts):
        """A job that is requeued more often than planned has failed, and is not waited for."""

        def has_ended():
            record = self.hosts.run("scontrol", "show", "job", self._id)
            return f"Restarts={restarts + 1}" in record or not self.hosts.run("squeue", "-h")

        try:
            wait_for(lambda: condition() or has_ended(), 2400, lambda: self.log[-6000:], interval=3)
            assert condition(), f"{self.folder / 'job.log'}:\n{self.log[-6000:]}"
        except BaseException:
            self.hosts.run("scancel", self._id)
            raise

    def wait_until_it_hangs(self):
        self._wait((self.folder / "start-0" / "hanging").exists, restarts=0)

    def wait_until_it_says(self, text):
        self._wait(lambda: text in self.log, restarts=1)

    def finish(self, restarts=0):
        self._wait(lambda: not self.hosts.run("squeue", "-h"), restarts)
        record = self.hosts.run("scontrol", "show", "job", self._id)
        assert "JobState=COMPLETED" in record, f"{self.folder / 'job.log'}:\n{self.log[-6000:]}"
        (self.folder / "state").write_text(record)

    def starts(self, model):
        """A ``Run`` for each start, which knows the one before it."""
        runs, config = [], OmegaConf.load(min(self.folder.glob("outputs/*/*/.hydra/config.yaml")))
        for number, log in enumerate(sorted(self.folder.glob("logs/*/part-*.jsonl"))):
            folder = self.folder / f"start-{number}"
            shutil.copy(log, folder / "metrics.jsonl")
            shutil.copy(self.folder / "job.log", folder / "log")
            runs.append(Run(folder, [], 0, model, runs[-1] if runs else None))
            runs[-1].config = config
        return runs
