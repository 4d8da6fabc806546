# Qwen3-14B on software tasks: 4 nodes of 8 x 80 GB. Megatron TP4 PP1 CP2 DP4; vLLM TP4.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: swe
  - layout: megatron
  - _self_

recipe: qwen3_14b_swe
parallel: {tensor: 4, pipeline: 1, context: 2, rollout: 4}
recomputed_layers: {at_18432: 8} # see layout/megatron.yaml

trainer:
  nnodes: 4 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-14B
