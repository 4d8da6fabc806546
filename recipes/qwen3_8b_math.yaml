# Qwen3-8B on math: 2 nodes of 8 x 80 GB. Megatron TP2 PP1 CP1 DP8; vLLM TP1.
# Estimated GB for each GPU, not measured. docs/cluster.md explains the terms.
#   weights and gradients  6 B x 8.2e9 / 2                        24.6
#   optimizer              12 B x 8.2e9 / 16                       6.1
#   activations            2 B x 36 x 4096 x 18432 tokens / 2      2.7
#   logits                 10 B x 151936 x 18432 tokens / 2       14.0
#   training, in all                                              47.5
#   generation             2 B x 8.2e9 / 1 in weights             16.4, and 40 for KV cache
defaults:
  - ppo_trainer
  - ext: auto
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_8b_math
parallel: {tensor: 2, pipeline: 1, context: 1, rollout: 1}

trainer:
  nnodes: 2 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B-Base
