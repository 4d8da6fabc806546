# @package _global_
# An ablation of the prefix paper: head starts, and no handicaps.
defaults:
  - prefix
  - _self_

ext:
  prefix:
    sides: hard
