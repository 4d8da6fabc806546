"""Starts runs of verl's trainer on one GPU, with vLLM as the rollout server."""

import contextlib
import os
import subprocess

from omegaconf import OmegaConf

from harness.lab import HERE, TRAINING, VALIDATION, Lab, kill_tree
from harness.settings import ACTOR, MODEL, ROLLOUT
from verl_ext.commands.launcher import MAIN_PPO
from verl_ext.cpu.launch import cpu_environment
from verl_ext.tasks import running_sums

ROOT = HERE.parents[1]
TIME_LIMIT = 480
VARIABLES = {
    "PYTHONPATH": os.pathsep.join(map(str, [HERE.parent, ROOT, ROOT / "scripts", os.environ.get("PYTHONPATH", ROOT)])),
    "VERL_PLATFORM": "nvidia",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
SETTINGS = [
    "trainer.nnodes=1",
    "trainer.n_gpus_per_node=1",
    "data.dataloader_num_workers=0",
    "reward.num_workers=1",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    f"++{MODEL}.override_config.attn_implementation=sdpa",
    f"{ACTOR}.use_dynamic_bsz=true",
    f"{ACTOR}.ppo_max_token_len_per_gpu=256",
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.tensor_model_parallel_size=1",
    f"{ROLLOUT}.agent.num_workers=1",
    f"{ROLLOUT}.agent.default_agent_loop=single_turn_agent",
    f"{ROLLOUT}.gpu_memory_utilization=0.2",
    # A share of the card would be millions of this model's cache blocks.
    f"++{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={2**25}",
    "++ray_kwargs.ray_init.num_gpus=1",
    "++ray_kwargs.ray_init.num_cpus=32",
    "++ray_kwargs.ray_init.address=local",
    "++ray_kwargs.ray_init.include_dashboard=false",
]


class CudaLab(Lab):
    fast_start = "ray_kwargs.ray_init.runtime_env.py_executable=null"  # a forked process may be unable to start CUDA

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        running_sums.write_parquet(folder / "train.parquet", TRAINING)
        running_sums.write_parquet(folder / "val.parquet", VALIDATION)

    def _defaults(self, folder):
        return [*super()._defaults(folder), *SETTINGS, f"hydra.run.dir={folder}"]

    def train(self, name, overrides, **options):
        run = super().train(name, overrides, **options)
        run.config = OmegaConf.load(run.folder / ".hydra" / "config.yaml")
        return run

    def _execute(self, folder, arguments, hang, variables):
        own = {
            "VERL_USE_EXTERNAL_MODULES": "harness.cuda.probe",
            "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
            "PROBE_FOLDER": str(folder),
            "RAY_DEDUP_LOGS": "0",
        }
        command = [*MAIN_PPO, *sorted(arguments, key=lambda each: not each.startswith("--"))]
        # The environment of a CPU run keeps Ray on this machine.
        with cpu_environment() as local, open(folder / "log", "wb") as log:
            environment = {**local, **own, **VARIABLES, **(variables or {})}
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(TIME_LIMIT)
            finally:
                kill_tree(process)
        return process.returncode
