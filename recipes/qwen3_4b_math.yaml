# Qwen3-4B on math: 1 node of 8 x 80 GB. Megatron TP2 PP1 CP1 DP4; vLLM TP1.
# Estimated GB for each GPU, not measured. docs/cluster.md explains the terms.
#   weights and gradients  6 B x 4.0e9 / 2                        12.0
#   optimizer              12 B x 4.0e9 / 8                        6.0
#   activations            2 B x 36 x 2560 x 18432 tokens / 2      1.7
#   logits                 10 B x 151936 x 18432 tokens / 2       14.0
#   training, in all                                              33.7
#   generation             2 B x 4.0e9 / 1 in weights              8.0, and 48 for KV cache
defaults:
  - ppo_trainer
  - ext: auto
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_4b_math
parallel: {tensor: 2, pipeline: 1, context: 1, rollout: 1}

trainer:
  nnodes: 1 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Base
