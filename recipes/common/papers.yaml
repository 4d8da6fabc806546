# @package _global_
# What every recipe shares. Paths come from DATA_DIR and RUNS_DIR, which all nodes must see.
ext:
  skip_zero_advantage: true

algorithm:
  adv_estimator: grpo

data:
  filter_overlong_prompts: true
  seed: 0

actor_rollout_ref:
  actor:
    optim:
      lr: 1e-6
    clip_ratio_high: 0.28
    use_dynamic_bsz: true
  rollout:
    name: vllm
    n: 8
    val_kwargs:
      do_sample: true
      temperature: 1.0

trainer:
  project_name: verl_ext
  experiment_name: ${recipe}-${ext.name}
  default_local_dir: ${oc.env:RUNS_DIR,checkpoints}/${trainer.experiment_name}
  logger: [console, file]
  save_freq: 10
  test_freq: 10
  max_actor_ckpt_to_keep: 2
