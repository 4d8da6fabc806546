# @package _global_
# Thinning and both methods. Replay draws few rollouts, and prefers recent ones that it has not drawn before.
defaults:
  - thin_gate
  - _self_

ext:
  name: thin_gate_decay
  replay:
    enable: true
    decay: 0.3
    ratio: 0.25
    priority_exponent: 2.0
    warmup_steps: 0
