"""The overrides and environment with which stock ``main_ppo`` runs on a CPU, on this machine alone."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from verl_ext.overrides import values_by_key, with_defaults

SCRATCH_VARIABLE = "VERL_EXT_CPU_SCRATCH"
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_ACTOR, _REF, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "ref", "rollout", "model"))
_MICRO_BATCH = f"{_ACTOR}.ppo_micro_batch_size_per_gpu"


def _settings(user: Mapping[str, str]) -> dict[str, object]:
    settings: dict[str, object] = {
        "trainer.device": "cpu",
        "trainer.nnodes": 1,
        "trainer.n_gpus_per_node": 1,
        "trainer.logger": "[console]",
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        f"{_MODEL}.override_config.attn_implementation": "sdpa",
        f"{_MODEL}.use_remove_padding": False,
        f"{_MODEL}.enable_gradient_checkpointing": False,
        f"{_ROLLOUT}.name": "transformers",
        f"{_ROLLOUT}.tensor_model_parallel_size": 1,
        f"{_ROLLOUT}.agent.num_workers": 1,
        # These are logical resources: verl asks for a GPU and three CPUs for each rank, and hangs without them.
        "ray_kwargs.ray_init.num_gpus": 16,
        "ray_kwargs.ray_init.num_cpus": 128,
        "ray_kwargs.ray_init.address": "local",
        "ray_kwargs.ray_init.include_dashboard": False,
    }
    for part in (_ACTOR, _REF):
        settings[f"{part}.strategy"] = settings[f"{part}.fsdp_config.strategy"] = "fsdp2"
        settings[f"{part}.use_torch_compile"] = settings[f"{part}.fsdp_config.use_torch_compile"] = False
        settings[f"{part}.fsdp_config.mixed_precision.param_dtype"] = "fp32"
    if _MICRO_BATCH in user:
        for part in (_REF, _ROLLOUT):
            settings[f"{part}.log_prob_micro_batch_size_per_gpu"] = f"${{{_MICRO_BATCH}}}"
    else:
        settings[f"{_ACTOR}.use_dynamic_bsz"] = True
        settings[f"{_ACTOR}.ppo_max_token_len_per_gpu"] = 2048
    if user.get("trainer.v1.trainer_mode") == "separate_async":
        settings[f"{_ROLLOUT}.nnodes"] = settings[f"{_ROLLOUT}.n_gpus_per_node"] = 1
        settings[f"{_ROLLOUT}.checkpoint_engine.backend"] = "cpu_file"
    return settings


def cpu_arguments(arguments: Sequence[str]) -> list[str]:
    """``main_ppo``'s arguments, with a CPU setting for every key that ``arguments`` leaves alone."""
    # The run gets a private HOME, where "~" would mean another folder.
    arguments = [argument.replace("=~/", f"={Path.home()}/", 1) for argument in arguments]
    return with_defaults(arguments, _settings(values_by_key(arguments)))


@contextmanager
def cpu_environment(arguments: Sequence[str] = ()) -> Iterator[dict[str, str]]:
    """The variables for one run, and a scratch folder that lasts as long."""
    # Ray's sockets live here, and a socket's path has at most 107 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="vx", dir=None if len(tempfile.gettempdir()) < 24 else "/tmp"))
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    model = values_by_key(arguments).get(f"{_MODEL}.path", "")
    defaults = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": os.path.join(cache, "huggingface"),
        "HF_HUB_OFFLINE": str(int(bool(model) and Path(model.strip("'\"")).expanduser().is_dir())),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": str(os.cpu_count()),
        "OMP_WAIT_POLICY": "PASSIVE",
        "THP_MEM_ALLOC_ENABLE": "1",  # torch then puts large tensors in huge pages, which spares most page faults
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the run
        "TOKENIZERS_PARALLELISM": "false",
        "TQ_NUM_THREADS": "1",
    }
    modules = ["verl_ext.cpu.register", *filter(None, [os.environ.get("VERL_USE_EXTERNAL_MODULES")])]
    with _private_home() as home:
        required = {
            SCRATCH_VARIABLE: str(scratch),
            "VERL_PLATFORM": "cpu",
            "VERL_USE_EXTERNAL_MODULES": ",".join(modules),
            "HOME": str(home),
            "RAY_TMPDIR": str(scratch),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to loopback
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "RAY_enable_worker_prestart": "0",  # Ray would start one idle process for each logical CPU
            "RAY_prestart_worker_first_driver": "0",
        }
        try:
            yield {**defaults, **os.environ, **required}
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _private_home() -> Iterator[Path]:
    """A mirror of the user's home, plus the file without which Ray asks cloud metadata addresses at start-up."""
    home = Path(tempfile.mkdtemp(prefix="verl-ext-home-"))
    (home / _BOOTSTRAP).write_text("{}\n")
    for entry in Path.home().glob("*"):
        if entry.name != _BOOTSTRAP:
            (home / entry.name).symlink_to(entry)
    try:
        yield home
    finally:
        written = [
            path for path in home.iterdir() if not (path.is_symlink() or path.name.startswith((".", _BOOTSTRAP)))
        ]
        if written:
            print(f"verl-ext: what this run wrote under ~ is in {home}", file=sys.stderr)
        else:
            shutil.rmtree(home, ignore_errors=True)
