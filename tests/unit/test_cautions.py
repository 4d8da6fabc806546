import pytest
from harness.player import settings
from harness.settings import ROLLOUT, compose_config
from omegaconf import OmegaConf

from verl_ext.choices import CHOICES
from verl_ext.plugin.checks.cautions import cautions

OPO = {"algorithm.adv_estimator": "opo", "algorithm.rollout_correction.rollout_rs": "token_k1"}


@pytest.fixture(scope="module")
def said():
    base = compose_config(f"{ROLLOUT}.n=8")

    def said(case, changes):
        config = base.copy() if changes else base
        for key, value in changes.items():
            OmegaConf.update(config, key, value)
        return list(cautions(config, settings(case)))

    return said


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("both skip_unused_passes=true", {}, "skip_unused_passes=true does nothing"),
        ("thin audit=true", {}, "audit=true has no prefixed or replayed row"),
        ("prefix replay.ratio=1", {}, "ext.replay.ratio does nothing"),
        ("thin prefix.adaptive=false", {}, "ext.prefix.adaptive does nothing"),
        ("thin majority_ratio=6.5", {}, "keeps every rollout"),
        ("thin", OPO, "skips only whole groups"),
    ],
)
def test_a_setting_that_does_less_than_it_says_gets_one_warning(said, case, changes, words):
    (caution,) = said(case, changes)
    assert words in caution


OF_EXT_ALONE = [choice for choice in CHOICES if choice != "fast"]  # test_fast.py has that one


@pytest.mark.parametrize("case", [*OF_EXT_ALONE, "none prefix.success_threshold=2", "thin majority_ratio=6"])
def test_a_sound_setting_gets_none(said, case):
    assert said(case, {}) == []
