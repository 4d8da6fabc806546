# @package _global_
# An ablation of the prefix paper: no controller.
defaults:
  - prefix
  - _self_

ext:
  name: fixed_ratio
  prefix:
    adaptive: false
