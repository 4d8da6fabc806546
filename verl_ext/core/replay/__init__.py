"""Rollout replay (Yoo et al., arXiv 2606.04560): single rollouts are pooled, and join later batches."""
