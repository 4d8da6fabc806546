# @package _global_
# FSDP2 in place of Megatron. This is the layout that `verl-ext train --cpu` can run.
actor_rollout_ref:
  actor:
    strategy: fsdp2
    ulysses_sequence_parallel_size: ${parallel.context}
    fsdp_config:
      seed: ${seed}
  ref:
    fsdp_config:
      seed: ${seed}
  rollout:
    tensor_model_parallel_size: ${parallel.rollout}

critic:
  fsdp:
    seed: ${seed}
