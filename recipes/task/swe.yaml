# @package _global_
# The prefix paper's setup: 64 prompts x 8, RLOO, no KL, no entropy bonus. The agent loop grades its own episodes.
algorithm:
  adv_estimator: rloo

data:
  train_files: ${oc.env:DATA_DIR,data}/r2e-gym-subset.parquet
  val_files: ${oc.env:DATA_DIR,data}/swe-bench-verified.parquet
  train_batch_size: 64
  val_batch_size: 128
  max_prompt_length: 4096
  max_response_length: 32768

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 64
  rollout:
    agent:
      num_workers: 32
    multi_turn:
      enable: true
      format: hermes
      max_assistant_turns: 50

trainer:
  total_training_steps: 410 # the prefix paper's runs took 230 to 410 steps
  v1:
    sampler:
      sync_refill_failed_groups: true # a prompt whose sandboxes all fail to start is replaced
