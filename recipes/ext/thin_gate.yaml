# @package _global_
# What won in docs/benchmarks.md: thinning, and prefix sampling while it yields more signal than dataset prompts.
defaults:
  - thin
  - _self_

ext:
  name: thin_gate
  prefix:
    enable: true
    gate: true
    ema_alpha: 0.2
    cooldown_steps: 0
