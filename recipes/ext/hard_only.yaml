# @package _global_
# An ablation of the prefix paper: head starts, and no handicaps.
defaults:
  - prefix
  - _self_

ext:
  name: hard_only
  prefix:
    sides: hard
