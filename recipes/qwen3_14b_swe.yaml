# Qwen3-14B on software tasks: 4 nodes of 8 x 80 GB. Megatron TP4 PP1 CP2 DP4; vLLM TP4.
# Estimated GB for each GPU, not measured. docs/cluster.md explains the terms.
#   weights and gradients  6 B x 14.8e9 / 4                       22.2
#   optimizer              12 B x 14.8e9 / 32                      5.6
#   activations            2 B x 40 x 5120 x 18432 tokens / 4      1.9
#   logits                 10 B x 151936 x 18432 tokens / 4        7.0
#   training, in all                                              36.6
#   generation             2 B x 14.8e9 / 4 in weights             7.4, and 49 for KV cache
defaults:
  - ppo_trainer
  - ext: auto
  - common: papers
  - task: swe
  - layout: megatron
  - _self_

recipe: qwen3_14b_swe
parallel: {tensor: 4, pipeline: 1, context: 2, rollout: 4}

trainer:
  nnodes: 4 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-14B
