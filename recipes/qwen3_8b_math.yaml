# Qwen3-8B on math: 2 nodes of 8 x 80 GB. Megatron TP2 PP1 CP1 DP8; vLLM TP2.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_8b_math
parallel: {tensor: 2, pipeline: 1, context: 1, rollout: 2}
recomputed_layers: {at_18432: 24} # see layout/megatron.yaml

trainer:
  nnodes: 2 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B-Base
