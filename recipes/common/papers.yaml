# @package _global_
# What every recipe shares. Paths come from DATA_DIR and RUNS_DIR, which all nodes must see.
# Nothing here changes what an `ext` choice does, so that the choices can be compared.
seed: 0 # every seed of the run, here and in the layouts
run_dir:
  seed0: ${recipe}-${ext.name} # any other seed adds -seed1, -seed2 and so on
# The token budgets follow the longest row. The rollout server's context is all of the model's positions.
longest_row: ${verl_ext_sum:${data.max_prompt_length},${data.max_response_length}}

ext:
  seed: ${seed}

algorithm:
  adv_estimator: grpo

data:
  filter_overlong_prompts: true
  seed: ${seed}

actor_rollout_ref:
  actor:
    optim:
      lr: 1e-6
    clip_ratio_high: 0.28
    use_dynamic_bsz: true
    # For each rank of a context-parallel group. The passes for old and reference log-probs take this too.
    ppo_max_token_len_per_gpu: ${verl_ext_max:18432,${verl_ext_split:${longest_row},${parallel.context}}}
    data_loader_seed: ${seed}
  rollout:
    name: vllm
    n: 8
    seed: ${seed}
    val_kwargs:
      do_sample: true
      temperature: 1.0

critic:
  data_loader_seed: ${seed}

reward:
  reward_model:
    rollout:
      seed: ${seed}

trainer:
  project_name: verl_ext
  experiment_name: ${oc.select:run_dir.seed${seed},${run_dir.seed0}-seed${seed}}
  default_local_dir: ${oc.env:RUNS_DIR,checkpoints}/${trainer.experiment_name}
  logger: [console, file]
  save_freq: 10
  test_freq: 10
  max_actor_ckpt_to_keep: 2
