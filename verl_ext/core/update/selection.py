"""Goes by scores alone to choose the rollouts that an update may train on."""

import math
from collections.abc import Sequence

import numpy as np

from verl_ext.config import ExtConfig
from verl_ext.core.records import Group, Pick, Selection, Setup
from verl_ext.core.update.thinning import one_for_all, thin


def select(groups: Sequence[Group], ext: ExtConfig, setup: Setup, rng: np.random.Generator) -> Selection:
    """An episode whose score is not finite counts as crashed, unless the whole batch is like that.

    Skipping leaves a group without signal out whole, unless the loss or the logged entropy needs its rows. Then one of
    its rollouts stands for all.
    """
    is_sampled = setup.flat_rows_have_loss or (setup.entropy_needs_passes and ext.skip_unused_passes)
    is_blank = not any(math.isfinite(episode.score) for group in groups for episode in group.episodes)
    picks, batch, tokens = [], [], 0
    for group in groups:
        members = [episode for episode in group.episodes if is_blank or math.isfinite(episode.score)]
        scores = [episode.score for episode in members]
        batch += [row.key for episode in members for row in episode.rows]
        tokens += sum(row.tokens for episode in members for row in episode.rows)
        # Equal scores of 0.9 give GRPO an advantage of 0.05 from rounding alone, and the only survivor of a group
        # gets its raw score. Neither is signal.
        is_alone = setup.needs_siblings and len(members) == 1 < group.request.size
        is_flat = is_blank or is_alone or (setup.scores_decide and len(set(scores)) == 1)
        is_skipped = is_flat and ext.skip_zero_advantage
        if not members or (is_skipped and not is_sampled):
            continue
        if is_skipped:
            weights = one_for_all(len(members), rng)
        else:
            weights = thin(scores, ext.majority_ratio, rng) if ext.majority_ratio else [1.0] * len(members)
        picks += [Pick(episode, weight, not is_flat) for episode, weight in zip(members, weights, strict=True)]
    passed = (pick for pick in picks if pick.weight or (setup.passes_whole_groups and pick.may_have_signal))
    needed = [row.key for pick in passed for row in pick.episode.rows]
    whole = (len(batch), tokens) if ext.keep_denominator else None
    return Selection(picks, len(batch), needed if ext.skip_unused_passes else batch, whole)
