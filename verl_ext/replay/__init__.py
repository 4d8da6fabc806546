"""Rollout replay (Yoo et al., arXiv 2606.04560): the pool, and where its rows go in an update."""
