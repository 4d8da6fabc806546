"""What the plugin costs the driver at cluster size, on real TransferQueue.

python benchmarks/bench_cost.py                 # 4,096 rollouts a step, and a pool of 30,000
python benchmarks/bench_cost.py --scale 0.1     # a tenth of each
python benchmarks/bench_cost.py +ext=fast

There is no model. verl's own step runs with the plugin's overrides, on made-up rows that another process stores, and
the times are the plugin's own ``ext/time_s`` and the deletion with which verl ends a step, which takes the plugin's
evicted rows too. The full size needs about 16 GiB of memory.
"""

import argparse
import os
import statistics
import subprocess
import sys

from verl_ext.cpu.launch import SCRATCH_VARIABLE, cpu_environment

PROMPTS, POOL, MINI_BATCHES = 512, 30_000, 16
TIMED_STEPS = 7
EVERYTHING = ["+ext=both", "ext.prompts.enable=true"]


def measure(options: argparse.Namespace) -> None:
    import hydra
    import ray
    import transfer_queue as tq
    from cost.cluster import GROUP, RANKS, ModellessTrainer, Workers

    prompts, pool = int(PROMPTS * options.scale), int(POOL * options.scale)
    overrides = [
        *([] if any(each.startswith("+ext=") for each in options.overrides) else EVERYTHING),
        *("ext.replay.warmup_steps=0", "ext.replay.tau_max=null", f"ext.replay.capacity={pool}"),
        *("algorithm.adv_estimator=grpo", f"actor_rollout_ref.rollout.n={GROUP}", f"data.train_batch_size={prompts}"),
        f"actor_rollout_ref.actor.ppo_mini_batch_size={max(prompts // MINI_BATCHES, 1)}",
        *("actor_rollout_ref.actor.use_dynamic_bsz=true", "trainer.resume_mode=disable", "trainer.nnodes=1"),
        # Bypass mode spares verl's own slowest work on the driver. auto and fast leave that work to the workers.
        f"algorithm.rollout_correction.bypass_mode={not {'+ext=auto', '+ext=fast'} & set(options.overrides)}",
        *(f"trainer.n_gpus_per_node={RANKS}", *options.overrides),
    ]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    ray.init(address="local", num_cpus=16, include_dashboard=False, object_store_memory=1 << 27)
    tq.init(config.transfer_queue)
    trainer, timed = ModellessTrainer(config), []
    trainer._init_tokenizer()
    trainer.fit(Workers())
    while len(timed) < TIMED_STEPS:
        metrics = trainer.train_one_step()
        print(f"step {trainer.global_steps}: {metrics['ext/time_s']:.3f} s", flush=True)
        if metrics.get("ext/replay/pool_rows", 0) in (0, pool):
            timed.append(metrics)
    print(f"{prompts * GROUP:,} rollouts a step, and {metrics.get('ext/replay/pool_rows', 0):,} pooled")
    for each in timed:
        each["both"] = each["ext/time_s"] + each["deletion_s"]
    for name in ("ext/time_s", "deletion_s", "both"):
        seconds = [each[name] for each in timed]
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
        print(f"{name}, median of {TIMED_STEPS} steps: {statistics.median(seconds):.3f} s ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="of the rollouts in a step, and of the pool")
    parser.add_argument("overrides", nargs="*", help="such as ext.skip_zero_advantage=true")
    options = parser.parse_args()
    if SCRATCH_VARIABLE in os.environ:
        measure(options)
        return
    with cpu_environment() as environment:  # keeps Ray on this machine
        paths = os.pathsep.join(filter(None, [sys.path[0], environment.get("PYTHONPATH")]))
        variables = {**environment, "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=variables))


if __name__ == "__main__":
    main()
