# @package _global_
# What needed the least compute in docs/benchmarks.md: skewed groups are thinned, and neither paper's method is on.
defaults:
  - none
  - _self_

ext:
  name: thin
  majority_ratio: 1.0
  skip_unused_passes: true
