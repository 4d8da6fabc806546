# @package _global_
# Megatron and vLLM take turns on the same GPUs. A recipe gives its sizes under `parallel`.
defaults:
  - override /model_engine: megatron
  - _self_

parallel:
  expert: 1 # the GPUs over which a layer's experts are dealt out
  expert_tensor: null # the GPUs that split one expert; null takes parallel.tensor

actor_rollout_ref:
  actor:
    megatron:
      tensor_model_parallel_size: ${parallel.tensor}
      pipeline_model_parallel_size: ${parallel.pipeline}
      context_parallel_size: ${parallel.context}
      expert_model_parallel_size: ${parallel.expert}
      expert_tensor_parallel_size: ${parallel.expert_tensor}
      seed: ${seed} # the reference model takes this too
      param_offload: true
      optimizer_offload: true
      override_transformer_config:
        recompute_granularity: full
        # Of each pipeline stage's layers, as few as keep `check`'s estimate within 60 of a GPU's 80 GB, or 52 with
        # experts. A recipe gives the number for its own model and sizes, by token budget. Any other budget takes all.
        recompute_method: block
        recompute_num_layers: ${oc.select:recomputed_layers.at_${actor_rollout_ref.actor.ppo_max_token_len_per_gpu},999}
  rollout:
    tensor_model_parallel_size: ${parallel.rollout}
    gpu_memory_utilization: 0.7

critic:
  megatron:
    seed: ${seed}
