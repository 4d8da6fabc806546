# Qwen3-32B on math: 8 nodes of 8 x 80 GB. Megatron TP8 PP2 CP1 DP4; vLLM TP8.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_32b_math
parallel: {tensor: 8, pipeline: 2, context: 1, rollout: 8}
recomputed_layers: {at_18432: 1, at_34816: 12} # see layout/megatron.yaml

trainer:
  nnodes: 8 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-32B
