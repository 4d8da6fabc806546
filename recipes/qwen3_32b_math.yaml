# Qwen3-32B on math: 8 nodes of 8 x 80 GB. Megatron TP8 PP2 CP1 DP4; vLLM TP4.
# Estimated GB for each GPU, not measured. docs/cluster.md explains the terms.
#   weights and gradients  6 B x 32.8e9 / 16                      12.3
#   optimizer              12 B x 32.8e9 / 64                      6.1
#   activations            2 B x 64 x 5120 x 18432 tokens / 8      1.5
#   logits                 10 B x 151936 x 18432 tokens / 8        3.5
#   training, in all                                              23.5
#   generation             2 B x 32.8e9 / 4 in weights            16.4, and 40 for KV cache
defaults:
  - ppo_trainer
  - ext: auto
  - common: papers
  - task: math
  - layout: megatron
  - _self_

recipe: qwen3_32b_math
parallel: {tensor: 8, pipeline: 2, context: 1, rollout: 4}

trainer:
  nnodes: 8 # scripts/slurm.sh replaces this with the allocation's

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-32B
