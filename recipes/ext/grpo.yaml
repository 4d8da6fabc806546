# @package _global_
# The baseline: neither method, with the same metrics.
defaults:
  - none
  - _self_

ext:
  name: grpo
