# @package _global_
# The recipes' default: thinning, and prefix sampling for as long as it yields more signal than dataset prompts.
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
