# @package _global_
# A baseline of the replay paper: uniform draws, and no age limit.
defaults:
  - replay
  - _self_

ext:
  name: naive_replay
  replay:
    priority_exponent: 0
    tau_max: null
