# Qwen3-30B-A3B on math: 4 nodes of 8 x 80 GB. Megatron TP4 PP1 CP1 EP8 DP8; vLLM TP4.
# verl switches the router's auxiliary loss off, so `auto` can leave rows out here as it does for a dense model.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_30b_a3b_math
parallel: {tensor: 4, pipeline: 1, context: 1, expert: 8, expert_tensor: 1, rollout: 4}
recomputed_layers: {at_18432: 24} # see layout/megatron.yaml

trainer:
  nnodes: 4 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-30B-A3B-Base
