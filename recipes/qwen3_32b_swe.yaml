# Qwen3-32B on software tasks: 8 nodes of 8 x 80 GB. Megatron TP8 PP2 CP4 DP1; vLLM TP8.
# `verl-ext check` estimates its memory.
defaults:
  - ppo_trainer
  - ext: ${verl_ext_default:auto} # choose another with ext=fast, say
  - common: papers
  - task: swe
  - layout: megatron
  - _self_

recipe: qwen3_32b_swe
parallel: {tensor: 8, pipeline: 2, context: 4, rollout: 8}
recomputed_layers: {at_18432: 1} # see layout/megatron.yaml

trainer:
  nnodes: 8 # scripts/slurm.sh replaces this with the allocation's

data:
  max_response_length: 65536

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-32B
    # The model's config allows 40,960 positions, and verl refuses more. This lifts the limit without rescaling RoPE.
    override_config:
      max_position_embeddings: ${verl_ext_max:40960,${longest_row}}
  rollout:
    # vLLM reads the model's config.json for itself, and never sees override_config. These replace verl's own
    # hf_overrides, which it needs only for a quantized rollout.
    engine_kwargs:
      vllm:
        hf_overrides:
          max_position_embeddings: ${actor_rollout_ref.model.override_config.max_position_embeddings}
    multi_turn:
      max_assistant_turns: 100
