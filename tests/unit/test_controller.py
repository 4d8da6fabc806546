import numpy as np
import pytest

from verl_ext.choices import configure
from verl_ext.config import PrefixConfig
from verl_ext.core.prefix.controller import RatioController
from verl_ext.core.records import Bucket, PassCount


def simulate(bucket, config, seed):
    """A policy that must get 12 steps right. A head start does some for it; a handicap may hold the mistake."""
    rng, controller, rates = np.random.default_rng(seed), RatioController(bucket, config), []
    for _ in range(400):
        ratio = controller.ratio
        rate = 0.85 ** (12 * (1 - ratio)) if bucket.is_hard else 0.87 * (1 - ratio)
        controller.observe([PassCount(int(passes), 8) for passes in rng.binomial(8, rate, size=6)])
        rates.append(rate)
    return rates


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("start", [0.05, 0.95])
@pytest.mark.parametrize("bucket", Bucket)
def test_the_pass_rate_settles_at_one_half_from_either_side(bucket, start, seed):
    rates = simulate(bucket, PrefixConfig(initial_ratio=start), seed)
    assert abs(rates[0] - 0.5) > 0.3
    assert np.mean(rates[200:]) == pytest.approx(0.5, abs=0.05)


def ratios(config, steps):
    controller = RatioController(Bucket.HARD, config)
    return [controller.observe(groups) or controller.ratio for groups in steps]


def test_a_move_is_followed_by_the_cooldown_and_stops_at_the_limit():
    config = PrefixConfig(ema_alpha=1.0, cooldown_steps=2, max_ratio=0.62)
    assert ratios(config, [[PassCount(0, 8)]] * 10) == [0.55] * 3 + [0.6] * 3 + [0.62] * 4


def test_nothing_moves_in_the_dead_zone_without_groups_or_with_a_fixed_ratio():
    assert ratios(PrefixConfig(ema_alpha=1.0), [[PassCount(52, 100)]]) == [0.5]
    assert ratios(PrefixConfig(ema_alpha=1.0, cooldown_steps=0), [[PassCount(8, 8)], [], []]) == [0.45] * 3
    assert ratios(PrefixConfig(ema_alpha=1.0, adaptive=False), [[PassCount(8, 8)]]) == [0.5]


def test_a_mean_of_one_half_does_not_hide_empty_groups():
    controller = RatioController(Bucket.EASY, PrefixConfig())
    controller.observe([PassCount(0, 8), PassCount(8, 8), PassCount(4, 8), PassCount(4, 8)])
    assert (controller.metrics()["pass_rate"], controller.metrics()["no_signal_share"]) == (0.5, 0.5)


@pytest.mark.parametrize("groups", [1, 20])
def test_the_32b_runs_ema_has_a_half_life_of_13_to_14_steps_however_many_groups_a_step_has(groups):
    controller, emas = RatioController(Bucket.HARD, configure("prefix_32b").prefix), []
    for _ in range(14):
        controller.observe([PassCount(0, 8)] * groups)
        emas.append(controller.ema)
    assert emas[12] > 0.25 > emas[13]
