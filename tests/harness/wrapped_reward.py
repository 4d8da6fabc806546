"""A reward of the user's own that calls the math reward."""

import itertools

from verl_ext.tasks import math_reward

_calls = itertools.count()


def reward(data_source, solution_str, ground_truth, extra_info):
    """``paid`` is the math reward's verdict on a right answer in this response's place.

    The score is apart from that, so that groups of every kind are skewed, and come back with a prefix.
    """
    paid = math_reward.compute_score(data_source, "It is \\boxed{7}.", "7", extra_info)["score"]
    score = float(next(_calls) % 5 == 0)
    return {"score": score, "acc": score, "paid": paid}
