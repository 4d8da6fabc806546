# Qwen3-4B on math: 1 node of 8 x 80 GB. Megatron TP2 PP1 CP1 DP4; vLLM TP1.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_4b_math
parallel: {tensor: 2, pipeline: 1, context: 1, rollout: 1}
recomputed_layers: {at_18432: 8, at_34816: 28} # see layout/megatron.yaml

trainer:
  nnodes: 1 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Base
