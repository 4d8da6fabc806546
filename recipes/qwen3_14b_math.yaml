# Qwen3-14B on math: 4 nodes of 8 x 80 GB. Megatron TP4 PP1 CP1 DP8; vLLM TP4.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_14b_math
parallel: {tensor: 4, pipeline: 1, context: 1, rollout: 4}
recomputed_layers: {at_18432: 8, at_34816: 28} # see layout/megatron.yaml

trainer:
  nnodes: 4 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-14B-Base
