import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verl_ext.config import ReplayConfig
from verl_ext.core.records import Rollout
from verl_ext.core.replay.pool import RolloutPool


def make_pool(seed=0, **settings):
    return RolloutPool(ReplayConfig(**{"warmup_steps": 0, "ratio": 1.0, **settings}), seed)


def rollout(name, advantage=1.0, born=0, rows=1, nbytes=1):
    return Rollout([f"{name}_{row}" for row in range(rows)], [1] * rows, advantage, born, nbytes)


def draws(pool, count, steps):
    for step in range(1, steps + 1):
        pool.expire(step)
        yield tuple(each.advantage for each in pool.draw(count))


@pytest.mark.parametrize("exponent", [0.0, 0.5, 1.0])
def test_draws_follow_the_priorities(exponent):
    advantages = [0.1, 0.4, 1.0, 2.5]
    pool = make_pool(priority_exponent=exponent, tau_max=None)
    pool.admit(rollout(index, advantage) for index, advantage in enumerate(advantages))
    weights = {advantage: (advantage + 1e-6) ** exponent for advantage in advantages}
    total, counts = sum(weights.values()), Counter(draws(pool, 2, 20_000))
    for first in advantages:
        for second in advantages:
            expected = (first != second) * weights[first] / total * weights[second] / (total - weights[first])
            assert counts[first, second] / 20_000 == pytest.approx(expected, abs=0.012)


def test_a_thinned_groups_pass_is_still_preferred_to_the_failure_that_stands_for_seven():
    pool, failure = make_pool(priority_exponent=1.0, tau_max=None), rollout("failure", 0.35)
    failure.weight = 7.0
    pool.admit([rollout("pass", 2.45), failure])
    assert Counter(draws(pool, 1, 4000))[2.45,] / 4000 == pytest.approx(7 / 8, abs=0.02)


def test_a_rollout_born_in_step_s_is_drawn_in_the_next_tau_max_steps():
    pool = make_pool(tau_max=3)
    pool.admit([rollout("a", born=0)])
    assert [len(drawn) for drawn in draws(pool, 1, 5)] == [1, 1, 1, 0, 0]


def test_nothing_is_drawn_during_warm_up():
    pool = make_pool(warmup_steps=2)
    pool.admit([rollout("a")])
    assert [len(drawn) for drawn in draws(pool, 1, 4)] == [0, 0, 1, 1]


def test_a_rollout_that_arrives_too_old_is_evicted_at_once():
    pool = make_pool(tau_max=2)
    pool.expire(10)
    assert pool.admit([rollout("new", born=10), rollout("old", born=7)]) == ["old_0"]
    assert pool.metrics()["evicted/age"] == 1


@pytest.mark.parametrize(("settings", "cause"), [({"capacity": 4}, "capacity"), ({"max_bytes": 25}, "bytes")])
def test_a_full_pool_evicts_its_oldest_episode_whole_and_names_the_cause(settings, cause):
    pool = make_pool(**settings)
    assert pool.admit([rollout(born, born=born, rows=2, nbytes=10) for born in (2, 0, 1)]) == ["0_0", "0_1"]
    evicted = {name: count for name, count in pool.metrics().items() if name.startswith("evicted/") and count}
    assert evicted == {f"evicted/{cause}": 2}


newcomers = st.lists(
    st.tuples(st.floats(0.01, 3), st.integers(0, 4), st.integers(1, 3), st.integers(1, 50)), max_size=8
)
histories = st.lists(st.tuples(st.lists(st.integers(0, 6), min_size=1, max_size=3), newcomers), max_size=12)
limits = st.fixed_dictionaries(
    {
        "tau_max": st.none() | st.integers(1, 4),
        "capacity": st.integers(1, 30),
        "max_bytes": st.none() | st.integers(1, 400),
        "ratio": st.floats(0.1, 2),
    }
)


def play(pool, step, updates, arrivals):
    evicted = pool.expire(step)
    available = len(pool.rollouts)
    drawn = [each for fresh in updates for each in pool.draw(fresh)]
    assert len(drawn) == min(int(pool.config.ratio * sum(updates) + 0.5), available)
    new = [rollout(f"{step}-{i}", adv, step - lag, rows, size) for i, (adv, lag, rows, size) in enumerate(arrivals)]
    return drawn, new, evicted + pool.admit(new)


@given(limits, histories)
def test_limits_hold_and_every_key_is_either_pooled_or_released_once(settings, history):
    pool, admitted, released = make_pool(**settings), [], []
    for step, (updates, arrivals) in enumerate(history, start=1):
        drawn, new, evicted = play(pool, step, updates, arrivals)
        admitted += [key for each in new for key in each.keys]
        released += evicted
        assert len({each.keys[0] for each in drawn}) == len(drawn)
        assert all(1 <= step - each.born <= (settings["tau_max"] or 99) for each in drawn)
        assert sorted(pool.keys() + released) == sorted(admitted)
        metrics = pool.metrics()
        assert metrics["pool_rows"] <= settings["capacity"]
        assert metrics["pool_bytes"] <= (settings["max_bytes"] or 10**9)
        assert sum(count for name, count in metrics.items() if name.startswith("evicted/")) == len(evicted)


@given(limits, histories)
def test_a_pool_restored_at_every_step_draws_as_an_unbroken_one(settings, history):
    unbroken, restored = make_pool(**settings), make_pool(**settings)
    for step, inputs in enumerate(history, start=1):
        state, restored = json.dumps(restored.state_dict()), make_pool(seed=step, **settings)
        restored.load_state_dict(json.loads(state))
        assert play(restored, step, *inputs) == play(unbroken, step, *inputs)
