# @package _global_
# Skewed groups are thinned, and neither paper's method is on.
defaults:
  - none
  - _self_

ext:
  name: thin
  majority_ratio: 1.0
  skip_unused_passes: true
