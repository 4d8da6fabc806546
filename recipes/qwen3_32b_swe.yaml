# Qwen3-32B on software tasks: 8 nodes of 8 x 80 GB. Megatron TP8 PP2 CP4 DP1; vLLM TP4.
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
  - task: swe
  - layout: megatron
  - _self_

recipe: qwen3_32b_swe
parallel: {tensor: 8, pipeline: 2, context: 4, rollout: 4}

trainer:
  nnodes: 8 # scripts/slurm.sh replaces this with the allocation's

data:
  max_response_length: 65536

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-32B
    # The model's config allows 40,960 positions, and verl refuses more. This lifts the limit without rescaling RoPE.
    override_config:
      max_position_embeddings: 69632
  rollout:
    max_model_len: 69632
    # vLLM reads the model's config.json for itself, and never sees override_config. These replace verl's own
    # hf_overrides, which it needs only for a quantized rollout.
    engine_kwargs:
      vllm:
        hf_overrides:
          max_position_embeddings: ${actor_rollout_ref.model.override_config.max_position_embeddings}
    multi_turn:
      max_assistant_turns: 100
