# @package _global_
# Make the two files with `verl-ext prepare`.
data:
  train_files: ${oc.env:DATA_DIR,data}/dapo-math-17k.parquet
  val_files: ${oc.env:DATA_DIR,data}/aime-2025.parquet
  train_batch_size: 128
  max_prompt_length: 2048
  max_response_length: 16384

reward:
  reward_manager:
    name: naive
  custom_reward_function:
    path: pkg://verl_ext.tasks.math_reward
    name: compute_score

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 32
  rollout:
    val_kwargs:
      n: 16

trainer:
  total_training_steps: 400 # about three passes over the training set
