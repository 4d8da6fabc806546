"""The runs of the real trainer on a GPU, the most important first. Each starts the trainer once."""

from harness.cuda.lab import ROOT
from harness.engines import NO_FUSIONS
from harness.scenarios import BOTH
from harness.settings import ACTOR, ROLLOUT

SAVED_STEP, DECAY_STEPS = 3, 16
COMMON = [
    *("trainer.total_training_steps=6", f"trainer.save_freq={SAVED_STEP}", "trainer.test_freq=-1"),
    *(f"{ROLLOUT}.calculate_log_probs=true", f"{ROLLOUT}.enforce_eager=true"),
]
METHODS = [*(each for each in BOTH if each != "+ext=both"), "ext.audit=true"]
RECIPE = [
    *(f"--config-dir={ROOT / 'recipes'}", "--config-name=qwen3_14b_math", "parallel.tensor=1", *COMMON),
    *(f"{ROLLOUT}.max_model_len=null", "trainer.max_actor_ckpt_to_keep=null"),
    *(f"{ACTOR}.optim.lr_decay_style=linear", f"{ACTOR}.optim.lr_decay_steps={DECAY_STEPS}"),
    *(f"++{ACTOR}.megatron.override_transformer_config.{name}=false" for name in NO_FUSIONS),
]
MEGATRON = [*RECIPE, "ext=both", *METHODS]
FSDP = [
    *("+ext=both", *METHODS, *COMMON, f"{ACTOR}.strategy=fsdp2", "algorithm.rollout_correction.rollout_is=token"),
    *("ext.skip_zero_advantage=true", "ext.majority_ratio=1", "ext.skip_unused_passes=true"),
    *(f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.1"),
]
OVERRIDES = {
    "megatron_both": MEGATRON,
    # Its episodes are slow, so that some are in flight when the weights change.
    "megatron_async": [
        *(*MEGATRON, "trainer.v1.trainer_mode=colocate_async", "ext.replay.tau_max=3"),
        f"{ROLLOUT}.agent.default_agent_loop=slow",
    ],
    "megatron_resumed": MEGATRON,
    # An epoch is two steps long, so that prompts come to rest.
    "megatron_auto": [*RECIPE, "data.train_max_samples=16"],
    "fsdp_thinned": FSDP,
    "fsdp_resumed": FSDP,
}
RESUMES = {"megatron_resumed": "megatron_both", "fsdp_resumed": "fsdp_thinned"}


def train(lab, name):
    """The lab makes each run once, and keeps it if it fails."""
    resume = (train(lab, RESUMES[name]), SAVED_STEP) if name in RESUMES else None
    return lab.train(name, OVERRIDES[name], resume=resume)
