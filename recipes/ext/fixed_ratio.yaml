# @package _global_
# An ablation of the prefix paper: no controller.
defaults:
  - prefix
  - _self_

ext:
  prefix:
    adaptive: false
